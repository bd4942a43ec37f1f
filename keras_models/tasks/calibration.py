"""The sums from which a classifier's calibration is drawn and corrected."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.tasks.base import MetricState, Prediction
from keras_models.tasks.classification import count
from keras_models.tasks.histogram import EDGES, TEMPERATURES

_SMALLEST = float(np.finfo(np.float32).tiny)


def calibration_sums(targets: tf.Tensor, probabilities: tf.Tensor) -> MetricState:
    """`histogram` counts the negatives and the positives by the second class's probability. With
    more classes it counts the wrong and the right answers by the chosen class's probability."""
    if probabilities.shape[1] == 2:
        score, outcome = probabilities[:, 1], targets
    else:
        score = tf.reduce_max(probabilities, axis=1)
        outcome = tf.cast(tf.equal(targets, tf.argmax(probabilities, 1, tf.int32)), tf.int32)
    width = len(EDGES) + 1
    bins = tf.searchsorted(EDGES.astype(np.float32), score, side="right")
    logits = _logits(probabilities)

    def log_loss(temperature: tf.Tensor) -> tf.Tensor:
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits / temperature)
        return tf.reduce_sum(each)

    return {
        "histogram": tf.reshape(count(outcome * width + bins, 2 * width), [2, width]),
        "log_loss_by_temperature": tf.map_fn(log_loss, tf.constant(TEMPERATURES, tf.float32)),
    }


def calibrated(prediction: Prediction, calibration: Mapping[str, Any]) -> Prediction:
    """Applies an export's `temperature`, and then its `threshold` on the second class."""
    found = dict(prediction)
    if temperature := calibration.get("temperature"):
        found["probabilities"] = tf.nn.softmax(_logits(found["probabilities"]) / temperature)
    if threshold := calibration.get("threshold"):
        found["class_id"] = tf.cast(found["probabilities"][:, 1] >= threshold, tf.int64)
    return found


def _logits(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(probabilities, _SMALLEST))
