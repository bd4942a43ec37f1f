"""The options of a client's local training, which all methods share."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import Options, option

Compile = Literal["auto", "on", "off"]
# For few silos and few rounds: every silo takes part, and trains long in each round.
SILO_TRAINING: dict[str, Any] = {
    "local_epochs": 8,
    "batch_size": 64,
    "optimizer": "adam",
    "learning_rate": 0.003,
}
SILO_DEFAULTS = {
    **SILO_TRAINING,
    "rounds": 5,
    "clients_per_round": 50,
    "validate_every": 1,
    "test_by_round": True,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalOptions(Options):
    """How each client trains. `fedweave train --help` describes each field."""

    local_epochs: int = option(1, "Passes over a client's data in a round.", least=1)
    steps_per_epoch: int = option(
        0, "Limits each pass to this many randomly drawn batches. 0 means no limit.", least=0
    )
    batch_size: int = option(32, "Examples in a local step.", least=1)
    optimizer: Literal["sgd", "adam"] = option(
        "sgd", "The clients' optimizer. It starts afresh in each round."
    )
    learning_rate: float | None = option(
        None, "The clients' learning rate. By default 0.05 for sgd, and 0.001 for adam.", least=0
    )
    momentum: float = option(0.0, "The momentum of the clients' SGD.", least=0, below=1)
    weight_decay: float = option(0.0, "L2 penalty on kernels. Biases are not decayed.", least=0)
    gradient_clip: float = option(
        0.0, "Clips each step's gradient to this norm. 0 turns clipping off.", least=0
    )
    schedule: Literal["constant", "cosine", "linear", "step"] = option(
        "constant",
        "How the learning rate falls over the rounds. step divides it by 10 halfway through, and "
        "again after three quarters.",
    )
    schedule_rounds: int | None = option(
        None, "Length of the schedule. By default the --rounds with which the run began.", least=1
    )
    warmup_rounds: int = option(
        0, "Rounds at the start over which the learning rate rises linearly.", least=0
    )
    augment: tuple[str, ...] = option(
        (), "Augmentations, separated by commas: flip and shift (only for images), and mask."
    )
    class_weights: tuple[str, ...] = option(
        (),
        "Weights of the classes in the loss: balanced, a number for each class, or CLASS=WEIGHT "
        "for some of them.",
    )
    precision: Literal["float32", "mixed"] = option(
        "float32", "mixed computes in bfloat16, which suits recent GPUs. Weights stay float32."
    )
    compile: Compile = option(
        "auto", "Whether XLA compiles the training step. With auto it does so only on a GPU."
    )
    logit_adjustment: bool | None = option(
        None,
        "Correct each client's training for its label mix, so that the model does not learn it. "
        "On by default for the experts of --anchors auto.",
    )
    adapt: bool = option(
        False, "Adapt the model to each new client, from its unlabelled rows. It changes no weight."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.momentum and self.optimizer != "sgd":
            raise InputError("momentum is for --optimizer sgd. Pass that, or leave it out.")
        if self.learning_rate is None:
            object.__setattr__(self, "learning_rate", 0.05 if self.optimizer == "sgd" else 0.001)
        for kind in self.augment:
            check_choice("augmentation", kind, ("flip", "shift", "mask"))
        for name in ("adapt", "logit_adjustment"):
            if self.class_weights and getattr(self, name):
                raise InputError(
                    f"--class_weights and --{name} both correct for the label mix, and would count "
                    "it twice. Pass only one."
                )

    @property
    def max_examples(self) -> int | None:
        """The most examples that one pass covers, if there is a limit."""
        return min(self.steps_per_epoch * self.batch_size, 2**31 - 1) or None

    def resolved(
        self, classes: Sequence[str], label_mix: Sequence[float], rounds: int
    ) -> "LocalOptions":
        """Returns these options with a weight for each class, and an end for the schedule."""
        weights = self.class_weights
        if weights == ("balanced",):
            weights = tuple(f"{1 / (len(classes) * share):.6g}" for share in label_mix)
        elif weights and all("=" in entry for entry in weights):
            pairs = (entry.rpartition("=") for entry in weights)
            named = {check_choice("class", name.strip(), classes): text for name, _, text in pairs}
            weights = tuple(named.get(name, "1") for name in classes)
        end = self.schedule_rounds or (None if self.schedule == "constant" else max(rounds, 1))
        options = dataclasses.replace(self, class_weights=weights, schedule_rounds=end)
        options.weight_of_each(len(classes))  # refuses bad weights before any training
        return options

    def weight_of_each(self, classes: int) -> list[float] | None:
        """Returns each class's weight in the loss, or None if the classes are not weighted."""
        if not self.class_weights:
            return None
        try:
            weights = [float(text) for text in self.class_weights]
        except ValueError:
            weights = []
        in_range = all(0 <= weight < math.inf for weight in weights)
        if len(weights) != classes or not any(weights) or not in_range:
            raise InputError(
                f"Can't use the class weights {','.join(self.class_weights)!r}. Give {classes} "
                "numbers, none negative and not all 0. `fedweave train` also takes balanced, or "
                "some classes by name, as in yes=5."
            )
        return weights
