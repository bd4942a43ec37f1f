"""The settings that an architecture is built from, and layers that the image models share."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_models.architectures.names import Name, Takes
from keras_models.base.errors import InputError
from keras_models.core.layer_patches import REGISTER_WIDTH, skip_pixels
from keras_models.core.topology import Symbolic

_INSTEAD = {"images": "cnn", "signals": "conv1d", "text": "bag", "numbers": "mlp"}
_FOR_EACH_PIXEL = ("linear", "mlp")
_WRONG_INPUT = {
    "next tokens": "predicts next tokens. {}, or partition with --task next_token",
    "text": "needs text. {}, or partition with --text COL",
    "images": "needs images of at least 4×4 pixels. {}",
    "signals": "needs rows of time × channels. {}",
    "masks": "predicts masks. {}, or partition with --task segmentation",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """Says which architecture to build, and for what data."""

    title: str  # the name as it was typed
    name: Name
    tokens: int  # how many token ids there are, or 0 without text
    initializers: Iterator[keras.initializers.Initializer]
    next_tokens: bool = False  # whether that is the task
    masks: bool = False  # likewise
    table: Symbolic | None = None  # the columns beside the text or the array

    def require(self, x: Any, takes: Takes) -> None:
        """Raises unless `x` is the kind of input that the architecture `takes`."""
        images = len(x.shape) == 4 and min(x.shape[1:3]) >= 4
        actual = "images" if images else "signals" if len(x.shape) == 3 else "numbers"
        actual = "text" if self.tokens else actual
        if self.masks:
            if (takes != "masks" and self.name.base not in _FOR_EACH_PIXEL) or self.name.side:
                raise InputError(
                    f"The model {self.title} does not predict masks. Use --model unet."
                )
            return
        if self.next_tokens and takes != "next tokens":
            raise InputError(
                f"The model {self.title} does not predict next tokens. Use --model gpt, or a "
                "GPT-2 such as distilgpt2+lora."
            )
        if not self.next_tokens and takes not in (actual, "anything"):
            problem = _WRONG_INPUT[takes].format(f"Use --model {_INSTEAD[actual]}")
            raise InputError(f"The model {self.title} {problem}.")

    def convolution(self, x: Any, filters: int, size: int, stride: int, *names: str) -> Any:
        """Adds a convolution and its norm. It pads as PyTorch does, so PyTorch's weights fit."""
        conv_name, norm_name = names or (None, None)
        if stride > 1 and size > 1:
            x = keras.layers.ZeroPadding2D(size // 2)(x)
        is_affected = stride > 1 and size == 1 and x.shape[-1] < REGISTER_WIDTH
        x = (SlicedConv2D if is_affected else keras.layers.Conv2D)(
            filters,
            size,
            stride,
            "valid" if stride > 1 else "same",
            use_bias=False,
            kernel_initializer="he_normal",
            name=conv_name,
        )(x)
        return self.norm(x, norm_name)

    def norm(self, x: Any, name: str | None = None) -> Any:
        if self.name.group_norm:  # two groups, as in Hsieh et al. 2020
            groups = math.gcd(2, x.shape[-1])
            return GroupNorm(groups, epsilon=1e-5, name=name)(x)
        # Keras's usual momentum, 0.99, is too slow for a client's few steps.
        return keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name)(x)


class SlicedConv2D(keras.layers.Conv2D):
    """A strided 1×1 convolution that avoids oneDNN's faulty gradient outside a `Network` too."""

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.nn.convolution(skip_pixels(inputs, self.strides), kernel)


class GroupNorm(keras.layers.GroupNormalization):
    """Group normalization for images, several times as fast on a CPU as Keras's. TensorFlow sums
    and broadcasts slowly over a few channels, so this works on whole rows of pixels."""

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        _, height, width, channels = x.shape
        gamma, beta = (
            tf.reshape(part, [1, 1, self.groups, -1]) for part in (self.gamma, self.beta)
        )
        arguments = tf.reshape(x, [-1, height, width * channels]), gamma, beta
        # A custom gradient takes fewer passes over the pixels, but has no place in an export.
        normed = (
            tf.custom_gradient(self._norm)(*arguments) if training else self._norm(*arguments)[0]
        )
        return tf.reshape(normed, [-1, height, width, channels])

    def _norm(self, rows: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """Returns the normalised rows, and the function that gives the gradients."""
        (_, height, length), (groups, size) = rows.shape, gamma.shape[2:]
        width = length // (groups * size)

        def by_channel(values: tf.Tensor) -> tf.Tensor:
            columns = tf.reshape(tf.reduce_sum(values, 1), [-1, width, groups, size])
            return tf.reduce_sum(columns, 1, keepdims=True)

        def group_mean(sums: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(sums, 3, keepdims=True) / (height * width * size)

        def as_row(values: tf.Tensor) -> tf.Tensor:
            return tf.reshape(
                tf.tile(values, [1, width, 1, size // values.shape[3]]), [-1, 1, length]
            )

        centred = rows - as_row(group_mean(by_channel(rows)))  # first, or a large mean would cancel
        inverse = tf.math.rsqrt(group_mean(by_channel(tf.square(centred))) + self.epsilon)
        scale = as_row(gamma * inverse)

        def gradients(slope: tf.Tensor) -> tuple[tf.Tensor, ...]:
            of_beta, of_gamma = by_channel(slope), by_channel(slope * centred) * inverse
            of_variance = as_row(group_mean(gamma * of_gamma) * tf.square(inverse))
            of_mean = as_row(group_mean(gamma * of_beta) * inverse)
            of_rows = slope * scale - centred * of_variance - of_mean
            return of_rows, *(tf.reduce_sum(part, 0, keepdims=True) for part in (of_gamma, of_beta))

        return centred * scale + as_row(beta), gradients


class Pixels(keras.layers.Layer):
    """Resizes centred pixels. With a `mean` and `scale` it also converts to standardised RGB."""

    def __init__(self, side: int, mean: Sequence[float] = (), scale: Sequence[float] = ()) -> None:
        super().__init__()
        self._side, self._mean, self._scale = side, tuple(mean), tuple(scale)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if self._mean:
            colours = x[..., :3] if x.shape[-1] >= 3 else x[..., :1]  # grey is broadcast
            x = (colours + 0.5 - tf.constant(self._mean)) / tf.constant(self._scale)
        size = [self._side] * 2
        if x.shape[1:3] == size:
            return x
        return tf.image.resize(x, size, antialias=self._side < max(x.shape[1:3]))
