import dataclasses
from typing import Literal

from keras_models.options import Options, option
from pipelines.training.registry import METHODS

Metric = Literal["accuracy", "balanced_accuracy", "macro_f1", "auc"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuntimeOptions(Options):
    runtime: Literal["local", "tff"] = option("local", "Ours, or TFF's own as a slow reference.")
    workers: int | None = option(None, "Clients that run at once. By default one a core.", least=1)
    cache_megabytes: int = option(1024, "For clients' encoded rows.", least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(RuntimeOptions):
    method: str | None = option(None, f"One of: {', '.join(METHODS)}.")
    model: str = option("mlp", "mlp, or cnn for images; or with other widths, as mlp-64-32.")
    rounds: int = option(200, "Rounds in all, those before a --resume included.", least=0)
    clients_per_round: int = option(10, "The cohort's size.", least=1)
    seed: int = option(0, "Decides the start, the cohorts and every shuffle.", least=0)
    metric: Metric = option("accuracy", "Picks the pretrained start, and names the best round.")
    public_data: str | None = option(
        None, "Unlabelled rows to distil on, instead of the dataset's."
    )
    pretrain_steps: int = option(1000, "Steps on the server's data. 0 starts untrained.", least=0)
    strategy: Literal["auto", "single", "mirrored"] = option(
        "auto", "mirrored splits each batch over the devices; auto does so with two GPUs or more."
    )
    validate_every: int = option(10, "Rounds between scores on validation data.", least=1)
    checkpoint_every: int = option(
        10, "Rounds between checkpoints, or a minute if sooner.", least=1
    )


# These change no weight, so a resumed run may change them.
FREE_ON_RESUME = {"rounds", "workers", "cache_megabytes", "checkpoint_every"}
