"""ShuffleNetV2 (Ma et al. 2018)."""

from typing import Any

import keras
import tensorflow as tf

from keras_models.architectures.layers import Plan
from keras_models.architectures.resnet import SMALL_SIDE

_UNITS = (4, 8, 4)


def shufflenet(x: Any, plan: Plan) -> Any:
    small = min(x.shape[1:3]) <= SMALL_SIDE
    x = keras.layers.ReLU()(plan.convolution(x, 24, 3, 1 if small else 2))
    x = x if small else keras.layers.MaxPooling2D(3, 2, "same")(x)
    for stage, units in enumerate(_UNITS):
        half = max(plan.name.widths[0] // 2, 1) << stage
        left = _pointwise(_depthwise(x, 2, plan), half, plan)
        x = _Shuffle()([left, _branch(x, half, 2, plan)])
        for _ in range(units - 1):
            x = _Shuffle()([x[..., :half], _branch(x[..., half:], half, 1, plan)])
    return keras.layers.GlobalAveragePooling2D()(_pointwise(x, 1024, plan))


def _branch(x: Any, filters: int, stride: int, plan: Plan) -> Any:
    return _pointwise(_depthwise(_pointwise(x, filters, plan), stride, plan), filters, plan)


def _pointwise(x: Any, filters: int, plan: Plan) -> Any:
    return keras.layers.ReLU()(plan.convolution(x, filters, 1, 1))


def _depthwise(x: Any, stride: int, plan: Plan) -> Any:
    return plan.norm(keras.layers.DepthwiseConv2D(3, stride, "same", use_bias=False)(x))


class _Shuffle(keras.layers.Layer):
    """Interleaves the channels of two halves."""

    def call(self, halves: list[tf.Tensor]) -> tf.Tensor:
        _, height, width, channels = halves[0].shape
        return tf.reshape(tf.stack(halves, axis=-1), [-1, height, width, 2 * channels])
