"""Scales each window of a series by its own history, so that one model suits series of any size.

The encoder scales the history, and an export scales the forecast back. Losses and metrics never see
the inputs, so a window's targets bring along what they need of the history.
"""

from __future__ import annotations

from typing import NamedTuple

from keras_models.base.lazy import np, tf


class Window(NamedTuple):
    """The parts of the targets that a model of series trains on."""

    future: tf.Tensor  # [rows, horizon], in the user's unit, as a dataset stores it
    last_season: tf.Tensor  # [rows, horizon]: the latest known value at each step's time of season
    last_value: tf.Tensor  # [rows, 1], as are the next two
    level: tf.Tensor
    scale: tf.Tensor

    @classmethod
    def of(cls, targets: tf.Tensor, horizon: int) -> Window:
        return cls(*tf.split(targets, [horizon, horizon, 1, 1, 1], axis=1))

    @staticmethod
    def width(horizon: int) -> int:
        return 2 * horizon + 3


def window_targets(future: np.ndarray, history: np.ndarray, season: int) -> tf.Tensor:
    """Packs a `Window` into one tensor."""
    last_season = history[:, np.arange(future.shape[1]) % season - season]
    return tf.concat([future, last_season, history[:, -1:], *level_and_scale(history)], axis=1)


def level_and_scale(history: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the mean and the standard deviation of each row's known values, [rows, 1]."""
    is_known, last = ~tf.math.is_nan(history), history[:, -1:]
    # Without the last value taken off, rounding would give a flat series a scale.
    base = tf.where(tf.math.is_nan(last), 0.0, last)
    changes = tf.where(is_known, history - base, 0.0)
    count = tf.reduce_sum(tf.cast(is_known, tf.float32), axis=1, keepdims=True)
    mean = tf.reduce_sum(changes, axis=1, keepdims=True) / count
    squares = tf.where(is_known, tf.square(changes - mean), 0.0)
    return base + mean, tf.sqrt(tf.reduce_sum(squares, axis=1, keepdims=True) / count)
