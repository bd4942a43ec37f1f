import dataclasses

from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArchitectureOptions(Options):
    architectures: tuple[str, ...] = option(
        (),
        "Private models, given to clients in turn; CLIENT=MODEL is for one client. By default "
        "five variants of --model, which is the shared one.",
    )
