"""Methods by name. Import strings, so that listing them does not load TensorFlow."""

import pkgutil
from typing import TYPE_CHECKING

from keras_models.options import choose

if TYPE_CHECKING:
    from tff_algos.method import Method

METHODS = {
    "ddome": "tff_algos.methods.ddome.method:Ddome",
    "takfl": "tff_algos.methods.takfl.method:Takfl",
    "lss": "tff_algos.methods.lss.process:Lss",
    "pfedmoe": "tff_algos.methods.pfedmoe.process:Pfedmoe",
    "fedavg": "tff_algos.baselines.fedavg:FedAvg",
    "fedprox": "tff_algos.baselines.fedprox:FedProx",
    "fedopt": "tff_algos.baselines.fedopt:FedOpt",
    "scaffold": "tff_algos.baselines.scaffold:Scaffold",
    "fedmix": "tff_algos.baselines.fedmix:FedMix",
    "ensemble": "tff_algos.baselines.ensemble:Ensemble",
    "swa": "tff_algos.baselines.swa:Swa",
    "soups": "tff_algos.baselines.soups:Soups",
    "feddf": "tff_algos.baselines.feddf:FedDf",
    "fedet": "tff_algos.baselines.feddf:FedEt",
    "standalone": "tff_algos.baselines.standalone:Standalone",
    "fedapen": "tff_algos.baselines.fedapen:FedApen",
    "fedproto": "tff_algos.baselines.fedproto:FedProto",
    "fedkd": "tff_algos.baselines.fedkd:FedKd",
    "finetune": "tff_algos.baselines.finetune:Finetune",
    "centralized": "tff_algos.baselines.centralized:Centralized",
}


def load_method(name: str) -> type["Method"]:
    return pkgutil.resolve_name(METHODS[choose("method", name, METHODS)])
