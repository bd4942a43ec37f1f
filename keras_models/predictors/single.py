"""Predictors without a gate: one model, an ensemble, or a model for each kind of device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.structures import Weights
from keras_models.experts import routing
from keras_models.predictors.base import Forward, Parameters, Prediction, Predictor, RunModel


class SingleModel(Predictor):
    """Predicts with one model that all clients share."""

    ignores_other_rows = True

    def __init__(self, network: Network, *, adapt: bool) -> None:
        super().__init__(network, adapt)
        fixed = {"label_mix": tf.TensorSpec([network.classes])}
        self.parameter_spec = Parameters(network.weight_spec, fixed)

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        return self._predict(parameters, self._logits(parameters.model, x))

    def forward(self, parameters: Parameters, x: tf.Tensor, experts: Any = None) -> Forward:
        logits, features = self._run(parameters.model, x)
        return Forward(logits, features, {}, {})

    def _run(self, model: Any, x: tf.Tensor) -> list[tf.Tensor]:
        """Returns the logits and the features."""
        return self._split(self._logits_and_features(model, x))

    def _logits(self, model: Any, x: tf.Tensor) -> tf.Tensor:
        return self.network.infer(model, x)


class Members(NamedTuple):
    stacked: Weights
    shares: Any  # float32[members], summing to 1


class Ensemble(SingleModel):
    """Predicts the weighted mean of several models' predictions."""

    def __init__(self, network: Network, members: int, *, adapt: bool) -> None:
        super().__init__(network, adapt=adapt)
        stacked = routing.stacked_spec(network.weight_spec, members)
        model = Members(stacked, tf.TensorSpec([members]))
        self.parameter_spec = self.parameter_spec._replace(model=model)

    def _run(self, model: Members, x: tf.Tensor) -> list[tf.Tensor]:
        logits, features = self._split(_map_members(self._logits_and_features, model, x))
        mean_features = tf.einsum("m,mrw->rw", model.shares, features)
        return [self.task.average(logits, model.shares), mean_features]

    def _logits(self, model: Members, x: tf.Tensor) -> tf.Tensor:
        return self.task.average(_map_members(self.network.infer, model, x), model.shares)


class Prototypes(Predictor):
    """Holds a predictor for each kind of device, and the training clients that use each."""

    def __init__(self, predictors: dict[str, Predictor], clients: dict[str, list[int]]) -> None:
        first = next(iter(predictors.values()))
        super().__init__(first.network, adapt=False)
        self._predictors, self._clients = predictors, clients
        models = {name: predictor.stored_spec.model for name, predictor in predictors.items()}
        self.parameter_spec = first.stored_spec._replace(model=models)

    def models(self, stored: Parameters) -> dict[str | None, RunModel]:
        def model(name: str, predictor: Predictor) -> RunModel:
            parameters = predictor.complete(stored._replace(model=stored.model[name]))
            return RunModel(predictor, parameters, self._clients[name])

        return {name: model(name, predictor) for name, predictor in self._predictors.items()}


def _map_members(
    run: Callable[[Weights, tf.Tensor], tf.Tensor], model: Members, x: tf.Tensor
) -> tf.Tensor:
    return tf.map_fn(
        lambda index: run(routing.take_experts(model.stacked, index), x),
        tf.range(tf.size(model.shares)),
        fn_output_signature=tf.float32,
    )
