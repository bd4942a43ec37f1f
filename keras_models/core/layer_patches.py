"""Replaces the `call` of some Keras layers while a `Network` traces its model.

- A strided 1×1 convolution on few channels slices its input. In TensorFlow 2.22, oneDNN's gradient
  for it is wrong, and can corrupt memory.
- An adapted `Normalization` reads its weights. Keras computes with copies that `adapt` made.
- With mixed precision, dense and convolutional layers multiply in bfloat16, which has float32's
  range and so needs no loss scaling. Keras's own policy is fixed when a layer is built, and would
  not reach a user's model.
- Keras 3's batch norm and `Flatten` use fewer ops. Keras leaves fusing to XLA, and without XLA the
  hundred ops of its batch norm make a ResNet's round on a CPU take 1.6 times as long.
- In a compiled block of clients, batch norm leaves out the padding, and a convolution on few
  channels is a matrix product. On an H100, that was twice as fast as a grouped convolution.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import keras
import tensorflow as tf

from keras_models.core.keras_compat import all_layers, is_keras_2, patched

REGISTER_WIDTH = 16  # floats, with AVX-512. oneDNN's fault needs fewer channels than this.
_BFLOAT16_LAYERS = {"Dense", "EinsumDense", "Conv1D", "Conv2D", "DepthwiseConv2D"}
_mixed = contextvars.ContextVar("mixed", default=False)
_real_rows = contextvars.ContextVar[tf.Tensor | None]("real_rows", default=None)
_MAX_PATCH_VALUES = 512  # the patches of a convolution on more channels take too much memory


@contextlib.contextmanager
def mixed_precision(wanted: bool) -> Iterator[None]:
    """Switches mixed precision on or off for the networks that are traced in the block."""
    token = _mixed.set(wanted)
    try:
        yield
    finally:
        _mixed.reset(token)


@contextlib.contextmanager
def in_compiled_block(is_real: tf.Tensor) -> Iterator[None]:
    """Prepares the networks that are traced in the `with` block for a batch with padding.

    `is_real` says of each row whether it is the client's own.
    """
    token = _real_rows.set(is_real)
    try:
        yield
    finally:
        _real_rows.reset(token)


@contextlib.contextmanager
def applied(
    layers: Iterable[keras.layers.Layer], head: keras.layers.Layer | None, *, training: bool
) -> Iterator[None]:
    """Patches `layers` for the block. Mixed precision applies in training, and not to the head."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if call := _replacement(layer, training and _mixed.get() and layer is not head):
                stack.enter_context(patched(layer, call=partial(call, layer, layer.call)))
            if _real_rows.get() is not None and _has_small_patches(layer):
                stack.enter_context(patched(layer, convolution_op=partial(_by_patches, layer)))
        yield


def _replacement(layer: keras.layers.Layer, in_bfloat16: bool) -> Callable | None:
    if _has_faulty_gradient(layer):
        return _sliced_convolution
    if is_adapted(layer):
        return _normalization
    if in_bfloat16 and type(layer).__name__ in _BFLOAT16_LAYERS:
        return _in_bfloat16
    if type(layer) is keras.layers.Flatten and layer.data_format == "channels_last":
        return _flatten
    if _real_rows.get() is not None and type(layer).__name__ == "BatchNormalization":
        return _batch_norm_of_real_rows
    return _batch_norm if _can_fuse(layer) else None


def _has_faulty_gradient(layer: keras.layers.Layer) -> bool:
    return (
        type(layer).__name__ in ("Conv1D", "Conv2D", "Conv3D")
        and type(layer).__module__.startswith(("keras.", "tf_keras."))
        and layer.built
        and max(layer.kernel_size) == 1
        and max(layer.strides) > 1
        and layer.weights[0].shape[-2] < REGISTER_WIDTH
        and (layer.groups, layer.data_format) == (1, "channels_last")
    )


def _sliced_convolution(layer: keras.layers.Layer, call: Callable, inputs: tf.Tensor) -> tf.Tensor:
    kept = skip_pixels(inputs, layer.strides)
    with patched(layer, strides=(1,) * len(layer.strides)):
        return call(kept)


def skip_pixels(inputs: tf.Tensor, strides: tuple[int, ...]) -> tf.Tensor:
    """Keeps the pixels that a 1×1 convolution with these strides would read."""
    return inputs[(..., *(slice(None, None, stride) for stride in strides), slice(None))]


def _has_small_patches(layer: keras.layers.Layer) -> bool:
    return (
        type(layer) is keras.layers.Conv2D
        and layer.strides == layer.dilation_rate == (1, 1)
        and math.prod(layer.weights[0].shape[:3]) <= _MAX_PATCH_VALUES
    )


def _by_patches(layer: keras.layers.Conv2D, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    sizes = layer.kernel_size
    if layer.padding == "same":
        x = tf.pad(x, [(0, 0), *(((size - 1) // 2, size // 2) for size in sizes), (0, 0)])
    height, width = (side - size + 1 for side, size in zip(x.shape[1:3], sizes, strict=True))
    corners = itertools.product(*map(range, sizes))
    patches = tf.concat([x[:, i : i + height, j : j + width] for i, j in corners], axis=3)
    table = tf.reshape(kernel, [patches.shape[3], layer.filters])
    products = tf.reshape(patches, [-1, patches.shape[3]]) @ table
    return tf.reshape(products, [-1, height, width, layer.filters])


def is_adapted(layer: keras.layers.Layer) -> bool:
    """Says whether `layer` is a `Normalization` whose mean and variance are weights."""
    return hasattr(layer, "adapt_mean")


def refresh_normalizations(model: keras.Model) -> None:
    """Renews the copies that they compute with. Call it after assigning to a model's weights."""
    for layer in filter(is_adapted, all_layers(model)):
        layer.finalize_state()


def _normalization(layer: keras.layers.Layer, call: Callable, inputs: tf.Tensor) -> tf.Tensor:
    mean = tf.reshape(layer.adapt_mean, layer.mean.shape)
    with patched(layer, mean=mean, variance=tf.reshape(layer.adapt_variance, mean.shape)):
        return call(inputs)


def _in_bfloat16(layer: keras.layers.Layer, call: Callable, x: tf.Tensor, **_: object) -> tf.Tensor:
    """Adds the bias in float32. Otherwise TensorFlow fuses the product and the sum into a kernel
    that CPUs without AVX-512 lack."""
    changed = {
        name: tf.cast(tf.convert_to_tensor(value), tf.bfloat16)
        for name, value in vars(layer).items()
        if isinstance(value, tf.Variable | keras.Variable)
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


def _flatten(_: keras.layers.Layer, call: Callable, inputs: tf.Tensor) -> tf.Tensor:
    width = inputs.shape[1:].num_elements()  # None if it is not known yet
    return tf.reshape(inputs, [-1, width]) if width else call(inputs)


def _batch_norm_of_real_rows(
    _: keras.layers.Layer, call: Callable, x: tf.Tensor, training: bool | None = None, **__: object
) -> tf.Tensor:
    by_row = tf.reshape(_real_rows.get(), [-1] + [1] * (x.shape.rank - 2))
    return call(x, training=training, mask=tf.broadcast_to(by_row, tf.shape(x)[:-1]))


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
        for moving, of_batch in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            moving.assign(moving.value * layer.momentum + of_batch * (1 - layer.momentum))
    return outputs
