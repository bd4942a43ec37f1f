"""Inference models. Evaluation and export both call these, so their predictions agree."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.adaptation import label_shift
from keras_models.core.network import Network
from keras_models.tasks.base import Prediction


class Parameters(NamedTuple):
    model: Any  # the weights that rounds change
    fixed: dict[str, Any]  # the rest: the population's `label_mix`, a `common` expert


class Route(NamedTuple):
    experts: tf.Tensor  # int32[k], best first
    scores: tf.Tensor  # float32[k]
    label_mix: tf.Tensor  # float32[classes]


class Predictor(abc.ABC):
    parameter_spec: Parameters

    def __init__(self, network: Network, adapt: bool) -> None:
        self.network = network
        self.adapt = adapt

    @abc.abstractmethod
    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        """Predicts each row alone, so that no row affects another's prediction."""

    @abc.abstractmethod
    def zero_shot(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        """Predicts the rows together, as those of one client without labels."""

    def for_client(self, parameters: Parameters, x: tf.Tensor) -> Callable[[tf.Tensor], Prediction]:
        """Returns a function that predicts any batch of the client whose rows are `x`.

        Evaluation uses it for a task with `rows_at_once`, which can't be adapted to a label mix.
        """
        return functools.partial(self.each_row, parameters)

    def _label_mix(self, parameters: Parameters, logits: tf.Tensor) -> tf.Tensor:
        population = tf.convert_to_tensor(parameters.fixed["label_mix"])
        return label_shift.estimate_label_mix(logits, population) if self.adapt else population

    def _predict(self, logits: tf.Tensor, label_mix: tf.Tensor) -> Prediction:
        if self.adapt:  # otherwise the model has learnt the population's mix already
            return {"probabilities": label_shift.reweight(logits, label_mix)}
        return self.network.task.predict(logits)
