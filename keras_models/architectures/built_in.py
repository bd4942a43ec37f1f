"""The built-in architectures, each as a function from encoded rows to features, [rows, width].

ResNet (He et al. 2016) and ShuffleNetV2 (Ma et al. 2018) are written out, since Keras has no
ShuffleNet, and no ResNet below 50 layers. A ResNet's layers have the names that timm gives them.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_models.architectures import tables, transformers
from keras_models.architectures.layers import GroupNorm, Pixels, Plan
from keras_models.architectures.names import FAMILIES

BLOCKS = {  # in each stage
    "resnet8": (1, 1, 1),
    "resnet10": (1, 1, 1, 1),
    "resnet12": (2, 1, 1, 1),
    "resnet14": (1, 2, 2, 1),
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
}
_SMALL_SIDE = 64  # an untrained model's first layer doesn't shrink images up to this size
_MIN_SIDE = 32  # MobileNet and VGG halve an image five times
_SIGNAL_STEPS = 256  # the first layer takes strides that shorten a longer signal to this
_SHUFFLE_UNITS = (4, 8, 4)  # in each stage
TAKING_A_TABLE = ("linear", "mlp", "table")  # these put `Plan.table` before their dense layers
# A word is in few rows of a batch, so its embedding would learn far more slowly than a dense
# layer. Multiplying it by this makes up for that.
_GAIN = 10.0


def _untrained_resnet(x: Any, plan: Plan) -> Any:
    small = min(x.shape[1:3]) <= _SMALL_SIDE
    return resnet(x, plan, BLOCKS[plan.name.base], width=plan.name.widths[0], small=small)


def resnet(
    x: Any,
    plan: Plan,
    blocks: Sequence[int],
    *,
    width: int = 64,
    small: bool = False,
    bottleneck: bool = False,
) -> Any:
    size, stride = (3, 1) if small else (7, 2)
    x = keras.layers.ReLU()(plan.convolution(x, width, size, stride, "conv1", "bn1"))
    if not small:
        x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    for stage, count in enumerate(blocks):
        for block in range(count):
            filters, stride = width << stage, 2 if stage and not block else 1
            path = (
                [(filters, 1, 1), (filters, 3, stride), (4 * filters, 1, 1)]
                if bottleneck
                else [(filters, 3, stride), (filters, 3, 1)]
            )
            x = _block(x, plan, path, stride, f"layer{stage + 1}.{block}")
    return keras.layers.GlobalAveragePooling2D()(x)


def _block(x: Any, plan: Plan, path: list[tuple[int, int, int]], stride: int, name: str) -> Any:
    """Adds a residual block. `path` has each convolution's filters, size and stride."""
    y = x
    for index, shape in enumerate(path, 1):
        y = plan.convolution(y, *shape, f"{name}.conv{index}", f"{name}.bn{index}")
        y = y if index == len(path) else keras.layers.ReLU()(y)
    if stride > 1 or x.shape[-1] != y.shape[-1]:
        names = (f"{name}.downsample.{index}" for index in (0, 1))
        x = plan.convolution(x, y.shape[-1], 1, stride, *names)
    return keras.layers.ReLU()(keras.layers.Add()([x, y]))


def _shufflenet(x: Any, plan: Plan) -> Any:
    small = min(x.shape[1:3]) <= _SMALL_SIDE
    x = keras.layers.ReLU()(plan.convolution(x, 24, 3, 1 if small else 2))
    x = x if small else keras.layers.MaxPooling2D(3, 2, "same")(x)
    for stage, units in enumerate(_SHUFFLE_UNITS):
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


def _mobilenet(x: Any, plan: Plan) -> Any:
    base, x = _application(keras.applications.MobileNetV2, x, alpha=plan.name.widths[0] / 100)
    for layer in base.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9  # the default, 0.999, needs thousands of steps
    return base.call(x)


def _vgg(x: Any, plan: Plan) -> Any:
    base, x = _application(keras.applications.VGG16, x)
    for layer in base.layers:
        if isinstance(layer, keras.layers.Conv2D):  # with Glorot's initializer the signal dies out
            layer.kernel.assign(keras.initializers.HeNormal()(layer.kernel.shape))
    return keras.layers.Dense(plan.name.widths[0], "relu")(base.call(x))


def _application(application: Any, x: Any, **settings: float) -> tuple[keras.Model, Any]:
    x = Pixels(_MIN_SIDE)(x) if min(x.shape[1:3]) < _MIN_SIDE else x
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about images that have neither one channel nor three
        shape = tuple(x.shape[1:])
        base = application(
            input_shape=shape, include_top=False, weights=None, pooling="avg", **settings
        )
    return base, x


def extractor(x: Any, plan: Plan) -> Any:
    """Adds the layers that `plan` names after `x`, and returns their features."""
    if plan.name.side:
        plan.require(x, "images")
        x = Pixels(plan.name.side)(x)
    return _EXTRACTORS[plan.name.base](x, plan)


def _mlp(x: Any, plan: Plan) -> Any:
    return _dense(_with_table(x, plan), plan.name.widths, plan)


def _table(x: Any, plan: Plan) -> Any:
    values, *widths = plan.name.widths
    x = tables.encoded_columns(keras.layers.Flatten()(_with_table(x, plan)), values)
    for width in widths:
        x = keras.layers.Dropout(tables.DROPOUT)(_dense(x, [width], plan))
    return x


