"""Builds a run's predictor from the JSON that it stores. Only this module reads its `kind`."""

from collections.abc import Callable
from typing import Any

from keras_models.adaptation.profiles import Strengths
from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import check_choice
from keras_models.core.network import Network
from keras_models.experts import routing
from keras_models.experts.routing import Routing
from keras_models.personalized.baselines import FORMS
from keras_models.personalized.parts import PersonalModels
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Predictor
from keras_models.predictors.routed import RoutedExperts
from keras_models.predictors.single import Ensemble, GatedEnsemble, Prototypes, SingleModel

Spec = dict[str, Any]


def build_predictor(spec: Spec) -> Predictor:
    """Builds the predictor that `spec` describes.

    The spec's `adaptation` is true if `--adapt` is fitted after training. It may also be a dict of
    `Strengths` that always apply. Its `clients`, if it has any, are listed by id, and never leave
    with one client's model.
    """
    predictor = KINDS[check_choice("kind of model", spec["kind"], KINDS)](spec)
    adaptation = spec.get("adaptation")
    if not adaptation or isinstance(predictor, Prototypes):  # whose members are adapted instead
        return predictor
    return Adapted(predictor, None if adaptation is True else Strengths(**adaptation))


def without_clients(spec: Spec) -> Spec:
    """Returns the spec of one shared model, without the names and numbers of its clients."""
    kept = {key: value for key, value in spec.items() if key != "clients"}
    return kept | ({"anchors": {}} if "anchors" in spec else {})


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


def _prototypes(spec: Spec) -> Prototypes:
    members, adaptation = spec["members"].items(), {"adaptation": spec.get("adaptation")}
    predictors = {name: build_predictor(member | adaptation) for name, member in members}
    return Prototypes(predictors, {name: member["clients"] for name, member in members})


def _personal(spec: Spec) -> PersonalModels:
    shared, *privates = map(_network, (spec["model"], *spec["architectures"]))
    models = [FORMS[spec["form"]](private, shared, 0, **spec["settings"]) for private in privates]
    return PersonalModels(models, dict(spec["clients"].values()))


KINDS: dict[str, Callable[[Spec], Predictor]] = {
    "single": lambda spec: SingleModel(_network(spec["model"]), adapt=spec["adapt"]),
    "ensemble": lambda spec: Ensemble(
        _network(spec["model"]), spec["members"], adapt=spec["adapt"]
    ),
    "gated": lambda spec: GatedEnsemble(
        _network(spec["model"]), spec["members"], spec["gates"], adapt=spec["adapt"]
    ),
    "routed": _routed,
    "prototypes": _prototypes,
    "personal": _personal,
}
