"""Temperature scaling (Guo et al. 2017) from sums, so that it needs one pass over the clients."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

_TEMPERATURES = np.array(2 ** (np.arange(-9, 13) / 3), np.float32)


class Losses(NamedTuple):
    """Holds float64 sums over rows, with one loss for each temperature that is tried."""

    rows: tf.Tensor
    log_loss: tf.Tensor
    uniform_loss: tf.Tensor  # the same, if every class were equally the true one


def losses_by_temperature(logits: tf.Tensor, y: tf.Tensor) -> Losses:
    def at(temperature: tf.Tensor) -> tf.Tensor:
        losses = -tf.nn.log_softmax(logits / temperature)
        true, uniform = tf.gather(losses, y, batch_dims=1), tf.reduce_mean(losses, axis=1)
        return tf.reduce_sum([true, uniform], axis=1)

    sums = tf.unstack(tf.map_fn(at, tf.constant(_TEMPERATURES)), 2, axis=1)
    return Losses._make(tf.cast(one, tf.float64) for one in (tf.size(y), *sums))


def best_temperature(*parts: Losses) -> float:
    """Minimises the log loss, or returns 1 if there are no rows. The targets are smoothed as by
    Platt (1999), so that rows that are all right do not make the model infinitely sure."""
    if not (rows := sum(float(one.rows) for one in parts)):
        return 1.0
    doubt = 1 / (rows + 2)
    loss = sum((1 - doubt) * one.log_loss + doubt * one.uniform_loss for one in parts)
    return float(_TEMPERATURES[np.argmin(loss)])
