"""Next-token prediction: each position of a window of text has the following token as its class."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.tasks.base import MetricState, Prediction, Task
from keras_models.tasks.classification import Classification
from keras_models.tasks.metrics import NEXT_TOKEN

_MAX_LOGITS, _MAX_WINDOWS = 2**23, 32  # that are measured at once


class NextToken(Task):
    """Logits are [windows, length, tokens]. Targets are [windows, length, 2]: each next token's
    id, and its size in bytes, which is 0 for padding. Inputs are padded with the token `end`."""

    kind = NEXT_TOKEN
    score_limit = 8.0  # bits in a byte

    def __init__(self, outputs: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(outputs, settings)
        length, self.end = self.settings.get("length", 1), self.settings.get("end", outputs - 1)
        self.positions = (length,)
        self.target_spec = tf.TensorSpec([None, length, 2], tf.int32)
        self.rows_at_once = min(max(_MAX_LOGITS // (length * outputs), 1), _MAX_WINDOWS)
        self._each_token = Classification(outputs, settings)

    def loss(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Scales the windows' losses so that their mean is the mean over the batch's tokens."""
        ids, present = targets[..., 0], tf.cast(targets[..., 1] > 0, tf.float32)
        each = self._each_token.loss(tf.reshape(ids, [-1]), tf.reshape(logits, [-1, self.outputs]))
        sums = tf.reduce_sum(tf.reshape(each, tf.shape(ids)) * present, axis=1)
        return sums / tf.reduce_mean(tf.reduce_sum(present, axis=1))

    default_loss = loss

    def check_loss(self) -> None:
        self._each_token.check_loss()

    def predict(self, logits: tf.Tensor) -> Prediction:
        return {"logits": logits}

    def guess(self, targets: tf.Tensor, label_counts: np.ndarray) -> Prediction:
        """Predicts each token as often as `label_counts` has it, whatever came before."""
        return {"logits": tf.cast(tf.math.log(tf.cast(label_counts + 1, tf.float64)), tf.float32)}

    def measure(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        each = self.measure_windows(targets, prediction)
        return {"examples": tf.shape(targets)[0], **tf.nest.map_structure(tf.reduce_sum, each)}

    def measure_windows(self, targets: tf.Tensor, prediction: Prediction) -> MetricState:
        """Returns the `bits`, `bytes`, `tokens` and `correct` tokens of each window."""
        (ids, sizes), logits = tf.unstack(targets, 2, axis=2), prediction["logits"]
        nats = -tf.gather(tf.nn.log_softmax(logits), ids, batch_dims=logits.shape.rank - 1)
        each = {
            "bits": nats / math.log(2),
            "bytes": sizes,
            "tokens": sizes > 0,
            "correct": tf.equal(tf.argmax(logits, axis=-1, output_type=tf.int32), ids),
        }
        return {
            name: tf.reduce_sum(tf.where(sizes > 0, tf.cast(values, tf.float64), 0), axis=1)
            for name, values in each.items()
        }

    def scores(self, state: MetricState) -> dict[str, tf.Tensor]:
        bits = tf.convert_to_tensor(state["bits"])
        return {
            "bits_per_byte": bits / state["bytes"],
            "perplexity": 2 ** (bits / state["tokens"]),
            "accuracy": tf.convert_to_tensor(state["correct"]) / state["tokens"],
        }

    def by_prediction(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.gather_nd(values, tf.where(self._present(x)))

    def by_row(self, x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        present = tf.cast(self._present(x), tf.float32)[..., None]
        return tf.reduce_sum(values * present, axis=1) / tf.reduce_sum(present, axis=1)

    def _present(self, x: tf.Tensor) -> tf.Tensor:
        """`end` is padding, except in first place, where it opens a text."""
        return tf.not_equal(x, self.end) | tf.equal(tf.range(tf.shape(x)[1]), 0)
