"""Options of the commands that make and run a real federation."""

import dataclasses

from keras_models.base.options import Options, option

FILE_OPTIONS = ("public_data", "server_data", "init")  # `train`'s options that name files


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProvisionOptions(Options):
    sites: tuple[str, ...] = option((), "The sites' names, separated by commas.")
    host: str = option(
        "localhost",
        "The host name or address that sites dial. With localhost, no other machine can.",
    )
    port: int = option(8002, "The one port that the coordinator listens on.", least=1, below=65536)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SitePolicy(Options):
    """What a site's operator allows."""

    methods: tuple[str, ...] = option((), "Refuse every method but these. By default all may run.")
    max_epsilon: float | None = option(
        None, "Refuse a run unless it has differential privacy with at most this ε.", least=0.05
    )
    require_secure_sum: bool = option(False, "Refuse a run without --secure_sum.")
    trust: tuple[str, ...] = option(
        (), "Custom models and losses to allow, spelt as they are passed to `train`."
    )
