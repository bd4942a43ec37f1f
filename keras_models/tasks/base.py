"""The interface of a task."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.tasks.losses import Loss, LossFn, resolve_loss

Prediction = dict[str, tf.Tensor]  # each has a row for every input row
MetricState = dict[str, tf.Tensor]  # the states of two sets of rows add up to that of all
# The one key of a state that is concatenated instead: [rows, columns, (target, probability)].
RANKED = "ranked"
EPSILON = float(np.finfo(np.float32).eps)  # scikit-learn's log loss clips probabilities here


class Task(abc.ABC):
    """Everything that depends on what a model predicts.

    `outputs` is the width of the head. `settings` is the task's JSON (docs/formats.md), whose
    `loss`, if it has one, replaces the default loss.
    """

    kind: ClassVar[str]
    target_spec: tf.TensorSpec  # of a batch of targets
    positions: tuple[int, ...] = ()  # the shape of logits is [rows, *positions, outputs]
    # Where all of a client's logits would not fit in memory, the rows that are measured at once.
    rows_at_once: int | None = None
    score_limit = 1.0  # a private run clips each client's main metric to the range from 0 to this

    def __init__(self, outputs: int, settings: Mapping[str, Any] | None = None) -> None:
        self.outputs, self.settings = outputs, settings or {}

    def head(self, initializer: keras.initializers.Initializer) -> keras.layers.Layer:
        """Builds the layer that turns an extractor's features into logits."""
        return keras.layers.Dense(self.outputs, kernel_initializer=initializer, name="head")

    def sgd_defaults(self, learning_rate: float) -> dict[str, float]:
        """Returns the local options that this task changes, given the rate that suits classes."""
        return {}

    def loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns the loss of each row, [rows]."""
        own: Loss | None = self.settings.get("loss")
        if own is None:
            return self.default_loss(targets, logits)
        try:
            each = self.own_loss(self._loss_fn, targets, logits)
            return tf.broadcast_to(each, tf.shape(logits)[:1])  # a function may return its mean
        except (InputError, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:  # it is the user's code
            reason = " ".join(str(error).split())[:200].rstrip(".")
            raise InputError(
                f"The loss {own} fails on {self.kind} ({type(error).__name__}: {reason}). It must "
                f"take {self.target_spec.dtype.name} targets and the model's outputs, and return a "
                "value for each row."
            ) from error

    def loss_gradient(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns the gradient of each row's loss with respect to its logits."""
        with tf.GradientTape() as tape:
            tape.watch(logits)
            losses = self.loss(targets, logits)
        return tape.gradient(losses, logits)

    def check_loss(self) -> None:
        """Traces a user's loss once, so that a mistake in it shows before any training."""

        def check(targets: tf.Tensor, logits: tf.Tensor) -> None:
            if self.loss_gradient(targets, logits) is None:
                raise InputError(f"The loss {self.settings['loss']} has no gradient.")

        if self.settings.get("loss"):
            logits = tf.TensorSpec([None, self.outputs])
            tf.function(check, autograph=False).get_concrete_function(self.target_spec, logits)

    @functools.cached_property
    def _loss_fn(self) -> LossFn:
        """It is imported on first use, so that evaluating and exporting don't need its module."""
        return resolve_loss(self.settings["loss"])

    @abc.abstractmethod
    def default_loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor: ...

    def own_loss(self, function: LossFn, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Calls a user's loss with the arguments that it expects for this task."""
        return function(targets, logits)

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

    def by_prediction(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Turns [rows, *positions, ...] into a row for each position of `x` that is no padding."""
        return values

    def by_row(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Averages [rows, *positions, width] over the positions of `x` that are no padding."""
        return values

    # The rest is how models learn from each other and are combined. The defaults suit a softmax.

    def soften(self, logits: tf.Tensor, temperature: float) -> tf.Tensor:
        return logits if temperature == 1 else logits / temperature

    def soft_targets(self, logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
        """Turns a teacher's logits into what a student learns. Several may be averaged."""
        return tf.nn.softmax(self.soften(logits, temperature))

    def divergence(self, soft: tf.Tensor, logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
        """Returns the distillation loss, `T² · KL(soft ‖ student)`, as a mean over rows."""
        each = soft * (tf.math.log(soft + 1e-30) - tf.nn.log_softmax(logits / temperature))
        return temperature**2 * tf.reduce_mean(tf.reduce_sum(each, axis=-1))

    def average(self, logits: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
        """Returns the logits of the weighted mean of predictions. Axis 0 of both is the models."""
        log_shares = tf.reshape(tf.math.log(shares), [-1] + [1] * (logits.shape.rank - 1))
        return tf.reduce_logsumexp(tf.nn.log_softmax(logits) + log_shares, axis=0)


def mean_of_known(values: tf.Tensor) -> tf.Tensor:
    """Averages the values that are not NaN."""
    known = ~tf.math.is_nan(values)  # not as a mask, whose shape could not be vectorised
    total = tf.reduce_sum(tf.where(known, values, tf.zeros_like(values)))
    return total / tf.math.count_nonzero(known, dtype=values.dtype)


def auc(ranked: tf.Tensor) -> tf.Tensor:
    """Computes the area under the ROC curve for each column of a `RANKED`. A tie counts half."""
    targets, scores = tf.unstack(tf.transpose(ranked), 2)
    negative, positive = (tf.cast(tf.equal(targets, value), tf.float64) for value in (0, 1))
    negatives = tf.sort(tf.where(tf.equal(targets, 0), scores, np.inf))
    twice_below = sum(tf.searchsorted(negatives, scores, side) for side in ("left", "right"))
    pairs = tf.reduce_sum(negative, axis=1) * tf.reduce_sum(positive, axis=1)
    return tf.reduce_sum(tf.cast(twice_below, tf.float64) * positive, axis=1) / 2 / pairs
