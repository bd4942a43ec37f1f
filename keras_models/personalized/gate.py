"""pFedMoE's gate, which maps a raw input to the weights of the shared and the private expert.

Its layers are flatten, switchable norm, linear, batch norm, sigmoid, linear to 2, batch norm and
softmax. They are written out, since Keras has no switchable norm, and its batch norm fails on a
batch of one row.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.core.structures import Tensors, Weights

_MOMENTUM, _EPSILON = 0.9, 1e-5
_TOKEN_BINS = 256  # a token's id is no quantity, so for text the gate reads token counts


def inputs_for(rows: tf.TensorSpec) -> int:
    """Returns the width of the gate's input for rows of this type."""
    return _TOKEN_BINS if rows.dtype == tf.int32 else rows.shape[1:].num_elements()


def new_gate(inputs: int, hidden: int, start: float, seed: int) -> Weights:
    """Returns a gate's initial weights. `start` is the shared expert's weight for a median row."""
    random, widths = np.random.default_rng([seed, inputs]), (inputs, hidden, 2)
    kernels = [
        random.uniform(-1, 1, (a, b)) * np.sqrt(6 / (a + b)) for a, b in (widths[:2], widths[1:])
    ]
    scales, shifts = [*map(np.ones, widths)], [*map(np.zeros, widths)]
    lean = np.array([np.log(start / (1 - start)), 0])
    trainable = [np.zeros([2, 2]), *kernels, *scales, *shifts[:2], lean]
    groups: Any = (trainable, [*shifts, *scales], [])
    return Weights(*(tuple(array.astype(np.float32) for array in group) for group in groups))


def shared_weight(
    gate: Weights, x: tf.Tensor, *, training: bool, row_weights: Any = None
) -> tuple[tf.Tensor, Tensors]:
    """Returns the shared expert's weight, [rows, 1], and the gate's updated statistics."""
    switch, first, second, *affine = gate.trainable
    statistics = list(gate.statistics)

    def normalise(rows: tf.Tensor, layer: int) -> tf.Tensor:
        kept: Any = (gate.statistics[layer], gate.statistics[3 + layer])
        mean, variance = kept
        if training:  # One row has no variance, so it is treated as in inference.
            count, *moments = _batch_moments(rows, row_weights)
            mean, variance = (tf.where(count > 1, *two) for two in zip(moments, kept, strict=True))
            for slot, old, new in ((layer, kept[0], mean), (3 + layer, kept[1], variance)):
                statistics[slot] = old + (1 - _MOMENTUM) * (new - old)
        if layer == 0:  # switchable: a learnt mix of the batch's moments and the row's own
            row_mean, row_variance = tf.nn.moments(rows, [1], keepdims=True)
            shares = tf.nn.softmax(switch)
            mean = shares[0, 0] * mean + shares[0, 1] * row_mean
            variance = shares[1, 0] * variance + shares[1, 1] * row_variance
        scale, shift = affine[layer], affine[3 + layer]
        return (rows - mean) * tf.math.rsqrt(variance + _EPSILON) * scale + shift

    if x.dtype == tf.int32:
        present = tf.cast(x > 0, tf.float32)
        x = tf.raw_ops.DenseBincount(input=x % _TOKEN_BINS, size=_TOKEN_BINS, weights=present)
    flat = tf.reshape(tf.cast(x, tf.float32), [-1, first.shape[0]])
    hidden = tf.sigmoid(normalise(normalise(flat, 0) @ first, 1))
    return tf.nn.softmax(normalise(hidden @ second, 2))[:, :1], tuple(statistics)


def _batch_moments(rows: tf.Tensor, weights: Any) -> tuple[tf.Tensor, ...]:
    """Returns the number of rows, their mean and their variance. Rows of weight 0 are padding."""
    if weights is None:
        return tf.shape(rows)[0], *tf.nn.moments(rows, [0])
    mean = tf.reduce_mean(rows * weights[:, None], 0)
    variance = tf.reduce_mean(tf.square(rows - tf.stop_gradient(mean)) * weights[:, None], 0)
    return tf.math.count_nonzero(weights), mean, variance
