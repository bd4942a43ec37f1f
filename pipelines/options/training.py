"""The options of `train` and `evaluate`, other than those of local training and of a method."""

import dataclasses
from typing import Literal

from keras_models.base import live
from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from keras_models.tasks.own_metric import metric_name
from keras_models.tasks.registry import METRICS
from pipelines.options.registry import METHODS
from tff_algos.options.rounds import AggregationOptions, FaultOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuntimeOptions(Options):
    """Where clients run, and how long to wait for them."""

    min_sites: int | None = option(
        None, "How many real sites must answer in a round. By default all that are asked.", least=1
    )
    round_timeout: float = option(
        60.0, "Seconds to wait for late sites, once --min_sites have answered.", least=0.01
    )
    runtime: Literal["local", "tff", "ray"] = option(
        "local", "Where clients run: in process, on TFF's own slow runtime, or on Ray."
    )
    ray_address: str | None = option(
        None, "The Ray cluster's HOST:PORT. By default a local cluster is started."
    )
    workers: int | None = option(
        None, "How many clients run at once. By default one for each core.", least=1
    )
    cache_megabytes: int = option(1024, "Memory for caching encoded rows.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ray_address and self.runtime != "ray":
            raise InputError("--ray_address is for --runtime ray. Pass that too.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RunOptions(RuntimeOptions):
    method: str | None = option(
        None,
        "Without it, `train` takes ddome with --adapt, and chooses the options that you leave out "
        f"on validation data. One of: {', '.join(METHODS)}.",
    )
    preset: str | None = option(
        None, "A named set of the method's options, such as paper. Flags override it."
    )
    model: str | None = option(
        None, "A name from `fedweave models`, FILE.keras, or MODULE:FUNCTION. By default mlp."
    )
    encoder: str | None = option(
        None, "A frozen model, pretrained or your own, whose features replace each row."
    )
    max_tokens: int | None = option(
        None,
        "Tokens kept from each text, or the window's length for next_token. By default 128, or up "
        "to 512 where a classifier's texts are longer.",
        least=4,
        below=4097,
    )
    init: str | None = option(None, "A run or a .keras file to start from, without pretraining.")
    allow_withdrawn: bool = option(
        False, "Train on from a model that has learnt from a site which is now revoked."
    )
    sites: tuple[str, ...] = option(
        (), "The real sites that train, as a,b. By default all that are not revoked."
    )
    unseen_sites: tuple[str, ...] = option(
        (), "Real sites that don't train. The model is scored on all their rows, as new clients."
    )
    pixels: Literal["centred", "unit", "raw"] | None = option(
        None,
        "The range of pixels that your own model takes: −0.5 to 0.5, 0 to 1 or 0 to 255. By "
        "default it is guessed.",
    )
    rounds: int = option(
        200, "The total number of rounds, including those before a --resume.", least=0
    )
    clients_per_round: int = option(10, "How many clients train in each round.", least=1)
    seed: int = option(
        0, "Seeds the initial weights, the choice of clients and every shuffle.", least=0
    )
    metric: str | None = option(
        None,
        "Picks the best pretraining stage and the best round. By default the task's main metric. "
        f"One of: {', '.join(METRICS)}.",
    )
    metric_function: str | None = option(
        None, "A MODULE:FUNCTION that scores targets and predictions. It is the default --metric."
    )
    task: str | None = option(
        None, "Another task than the dataset's, such as your own, that takes the same targets."
    )
    loss: str | None = option(
        None, "A name from keras.losses, or a MODULE:FUNCTION that takes targets and outputs."
    )
    public_data: str | None = option(
        None, "A file of unlabelled rows to distil on, instead of the dataset's public rows."
    )
    server_data: str | None = option(
        None, "With real sites, a file of labelled rows that the coordinator holds."
    )
    pretrain_steps: int = option(
        1000,
        "Steps of pretraining on the server's rows. With 0 the model starts untrained.",
        least=0,
    )
    strategy: Literal["auto", "single", "mirrored", "spread"] = option(
        "auto",
        "mirrored splits each batch over the devices, and spread gives each its own clients. With "
        "two GPUs or more, auto chooses by the model's size.",
    )
    average_weights: bool = option(
        False, "Score and export a running mean of the rounds' models, which favours the latest."
    )
    validate_every: int = option(10, "Rounds between scores on validation data.", least=1)
    patience: int | None = option(
        None,
        "Stop after this many validations without a new best, and keep the best round.",
        least=1,
    )
    test_by_round: bool = option(
        False, "Also score global_test at each validation. Never tune on it."
    )
    log_clients: bool = option(False, "Write each client's loss and update norm in each round.")
    checkpoint_every: int = option(
        10, "Rounds between checkpoints. One is also written after a minute without any.", least=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(AggregationOptions, FaultOptions, _RunOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strategy in ("mirrored", "spread") and self.runtime != "local":
            raise InputError(f"--strategy {self.strategy} is for --runtime local. Leave one out.")
        if self.log_clients and (self.private or self.secure_sum):
            raise InputError(
                "--log_clients shows what privacy and a secure sum hide. Leave it out."
            )
        if self.unseen_sites and self.private:
            raise InputError(
                "A private run scores no unseen site. Train with --sites, and then run `fedweave "
                "evaluate MODEL KIT` for the others."
            )
        here_only = [name for name in (self.method, self.loss, self.task) if live.is_name(name)]
        if self.runtime != "local" and (
            name := self.metric_function or next(iter(here_only), None)
        ):
            raise InputError(f"{name} runs only in this process. Leave out --runtime.")
        if self.metric_function and not self.metric:
            object.__setattr__(self, "metric", metric_name(self.metric_function))
        if self.secure_sum and self.runtime == "tff":
            raise InputError("TFF's own runtime has no secure sum. Leave out --runtime.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateOptions(RuntimeOptions):
    sites: tuple[str, ...] = option(
        (), "The real sites at which to score an export, as a,b. By default all."
    )
    target_accuracy: float | None = option(
        None,
        "Report the rounds, steps, time and traffic that it took to reach this accuracy.",
        least=0,
    )
    diagnostics: bool = option(
        False, "Add the loss landscape, or each prototype's features, for the report to draw."
    )
    exact: bool = option(
        False, "Score a private run without noise. ε does not cover it, and nothing is saved."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.target_accuracy or 0) > 1:
            raise InputError(
                f"target_accuracy is a share, such as 0.8, not {self.target_accuracy}."
            )


# These change no weight (TFF's own runtime only by rounding), so a resumed run may change them.
FREE_ON_RESUME = {
    "rounds",
    "checkpoint_every",
    "allow_withdrawn",
    *(f.name for f in dataclasses.fields(RuntimeOptions)),
}
NO_EFFECT = FREE_ON_RESUME - {"rounds"}  # these can't change a run's result
