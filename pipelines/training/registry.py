"""Methods by name. Import strings, so that listing them does not load TensorFlow."""

import pkgutil
from typing import TYPE_CHECKING

from keras_models.options import choose

if TYPE_CHECKING:
    from tff_algos.method import Method

METHODS = {
    "ddome": "tff_algos.methods.ddome.method:Ddome",
    "takfl": "tff_algos.methods.takfl.method:Takfl",
    "fedavg": "tff_algos.baselines.fedavg:FedAvg",
    "feddf": "tff_algos.baselines.feddf:FedDf",
    "fedet": "tff_algos.baselines.feddf:FedEt",
}


def load_method(name: str) -> type["Method"]:
    return pkgutil.resolve_name(METHODS[choose("method", name, METHODS)])
