"""Temperature scaling (Guo et al. 2017) and decision thresholds, from sums over clients."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.tasks.base import MetricState, Prediction, count
from keras_models.tasks.histogram import EDGES, TEMPERATURES

ADAPT_TEMPERATURES = 2 ** (np.arange(-9, 13) / 3)  # a wider and coarser grid than an export's
# In an adapted prediction: the probabilities of a client with the population's label mix.
AT_USUAL_MIX = "probabilities_at_usual_mix"
_SMALLEST = float(np.finfo(np.float32).tiny)


class Losses(NamedTuple):
    """Holds the float64 sums over rows from which a temperature is fitted."""

    rows: Any
    log_loss: Any  # with an entry for each temperature that is tried
    margin: Any = 0.0  # by how much the true class's logit exceeds the mean logit


def losses_by_temperature(logits: tf.Tensor, y: tf.Tensor, temperatures: np.ndarray) -> Losses:
    """Sums the log loss of `logits / temperature` for each of the `temperatures`."""

    def log_loss(temperature: tf.Tensor) -> tf.Tensor:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits / temperature)
        return tf.reduce_sum(losses)

    losses = tf.map_fn(log_loss, tf.constant(temperatures, tf.float32))
    margin = tf.reduce_sum(tf.gather(logits, y, batch_dims=1) - tf.reduce_mean(logits, axis=1))
    return Losses._make(tf.cast(total, tf.float64) for total in (tf.size(y), losses, margin))


def best_temperature(temperatures: np.ndarray, *parts: Losses) -> float:
    """Returns the temperature with the lowest log loss over all parts, or 1 if they have no rows.

    Where the margins are known, the targets are smoothed as by Platt (1999), so that rows that are
    all right do not make the model infinitely sure.
    """
    if not (rows := sum(float(part.rows) for part in parts)):
        return 1.0
    losses = sum(np.add(part.log_loss, part.margin / (rows + 2) / temperatures) for part in parts)
    return float(temperatures[np.argmin(losses)])


def calibration_sums(y: tf.Tensor, prediction: Prediction) -> MetricState:
    """Returns the sums from which reports draw calibration, and an export corrects it.

    `histogram` counts the negatives and the positives by the second class's probability. With more
    classes it counts the wrong and the right answers by the chosen class's probability.
    An adapted model of two classes also gives that histogram for its probabilities `AT_USUAL_MIX`.
    """
    probabilities = prediction["probabilities"]
    losses = losses_by_temperature(_logits(probabilities), y, TEMPERATURES)
    sums = {"histogram": _histogram(y, probabilities), "log_loss_by_temperature": losses.log_loss}
    if AT_USUAL_MIX in prediction:
        sums["histogram_at_usual_mix"] = _histogram(y, prediction[AT_USUAL_MIX])
    return sums


def _histogram(y: tf.Tensor, probabilities: tf.Tensor) -> tf.Tensor:
    if probabilities.shape[1] == 2:
        score, outcome = probabilities[:, 1], y
    else:
        score = tf.reduce_max(probabilities, axis=1)
        outcome = tf.cast(tf.equal(y, tf.argmax(probabilities, 1, tf.int32)), tf.int32)
    width = len(EDGES) + 1
    bins = tf.searchsorted(EDGES.astype(np.float32), score, side="right")
    return tf.reshape(count(outcome * width + bins, 2 * width), [2, width])


def calibrated(prediction: Prediction, calibration: Mapping[str, Any]) -> Prediction:
    """Applies an export's `temperature`, and then its `threshold` on the `positive` class."""

    def tempered(probabilities: tf.Tensor) -> tf.Tensor:
        temperature = calibration.get("temperature")
        return tf.nn.softmax(_logits(probabilities) / temperature) if temperature else probabilities

    result = dict(prediction)
    usual = result.pop(AT_USUAL_MIX, result["probabilities"]) if "probabilities" in result else None
    if calibration:
        result["probabilities"] = tempered(result["probabilities"])
    if threshold := calibration.get("threshold"):
        deciding = tempered(usual) if calibration.get("at_usual_mix") else result["probabilities"]
        positive = calibration["positive"]
        result["class_id"] = tf.cast(
            (deciding[:, positive] >= threshold) == bool(positive), tf.int64
        )
    return result


def _logits(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(probabilities, _SMALLEST))
