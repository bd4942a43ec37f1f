"""The interface of a task."""

import abc
from typing import ClassVar

import keras
import numpy as np
import tensorflow as tf

Prediction = dict[str, tf.Tensor]  # each has a row for every input row
MetricState = dict[str, tf.Tensor]  # the states of two sets of rows add up to that of all
# The one key of a state that is concatenated instead: [rows, columns, (target, probability)].
RANKED = "ranked"


class Task(abc.ABC):
    """Everything that depends on what a model predicts. `outputs` is the width of its head."""

    kind: ClassVar[str]
    target_spec: tf.TensorSpec  # of a batch of targets

    def __init__(self, outputs: int) -> None:
        self.outputs = outputs

    def head(self, initializer: keras.initializers.Initializer) -> keras.layers.Layer:
        """Builds the layer that turns an extractor's features into logits."""
        return keras.layers.Dense(self.outputs, kernel_initializer=initializer, name="head")

    @abc.abstractmethod
    def loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns the loss of each row, [rows]."""

    @abc.abstractmethod
    def predict(self, logits: tf.Tensor) -> Prediction:
        """Turns the head's output into a prediction."""

    @abc.abstractmethod
    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        """Returns the trivial predictor's answer, which uses only the shape of `targets`."""

    def export_outputs(self, prediction: Prediction, names: tf.Tensor) -> Prediction:
        """Adds what an export returns beside the prediction. `names` has one for each output."""
        return prediction

    @abc.abstractmethod
    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        """Counts and sums what the metrics need. `examples` is the number of rows."""

    @abc.abstractmethod
    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        """Computes the metrics in float64, as scikit-learn defines them, or NaN where undefined.

        A vector, such as `recall_by_class`, has one value for each output.
        """


def mean_of_known(values: tf.Tensor) -> tf.Tensor:
    """Averages the values that are not NaN."""
    return tf.reduce_mean(values[~tf.math.is_nan(values)])


def auc(ranked: tf.Tensor) -> tf.Tensor:
    """Computes the area under the ROC curve for each column of a `RANKED`. A tie counts half."""
    targets, scores = tf.unstack(tf.transpose(ranked), 2)
    negative, positive = (tf.cast(tf.equal(targets, value), tf.float64) for value in (0, 1))
    negatives = tf.sort(tf.where(tf.equal(targets, 0), scores, np.inf))
    twice_below = sum(tf.searchsorted(negatives, scores, side) for side in ("left", "right"))
    pairs = tf.reduce_sum(negative, axis=1) * tf.reduce_sum(positive, axis=1)
    return tf.reduce_sum(tf.cast(twice_below, tf.float64) * positive, axis=1) / 2 / pairs
