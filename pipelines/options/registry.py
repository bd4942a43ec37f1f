"""Maps methods' names to import strings, so that listing them does not load TensorFlow."""

import pkgutil
from typing import TYPE_CHECKING, Any

from keras_models.base import live
from keras_models.base.errors import InputError, check_choice

if TYPE_CHECKING:
    from tff_algos.templates.method import Method

METHODS = {
    "ddome": "tff_algos.methods.ddome.extensions.method:ExtendedDdome",
    "takfl": "tff_algos.methods.takfl:Takfl",
    "lss": "tff_algos.methods.lss:Lss",
    "pfedmoe": "tff_algos.methods.pfedmoe:Pfedmoe",
    "fedavg": "tff_algos.baselines.fedavg:FedAvg",
    "fedprox": "tff_algos.baselines.fedavg:FedProx",
    "fedopt": "tff_algos.baselines.fedavg:FedOpt",
    "scaffold": "tff_algos.baselines.scaffold:Scaffold",
    "fedmix": "tff_algos.baselines.fedmix:FedMix",
    "ensemble": "tff_algos.baselines.references:Ensemble",
    "swa": "tff_algos.baselines.fedavg:Swa",
    "soups": "tff_algos.baselines.fedavg:Soups",
    "feddf": "tff_algos.baselines.feddf:FedDf",
    "fedet": "tff_algos.baselines.feddf:FedEt",
    "standalone": "tff_algos.baselines.finetune:Standalone",
    "fedapen": "tff_algos.baselines.mutual:FedApen",
    "fedproto": "tff_algos.baselines.class_features:FedProto",
    "fedkd": "tff_algos.baselines.mutual:FedKd",
    "fedgen": "tff_algos.baselines.class_features:FedGen",
    "pflmoe": "tff_algos.baselines.finetune:PflMoe",
    "fedbn": "tff_algos.baselines.finetune:FedBn",
    "finetune": "tff_algos.baselines.finetune:Finetune",
    "centralized": "tff_algos.baselines.references:Centralized",
}
DEFAULT_METHOD = "ddome"  # which `train` takes, and tunes, if none is named
POOLED = "centralized"  # a reference in a comparison, which is never recommended
ALONE = "standalone"


def import_string(name: str) -> str:
    """Finds a built-in method, or one that an installed package offers as an entry point."""
    if name in METHODS:
        return METHODS[name]
    from importlib.metadata import entry_points  # slow to import, and to search

    known = {point.name: point.value for point in entry_points(group="fedweave.methods")} | METHODS
    return known[check_choice("method", name, known)]


def load_method(name: str) -> type["Method"]:
    if live.is_name(name):
        return _checked(live.resolve(name))
    target = import_string(name)
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        if name in METHODS:
            raise
        raise InputError(f"Can't load {name} from {target}: {error}. Mend its package.") from None


def _checked(method: Any) -> type["Method"]:
    if not (isinstance(method, type) and hasattr(method, "options_class")):
        raise InputError(
            f"method must be a name, or a subclass of RoundMethod or AveragingMethod, "
            f"not {method!r}."
        )
    if lacking := sorted(getattr(method, "__abstractmethods__", ())):
        raise InputError(
            f"{method.__name__} lacks {', '.join(lacking)}, which it needs as a method."
        )
    return method
