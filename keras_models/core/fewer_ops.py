"""Computes two of Keras 3's layers in fewer of TensorFlow's ops.

Keras 3 leaves it to XLA to fuse its ops. Without XLA, the hundred ops of its batch norm make a
ResNet's round on a CPU take 1.6 times as long.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import keras
import tensorflow as tf

from keras_models.core.keras_compat import patched


@contextlib.contextmanager
def patch(layers: Iterable[keras.layers.Layer]) -> Iterator[None]:
    """Replaces the `call` of each such layer, while a model is traced."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if _can_fuse(layer):
                stack.enter_context(patched(layer, call=partial(_batch_norm, layer, layer.call)))
            elif type(layer) is keras.layers.Flatten and layer.data_format == "channels_last":
                stack.enter_context(patched(layer, call=partial(_flatten, layer.call)))
        yield


def _flatten(call: Callable, inputs: tf.Tensor) -> tf.Tensor:
    width = inputs.shape[1:].num_elements()  # None if it is not known yet
    return tf.reshape(inputs, [-1, width]) if width else call(inputs)


def _can_fuse(layer: keras.layers.Layer) -> bool:
    return (
        type(layer) is keras.layers.BatchNormalization
        and layer.axis in (-1, 3)
        and layer.compute_dtype == "float32"
        and not (layer.renorm or layer.synchronized)
    )


def _batch_norm(
    layer: keras.layers.BatchNormalization,
    call: Callable,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    if inputs.shape.rank != 4 or mask is not None:
        return call(inputs, training=training, mask=mask)
    channels, learning = inputs.shape[-1], bool(training and layer.trainable)
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones(channels),
        offset=layer.beta.value if layer.center else tf.zeros(channels),
        mean=layer.moving_mean.value,
        variance=layer.moving_variance.value,
        epsilon=layer.epsilon,
        is_training=learning,
    )
    if learning:
        count = tf.cast(tf.size(inputs) // channels, tf.float32)
        # The kernel applies Bessel's correction, and Keras 3 does not.
        variance = tf.math.multiply_no_nan(variance, (count - 1) / count)
        for moving, found in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            moving.assign(moving.value * layer.momentum + found * (1 - layer.momentum))
    return outputs
