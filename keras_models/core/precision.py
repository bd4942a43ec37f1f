"""Mixed precision: dense and convolutional layers multiply in bfloat16, and all else stays float32.

bfloat16 has float32's range, so no loss needs scaling. Keras's own policy is fixed when a layer is
built, and so would not reach a user's model.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import keras
import tensorflow as tf

from keras_models.core.keras_compat import is_keras_2, patched

_LAYERS = {"Dense", "EinsumDense", "Conv1D", "Conv2D", "DepthwiseConv2D"}
_mixed = contextvars.ContextVar("mixed", default=False)


@contextlib.contextmanager
def mixed_precision(wanted: bool) -> Iterator[None]:
    """Switches mixed precision on or off for the networks that are traced in the block."""
    token = _mixed.set(wanted)
    try:
        yield
    finally:
        _mixed.reset(token)


@contextlib.contextmanager
def in_bfloat16(layers: Iterable[keras.layers.Layer]) -> Iterator[None]:
    """Patches the dense and convolutional `layers`, if mixed precision is on."""
    with contextlib.ExitStack() as stack:
        for layer in layers if _mixed.get() else ():
            if type(layer).__name__ in _LAYERS:
                stack.enter_context(patched(layer, call=partial(_call, layer, layer.call)))
        yield


def _call(layer: keras.layers.Layer, call: Callable, x: tf.Tensor, **_: object) -> tf.Tensor:
    """Adds the bias in float32. Otherwise TensorFlow fuses the product and the sum into a kernel
    that CPUs without AVX-512 lack."""
    changed = {
        name: tf.cast(tf.convert_to_tensor(one), tf.bfloat16)
        for name, one in vars(layer).items()
        if isinstance(one, tf.Variable | keras.Variable)
    }
    changed |= {"bias": None, "use_bias": False, "activation": None}
    if is_keras_2(layer):  # or it casts `x` back
        changed["_compute_dtype_object"] = tf.bfloat16
    with patched(layer, **changed):
        y = tf.cast(call(tf.cast(x, tf.bfloat16)), tf.float32)
    if layer.bias is None:
        return layer.activation(y)
    if getattr(layer, "data_format", None) == "channels_first":
        return layer.activation(tf.nn.bias_add(y, layer.bias, "NCHW"))
    return layer.activation(y + tf.convert_to_tensor(layer.bias))
