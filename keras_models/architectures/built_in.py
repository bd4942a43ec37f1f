"""The built-in architectures, each as a function from encoded rows to features, [rows, width].

The small ones are here: dense layers, alone or after convolutions or a bag of embeddings.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_models.architectures import convnets, gpt, transformers
from keras_models.architectures.layers import Pixels, Plan
from keras_models.architectures.names import FAMILIES

TAKING_A_TABLE = ("linear", "mlp")  # these put `Plan.table` before their own dense layers
# A word is in few rows of a batch, so its embedding would learn far more slowly than a dense
# layer. Multiplying it by this makes up for that.
_GAIN = 10.0


def extractor(x: Any, plan: Plan) -> Any:
    """Adds the layers that `plan` names after `x`, and returns their features."""
    if plan.name.side:
        plan.require(x, "images")
        x = Pixels(plan.name.side)(x)
    return _EXTRACTORS[plan.name.base](x, plan)


def _mlp(x: Any, plan: Plan) -> Any:
    rows = _bag(x, FAMILIES["bag"].usual[0], plan) if plan.tokens else x
    if plan.table is not None:
        rows = keras.layers.Concatenate()([keras.layers.Flatten()(rows), plan.table])
    return _dense(rows, plan.name.widths, plan)


def _cnn(x: Any, plan: Plan) -> Any:
    plan.require(x, "images")
    padding = "valid" if min(x.shape[1:3]) >= 16 else "same"  # or nothing of a small image is left
    for filters in plan.name.widths[:2]:
        initializer = next(plan.initializers)
        x = keras.layers.Conv2D(
            filters, 5, 1, padding, activation="relu", kernel_initializer=initializer
        )(x)
        x = keras.layers.MaxPooling2D()(x)
    return _dense(x, plan.name.widths[2:], plan)


def _bag_of_words(x: Any, plan: Plan) -> Any:
    width, *hidden = plan.name.widths
    return _dense(_bag(x, width, plan), hidden, plan)


def _dense(x: Any, widths: Sequence[int], plan: Plan) -> Any:
    x = keras.layers.Flatten()(x)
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
    "cnn": _cnn,
    "bag": _bag_of_words,
    **dict.fromkeys(convnets.BLOCKS, convnets.untrained_resnet),
    "mobilenetv2": convnets.mobilenet,
    "vgg16": convnets.vgg,
    "shufflenetv2": convnets.shufflenet,
    "vit": transformers.untrained_vit,
    "bert": transformers.untrained_bert,
    "gpt": gpt.untrained_gpt,
}
