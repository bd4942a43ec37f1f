"""Draws the random numbers of `noise.py` inside a graph, anew each time that the graph runs.

The ops call Python, which TFF's own runtime can't do.
"""

import tensorflow as tf

from keras_models.core.structures import Nested
from keras_models.core.tensorflow_compat import python_op
from tff_algos.core import noise

_gaussian = python_op(noise.gaussian, tf.float64)
_uniform = python_op(noise.uniform, tf.float64)
_words = python_op(noise.words, tf.uint64)


def with_noise(values: Nested, deviation: float | tf.Tensor) -> Nested:
    """Adds Gaussian noise to every number. It adds in float64, and only then rounds."""

    def noisy(tensor: tf.Tensor) -> tf.Tensor:
        draws = _gaussian(tf.cast(deviation, tf.float64), tf.shape(tensor))
        total = tf.cast(tensor, tf.float64) + tf.ensure_shape(draws, tensor.shape)
        return tf.cast(total, tensor.dtype)

    return tf.nest.map_structure(noisy, values)


def coin_flips(count: tf.Tensor, chance: float) -> tf.Tensor:
    """Returns that many independent bools, each of which is true with that chance."""
    return tf.ensure_shape(_uniform(count), [None]) < chance


def secret_seed() -> tf.Tensor:
    """Returns a seed for stateless random ops that no other party knows."""
    return tf.bitcast(tf.ensure_shape(_words(tf.constant(2)), [2]), tf.int64)
