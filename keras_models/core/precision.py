"""Mixed precision: dense and convolutional layers multiply in bfloat16, and all else stays float32.

bfloat16 has float32's range, so no loss needs scaling. Keras's own policy is fixed when a layer is
built, and so would not reach a user's model.
"""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf

_LAYERS = {"Dense", "EinsumDense", "Conv1D", "Conv2D", "DepthwiseConv2D"}
_mixed = contextvars.ContextVar("mixed", default=False)


@contextlib.contextmanager
def mixed_precision(wanted: bool) -> Iterator[None]:
    """For the networks that are traced in the block."""
    token = _mixed.set(wanted)
    try:
        yield
    finally:
        _mixed.reset(token)


@contextlib.contextmanager
def lowered(layers: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers if _mixed.get() else ():
            if type(layer).__name__ in _LAYERS:
                stack.enter_context(mock.patch.dict(vars(layer), _in_bfloat16(layer)))
        yield


def _in_bfloat16(layer: Any) -> dict[str, Any]:
    """The bias is added in float32, or TensorFlow would fuse both into a kernel that CPUs without
    AVX-512 lack."""
    call, bias, activation = layer.call, layer.bias, layer.activation
    weights = {name: one for name, one in vars(layer).items() if isinstance(one, tf.Variable)}

    def mixed(x: tf.Tensor, **_: Any) -> tf.Tensor:
        y = tf.cast(call(tf.cast(x, tf.bfloat16)), tf.float32)
        if getattr(layer, "data_format", None) == "channels_first" and bias is not None:
            return activation(tf.nn.bias_add(y, bias.value(), "NCHW"))
        return activation(y if bias is None else y + bias.value())

    return {
        **{name: tf.cast(one.value(), tf.bfloat16) for name, one in weights.items()},
        **{"bias": None, "use_bias": False, "activation": None},
        "_compute_dtype_object": tf.bfloat16,
        "call": mixed,
    }
