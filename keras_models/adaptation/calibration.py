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
    sums = {name: _histogram(*rows) for name, rows in ranked_outcomes(y, prediction).items()}
    return sums | {"log_loss_by_temperature": calibration_losses(y, prediction)}


def calibration_losses(y: tf.Tensor, prediction: Prediction) -> tf.Tensor:
    return losses_by_temperature(_logits(prediction["probabilities"]), y, TEMPERATURES).log_loss


def ranked_outcomes(y: tf.Tensor, prediction: Prediction) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
    """Returns each row's outcome and probability, for each histogram of `calibration_sums`."""
    probabilities = prediction["probabilities"]
    if probabilities.shape[1] != 2:
        is_right = tf.equal(y, tf.argmax(probabilities, 1, tf.int32))
        return {"histogram": (tf.cast(is_right, tf.int32), tf.reduce_max(probabilities, axis=1))}
    ranked = {"histogram": (y, probabilities[:, 1])}
    if AT_USUAL_MIX in prediction:
        ranked["histogram_at_usual_mix"] = y, prediction[AT_USUAL_MIX][:, 1]
    return ranked


def _histogram(outcomes: tf.Tensor, probabilities: tf.Tensor) -> tf.Tensor:
    width = len(EDGES) + 1
    bins = tf.searchsorted(EDGES.astype(np.float32), probabilities, side="right")
    return tf.reshape(count(outcomes * width + bins, 2 * width), [2, width])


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
        is_positive = deciding[:, positive] >= threshold
        result["class_id"] = tf.cast(is_positive if positive else ~is_positive, tf.int64)
    return result


def _logits(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(probabilities, _SMALLEST))