def _with_table(x: Any, plan: Plan) -> Any:
    rows = _bag(x, FAMILIES["bag"].usual[0], plan) if plan.tokens else x
    if plan.table is None:
        return rows
    return keras.layers.Concatenate()([keras.layers.Flatten()(rows), plan.table])


def _cnn(x: Any, plan: Plan) -> Any:
    plan.require(x, "images")
    padding = "valid" if min(x.shape[1:3]) >= 16 else "same"  # or nothing of a small image is left
    for filters in plan.name.widths[:2]:
        initializer = next(plan.initializers)
        x = keras.layers.Conv2D(filters, 5, 1, padding, kernel_initializer=initializer)(x)
        # After the pooling, a ReLU gives the same result for a quarter of the work.
        x = keras.layers.ReLU()(keras.layers.MaxPooling2D()(x))
    return _dense(x, plan.name.widths[2:], plan)


def _conv1d(x: Any, plan: Plan) -> Any:
    """Averages over time at its end, so that it finds a pattern wherever in a row that lies."""
    first, second, *dense = plan.name.widths
    stride = -(-x.shape[1] // _SIGNAL_STEPS)
    for filters, size, step in ((first, 4 + stride, stride), (second, 5, 2), (second, 5, 2)):
        initializer = next(plan.initializers)
        x = keras.layers.Conv1D(
            filters, size, step, "same", activation="relu", kernel_initializer=initializer
        )(x)
    return _dense(keras.layers.GlobalAveragePooling1D()(x), dense, plan)


def _filterbank(x: Any, plan: Plan) -> Any:
    """Learns filters for each channel, and takes the logarithm of their power, as is usual for EMG
    and EEG. An electrode's gain then only shifts the features. It sees no waveform's shape."""
    filters, *dense = plan.name.widths
    size = 8 + -(-x.shape[1] // _SIGNAL_STEPS)
    x = keras.layers.DepthwiseConv1D(
        size,
        padding="same",
        depth_multiplier=-(-filters // x.shape[2]),
        use_bias=False,
        depthwise_initializer=keras.initializers.RandomNormal(stddev=size**-0.5),
    )(x)
    return _dense(_LogPower()(x), dense, plan)


class _LogPower(keras.layers.Layer):
    def call(self, signals: tf.Tensor) -> tf.Tensor:
        return tf.math.log(tf.reduce_mean(tf.square(signals), axis=1) + 1e-3) / 2


def _unet(x: Any, plan: Plan) -> Any:
    """Builds a U-Net (Ronneberger et al. 2015). Its norm takes each image alone, since a batch
    norm's statistics would suit no client whose scanner differs."""

    def convolved(x: Any, filters: int, stride: int = 1) -> Any:
        x = keras.layers.Conv2D(
            filters, 3, stride, "same", use_bias=False, kernel_initializer="he_normal"
        )(x)
        return keras.layers.ReLU()(GroupNorm(math.gcd(2, filters), epsilon=1e-5)(x))

    skips: list[Any] = []
    for filters in plan.name.widths:
        skips.append(x := convolved(convolved(x, filters, 2 if skips else 1), filters))
    for skip in reversed(skips[:-1]):
        x = keras.layers.UpSampling2D()(x)
        x = keras.layers.Cropping2D([(0, side % 2) for side in skip.shape[1:3]])(x)
        x = convolved(keras.layers.Concatenate()([x, skip]), skip.shape[-1])
    return x


def _bag_of_words(x: Any, plan: Plan) -> Any:
    width, *hidden = plan.name.widths
    return _dense(_bag(x, width, plan), hidden, plan)


def _dense(x: Any, widths: Sequence[int], plan: Plan) -> Any:
    x = x if plan.masks else keras.layers.Flatten()(x)
    for width in widths:
        x = keras.layers.Dense(width, "relu", kernel_initializer=next(plan.initializers))(x)
    return x


def _bag(ids: Any, width: int, plan: Plan) -> Any:
    initializer = keras.initializers.RandomNormal(stddev=0.1 / _GAIN)
    return _Bag()(keras.layers.Embedding(plan.tokens, width, initializer)(ids), ids)


class _Bag(keras.layers.Layer):
    """Divides the embeddings' sum by the root of their count, so all rows have a similar scale."""

    def call(self, embeddings: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        present = tf.cast(ids > 0, tf.float32)
        weights = present * _GAIN * tf.math.rsqrt(tf.maximum(tf.reduce_sum(present, 1), 1))[:, None]
        return tf.reduce_sum(embeddings * weights[..., None], axis=1)


_EXTRACTORS = {
    "linear": _mlp,  # without hidden layers
    "mlp": _mlp,
    "table": _table,
    "cnn": _cnn,
    "conv1d": _conv1d,
    "filterbank": _filterbank,
    "unet": _unet,
    "bag": _bag_of_words,
    **dict.fromkeys(BLOCKS, _untrained_resnet),
    "mobilenetv2": _mobilenet,
    "vgg16": _vgg,
    "shufflenetv2": _shufflenet,
    "vit": transformers.untrained_vit,
    "bert": transformers.untrained_bert,
    "gpt": transformers.untrained_gpt,
}
