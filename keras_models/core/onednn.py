"""Avoids a faulty kernel in TensorFlow's oneDNN, as of 2.22.

Its gradient for a strided 1×1 convolution is wrong, and can corrupt memory, when there are fewer
input channels than a vector register holds.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import keras
import tensorflow as tf

from keras_models.core.keras_compat import patched

REGISTER_WIDTH = 16  # floats, with AVX-512


class SlicedConv2D(keras.layers.Conv2D):
    """A strided 1×1 convolution that skips pixels by slicing. The built-in models use it, so that
    they are safe outside a `Network` too."""

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.nn.convolution(_skip(inputs, self.strides), kernel)


def is_affected(layer: keras.layers.Layer) -> bool:
    return (
        type(layer).__name__ in ("Conv1D", "Conv2D", "Conv3D")
        and type(layer).__module__.startswith(("keras.", "tf_keras."))
        and layer.built
        and max(layer.kernel_size) == 1
        and max(layer.strides) > 1
        and layer.weights[0].shape[-2] < REGISTER_WIDTH
        and (layer.groups, layer.data_format) == (1, "channels_last")
    )


@contextlib.contextmanager
def without_strides(layers: Iterable[keras.layers.Layer]) -> Iterator[None]:
    """Makes the affected layers skip pixels by slicing, which computes the same."""
    with contextlib.ExitStack() as stack:
        for layer in filter(is_affected, layers):
            stack.enter_context(patched(layer, call=partial(_sliced, layer, layer.call)))
        yield


def _sliced(layer: keras.layers.Layer, call: Callable, inputs: tf.Tensor) -> tf.Tensor:
    kept = _skip(inputs, layer.strides)
    with patched(layer, strides=(1,) * len(layer.strides)):
        return call(kept)


def _skip(inputs: tf.Tensor, strides: tuple[int, ...]) -> tf.Tensor:
    return inputs[(..., *(slice(None, None, stride) for stride in strides), slice(None))]
