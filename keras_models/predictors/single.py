"""Predictors without a gate: one model, or an ensemble."""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.structures import Weights
from keras_models.experts import routing
from keras_models.predictors.base import Forward, Parameters, Prediction, Predictor


class SingleModel(Predictor):
    def __init__(self, network: Network, *, adapt: bool) -> None:
        super().__init__(network, adapt)
        self.ignores_other_rows = not self.adapt
        fixed = {"label_mix": tf.TensorSpec([network.classes])}
        self.parameter_spec = Parameters(network.weight_spec, fixed)

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        logits = self._logits(parameters.model, x)
        return self._predict(logits, parameters.fixed["label_mix"])

    def zero_shot(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        logits = self._logits(parameters.model, x)
        return self._predict(logits, self._label_mix(parameters, logits))

    def forward(
        self,
        parameters: Parameters,
        x: tf.Tensor,
        experts: tf.Tensor | None = None,
        *,
        together: bool = False,
    ) -> Forward:
        logits, features = self._run(parameters.model, x)
        return Forward(logits, features, {}, {})

    def _run(self, model: Any, x: tf.Tensor) -> list[tf.Tensor]:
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
        """Takes the weighted mean of the members' features too."""

        def member(index: tf.Tensor) -> tf.Tensor:
            return self._logits_and_features(routing.take_experts(model.stacked, index), x)

        each = tf.map_fn(member, tf.range(tf.size(model.shares)), fn_output_signature=tf.float32)
        logits, features = self._split(each)
        mean = tf.einsum("m,mrw->rw", model.shares, features)
        return [self.network.task.average(logits, model.shares), mean]

    def _logits(self, model: Members, x: tf.Tensor) -> tf.Tensor:
        def member(index: tf.Tensor) -> tf.Tensor:
            return self.network.infer(routing.take_experts(model.stacked, index), x)

        each = tf.map_fn(member, tf.range(tf.size(model.shares)), fn_output_signature=tf.float32)
        return self.network.task.average(each, model.shares)
