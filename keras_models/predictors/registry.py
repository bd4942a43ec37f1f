"""Builds a run's models from the JSON that it stores. Only this module reads their `kind`."""

from collections.abc import Callable
from typing import Any

from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import check_choice
from keras_models.core.network import Network
from keras_models.experts import routing
from keras_models.experts.router import Routing
from keras_models.personalized.baselines import FORMS
from keras_models.personalized.parts import PersonalModels
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Predictor
from keras_models.predictors.gated import GatedEnsemble
from keras_models.predictors.routed import RoutedExperts
from keras_models.predictors.single import Ensemble, SingleModel

Spec = dict[str, Any]
Prototypes = dict[str, Predictor]


def build_predictor(spec: Spec) -> Any:
    """Returns a `Predictor`, `Prototypes` or `PersonalModels`."""
    built: Any = _BUILDERS[check_choice("kind of model", spec["kind"], _BUILDERS)](spec)
    if not spec.get("adaptation"):
        return built
    if isinstance(built, dict):
        return {name: Adapted(own) for name, own in built.items()}
    return Adapted(built)


def _network(model: Spec) -> Network:
    return Network(ModelSpec.from_json(model).build())


def _routed(spec: Spec) -> RoutedExperts:
    network = _network(spec["model"])
    model = spec["common"] and ModelSpec.from_json(spec["common"]).build()
    common = model and routing.embedder(model, network.classes)
    others = [*map(_network, spec.get("other_models", ()))]
    return RoutedExperts(
        network, common, Routing.of(spec), adapt=spec["adapt"], other_networks=others
    )


def _personal(spec: Spec) -> PersonalModels:
    shared, *privates = map(_network, (spec["model"], *spec["architectures"]))
    form = FORMS[spec["form"]]
    return PersonalModels([form(own, shared, 0, **spec["settings"]) for own in privates])


_BUILDERS: dict[str, Callable[[Spec], Predictor | Prototypes | PersonalModels]] = {
    "single": lambda spec: SingleModel(_network(spec["model"]), adapt=spec["adapt"]),
    "ensemble": lambda spec: Ensemble(
        _network(spec["model"]), spec["members"], adapt=spec["adapt"]
    ),
    "gated": lambda spec: GatedEnsemble(
        _network(spec["model"]), spec["members"], spec["gates"], adapt=spec["adapt"]
    ),
    "routed": _routed,
    "prototypes": lambda spec: {n: build_predictor(own) for n, own in spec["members"].items()},
    "personal": _personal,
}
