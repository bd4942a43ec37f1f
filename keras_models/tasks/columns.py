"""Arithmetic on targets of float32 [rows, outputs], in which a missing one is NaN."""

from __future__ import annotations

from keras_models.base.lazy import tf


def without_missing(
    targets: tf.Tensor, outputs: tf.Tensor, filler: tf.Tensor | float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Puts `filler` for each missing target, and stops the gradient of its output."""
    missing = tf.math.is_nan(targets)
    return tf.where(missing, filler, targets), tf.where(missing, tf.stop_gradient(outputs), outputs)


def mean_by_row(losses: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Averages [rows, outputs] over each row's known targets. Other shapes are left as they are."""
    if losses.shape.rank != 2:
        return losses
    known = ~tf.math.is_nan(targets)
    count = tf.reduce_sum(tf.cast(known, tf.float32), axis=1)
    return tf.math.divide_no_nan(tf.reduce_sum(tf.where(known, losses, 0.0), axis=1), count)


def sum_by_column(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Sums [rows, outputs] over each column's known targets, in float64."""
    values = tf.cast(values, tf.float64)
    return tf.reduce_sum(tf.where(tf.math.is_nan(targets), tf.zeros_like(values), values), axis=0)
