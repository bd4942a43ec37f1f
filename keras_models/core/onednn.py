"""Avoids a faulty kernel in TensorFlow 2.14's oneDNN.

Its gradient for a strided 1×1 convolution is wrong, and can corrupt memory, when there are fewer
input channels than a vector register holds.
"""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial

import keras
import tensorflow as tf

from keras_models.core.keras_compat import patched

REGISTER_WIDTH = 16  # floats, with AVX-512


class SlicedConv2D(keras.layers.Conv2D):
    """A strided 1×1 convolution that skips pixels by slicing. The built-in models use it, so that
    they are safe outside a `Network` too."""

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return _sliced(self.strides, inputs, kernel)


def is_affected(layer: keras.layers.Layer) -> bool:
    return (
        type(layer).__name__ in ("Conv1D", "Conv2D", "Conv3D")
        and type(layer).__module__.startswith(("keras.", "tf_keras."))
        and layer.built
        and max(layer.kernel_size) == 1
        and max(layer.strides) > 1
        and layer.kernel.shape[-2] < REGISTER_WIDTH
        and (layer.groups, layer.data_format) == (1, "channels_last")
    )


@contextlib.contextmanager
def without_strides(layers: Iterable[keras.layers.Layer]) -> Iterator[None]:
    """Makes the affected layers skip pixels by slicing, which computes the same."""
    with contextlib.ExitStack() as stack:
        for layer in filter(is_affected, layers):
            stack.enter_context(patched(layer, convolution_op=partial(_sliced, layer.strides)))
        yield


def _sliced(strides: tuple[int, ...], inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    kept = inputs[(..., *(slice(None, None, stride) for stride in strides), slice(None))]
    return tf.nn.convolution(kept, kernel)
