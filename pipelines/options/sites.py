"""Options of the commands that make and run a real federation."""

import dataclasses

from keras_models.base.options import Options, option

FILE_OPTIONS = ("public_data", "server_data", "init")  # of `train`: paths at the coordinator


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProvisionOptions(Options):
    sites: tuple[str, ...] = option((), "The sites' names, with commas between.")
    host: str = option(
        "localhost", "The name or address that sites dial. By default only this machine can."
    )
    port: int = option(8002, "The one port that the coordinator listens on.", least=1, below=65536)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SitePolicy(Options):
    """What a site's operator allows."""

    methods: tuple[str, ...] = option((), "The only methods to run here. By default all.")
    max_epsilon: float | None = option(
        None, "Run only with differential privacy, within this ε for each run.", least=0.05
    )
    require_secure_sum: bool = option(False, "Run only with --secure_sum.")
    trust: tuple[str, ...] = option(
        (), "Models and losses of the user's own to accept, as `train` names them."
    )
