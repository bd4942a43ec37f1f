"""Builds a predictor from the JSON that a run stores."""

from typing import Any

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.experts import routing
from keras_models.predictors.base import Predictor
from keras_models.predictors.routed import RoutedExperts, Routing
from keras_models.predictors.single import Ensemble, SingleModel


def build_predictor(spec: dict[str, Any]) -> Predictor:
    """From the JSON that a method writes into its run."""
    network, adapt = Network(ModelSpec.from_json(spec["model"]).build()), spec["adapt"]
    if spec["kind"] == "routed":
        common = routing.embedder(ModelSpec.from_json(spec["common"]).build(), network.classes)
        return RoutedExperts(network, common, Routing.of(spec), adapt=adapt)
    if spec["kind"] == "ensemble":
        return Ensemble(network, spec["members"], adapt=adapt)
    return SingleModel(network, adapt=adapt)
