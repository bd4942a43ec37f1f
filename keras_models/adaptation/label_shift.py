"""The part of `--adapt` that applies during training."""

import tensorflow as tf


def training_offset(labels: tf.Tensor, classes: int) -> tf.Tensor:
    """Returns a client's log label frequencies, [classes].

    A model that trains with them added to its logits learns no client's label mix (logit
    adjustment; Menon et al. 2021).
    """
    counts = tf.cast(tf.math.bincount(labels, minlength=classes, maxlength=classes), tf.float32)
    smoothed = tf.ensure_shape(counts, [classes]) + 1.0
    return tf.math.log(smoothed / tf.reduce_sum(smoothed))
