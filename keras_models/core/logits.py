"""Recovers logits from a model that ends in a softmax or a sigmoid."""

import numpy as np
import tensorflow as tf

from keras_models.core import keras_compat

_RESHAPING_OPS = ("Identity", "Reshape", "Squeeze", "EnsureShape")
_EPSILON = 1e-7  # at which Keras's losses clip probabilities


def before_activation(outputs: tf.Tensor) -> tf.Tensor | None:
    """Returns the input of the softmax or sigmoid that made the traced `outputs`, if one did."""
    if (logits := keras_compat.logits_of(outputs)) is not outputs:
        return logits
    op = outputs.op
    while op.type in _RESHAPING_OPS:
        op = op.inputs[0].op
    over_classes = op.type == "Softmax" and op.inputs[0].shape[-1] == outputs.shape[-1]
    if over_classes or op.type == "Sigmoid":
        return tf.ensure_shape(tf.reshape(op.inputs[0], tf.shape(outputs)), outputs.shape)
    return None


def are_probabilities(outputs: np.ndarray) -> bool:
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=-1), 1, atol=1e-4))


def from_probabilities(outputs: tf.Tensor) -> tf.Tensor:
    """Undoes the last activation. Where there is none, as after a mean of two softmaxes, it takes
    logarithms, as Keras's losses do."""
    if (logits := before_activation(outputs)) is not None:
        return logits
    clipped = tf.clip_by_value(outputs, _EPSILON, 1 - _EPSILON)
    return tf.math.log(clipped / (1 - clipped) if outputs.shape[-1] == 1 else clipped)


def for_two_classes(logit: tf.Tensor) -> tf.Tensor:
    """Turns [rows, 1] into [rows, 2], whose softmax is `1 - sigmoid(logit), sigmoid(logit)`."""
    return tf.concat([tf.zeros_like(logit), logit], axis=-1)
