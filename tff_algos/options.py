"""Options of the local training that every method shares. Imports no TensorFlow."""

import dataclasses
from typing import Any, Literal

from keras_models.options import InputError, Options, option

# For few silos and few rounds: every silo takes part, and works long on each visit.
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
    local_epochs: int = option(1, "Passes over a client's data in a round.", least=1)
    batch_size: int = option(32, "Examples in a local step.", least=1)
    optimizer: Literal["sgd", "adam"] = option("sgd", "The clients'. It starts afresh each round.")
    learning_rate: float | None = option(
        None, "The clients'. By default 0.05 for sgd, and 0.001 for adam.", least=0
    )
    momentum: float = option(0.0, "Of the clients' SGD.", least=0, below=1)
    adapt: bool = option(False, "Personalise to each unlabelled client's estimated label mix.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.momentum and self.optimizer != "sgd":
            raise InputError("momentum is for --optimizer sgd. Pass that, or leave it out.")
        if self.learning_rate is None:
            object.__setattr__(self, "learning_rate", 0.05 if self.optimizer == "sgd" else 0.001)
