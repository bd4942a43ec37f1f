"""Mixed precision: dense and convolutional layers multiply in bfloat16, and all else stays float32.

bfloat16 has float32's range, so no loss needs scaling. Keras's own policy is fixed when a layer is
built, and so would not reach a user's model.
"""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from keras_models.core.keras_compat import computing_in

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
                stack.enter_context(_patched(layer))
        yield


def _patched(layer: keras.layers.Layer) -> contextlib.AbstractContextManager[None]:
    """Adds the bias in float32. Otherwise TensorFlow fuses the product and the sum into a kernel
    that CPUs without AVX-512 lack."""
    call, bias, activation = layer.call, layer.bias, layer.activation
    weights = {name: one for name, one in vars(layer).items() if isinstance(one, tf.Variable)}

    def mixed(x: tf.Tensor, **_: object) -> tf.Tensor:
        y = tf.cast(call(tf.cast(x, tf.bfloat16)), tf.float32)
        if getattr(layer, "data_format", None) == "channels_first" and bias is not None:
            return activation(tf.nn.bias_add(y, bias.value(), "NCHW"))
        return activation(y if bias is None else y + bias.value())

    casts = {name: tf.cast(one.value(), tf.bfloat16) for name, one in weights.items()}
    linear = {"bias": None, "use_bias": False, "activation": None}
    return computing_in(layer, tf.bfloat16, call=mixed, **casts | linear)
