"""Options of the local training that every method shares. Imports no TensorFlow."""

import dataclasses

from keras_models.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalOptions(Options):
    local_epochs: int = option(1, "Passes over a client's data in a round.", least=1)
    batch_size: int = option(32, "Examples in a local step.", least=1)
    learning_rate: float = option(0.05, "Rate of the clients' SGD.", least=0)
    momentum: float = option(
        0.0, "Momentum of the clients' SGD, reset each round.", least=0, below=1
    )
    adapt: bool = option(False, "Personalise to each unlabelled client's estimated label mix.")
