"""Inference models. Evaluation and export both call these, so their predictions agree."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.adaptation import label_shift
from keras_models.core.network import Network, in_batches
from keras_models.core.structures import Weights
from keras_models.tasks.base import Prediction
from keras_models.tasks.classification import Classification


class Parameters(NamedTuple):
    model: Any  # the weights that rounds change
    fixed: dict[str, Any]  # the rest: the population's `label_mix`, a `common` expert


class Route(NamedTuple):
    experts: tf.Tensor  # int32[k], best first
    scores: tf.Tensor  # float32[k]
    label_mix: tf.Tensor  # float32[classes]


class Forward(NamedTuple):
    """Holds a predictor's results before they become a prediction, for `Adapted` to correct."""

    logits: tf.Tensor  # [rows, classes]
    features: tf.Tensor  # [rows, width]: of the last hidden layer
    outputs: Prediction  # those that do not follow from the logits, such as `expert`
    route: dict[str, tf.Tensor]  # the `experts` and `scores` that were chosen for the client


class Predictor(abc.ABC):
    """`adapt` says that training added each client's log label mix to the logits. Unless it is
    wrapped in `Adapted`, such a predictor estimates only the label mix, as runs of format 1 do."""

    parameter_spec: Parameters
    experts = top_k = 0  # of a routed predictor
    budgets: Sequence[str] = ()  # of its clients, as `Budgets` reads them
    ignores_other_rows = False  # whether `zero_shot` is `each_row`

    def __init__(self, network: Network, adapt: bool) -> None:
        self.network = network
        self.adapt = adapt and isinstance(network.task, Classification)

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

    def forward(
        self,
        parameters: Parameters,
        x: tf.Tensor,
        experts: tf.Tensor | None = None,
        *,
        together: bool = False,
    ) -> Forward:
        """Runs the model. A routed one uses the given `experts`, or chooses them for all rows
        `together`, or else for each row."""
        raise NotImplementedError(f"{type(self).__name__} can't be adapted.")

    def _logits_and_features(self, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        """Runs the network once, and returns both side by side, [rows, classes + width]."""

        def both(rows: tf.Tensor) -> tf.Tensor:
            output = self.network(weights, rows)
            return tf.concat([output.logits, output.features], axis=1)

        return in_batches(both, x, self.network.classes + self.network.width, self.network.batch)

    def _split(self, both: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(both, [self.network.classes, self.network.width], axis=-1)

    def _label_mix(self, parameters: Parameters, logits: tf.Tensor) -> tf.Tensor:
        population = tf.convert_to_tensor(parameters.fixed["label_mix"])
        return label_shift.estimate_label_mix(logits, population) if self.adapt else population

    def _predict(self, logits: tf.Tensor, label_mix: tf.Tensor) -> Prediction:
        if self.adapt:  # otherwise the model has learnt the population's mix already
            return {"probabilities": label_shift.reweight(logits, label_mix)}
        return self.network.task.predict(logits)
