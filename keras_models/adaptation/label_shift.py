"""Personalising to a client's label mix without its labels: the two halves of `adapt`."""

import tensorflow as tf

_EM_STEPS = 30
_MIN_PRIOR_ROWS = 10


def training_offset(labels: tf.Tensor, classes: int) -> tf.Tensor:
    """Log label frequencies, [classes]. A model trained with them added to its logits learns
    no client's label mix (logit adjustment; Menon et al. 2021)."""
    counts = tf.cast(tf.math.bincount(labels, minlength=classes, maxlength=classes), tf.float32)
    smoothed = tf.ensure_shape(counts, [classes]) + 1.0
    return tf.math.log(smoothed / tf.reduce_sum(smoothed))


def reweight(logits: tf.Tensor, label_mix: tf.Tensor) -> tf.Tensor:
    """Probabilities, [rows, classes], on a client with this mix."""
    return tf.nn.softmax(logits + tf.math.log(label_mix))


def estimate_label_mix(logits: tf.Tensor, population_mix: tf.Tensor) -> tf.Tensor:
    """Expectation-maximisation from uniform (Saerens et al. 2002).

    The population's mix counts as a few extra rows, so that a tiny client is not hurt.
    """
    classes = logits.shape[-1]
    prior_counts = population_mix * max(classes, _MIN_PRIOR_ROWS)

    def improve(step: tf.Tensor, mix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        counts = tf.reduce_sum(reweight(logits, mix), axis=0) + prior_counts
        return step + 1, counts / tf.reduce_sum(counts)

    uniform = tf.fill([classes], 1.0 / classes)
    return tf.while_loop(lambda step, _: step < _EM_STEPS, improve, (0, uniform))[1]
