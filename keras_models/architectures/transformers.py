"""The Vision Transformer (Dosovitskiy et al. 2021) and BERT (Devlin et al. 2019), with LoRA (Hu
et al. 2022) on their queries and values."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_models.architectures.layers import Plan

_HEAD_WIDTH, _PATCHES_A_SIDE = 64, 8


@dataclasses.dataclass(frozen=True)
class Transformer:
    layers: int
    width: int
    heads: int
    hidden: int
    epsilon: float = 1e-6
    dropout: float = 0.0
    scaled: bool = False  # each branch ends in a learnt scale, as in DINOv2
    lora: int = 0

    @classmethod
    def sized(cls, layers: int, width: int) -> "Transformer":
        return cls(layers, width, 1 if width % _HEAD_WIDTH else width // _HEAD_WIDTH, 4 * width)

    def vit(self, x: Any, patch: int) -> Any:
        """Returns the class token's last state. That token is the first row of `positions`."""
        x = keras.layers.Conv2D(self.width, patch, patch, name="patches")(x)
        x = keras.layers.Reshape([x.shape[1] * x.shape[2], self.width])(x)
        x = keras.layers.ZeroPadding1D((1, 0))(x)
        x = self._dropped(_Positions(x.shape[1])(x))
        for block in range(self.layers):
            x = self._add(
                x, self._attend(self._norm(x, f"{block}.norm1"), None, block), f"{block}.scale1"
            )
            x = self._add(
                x, self._feed_forward(self._norm(x, f"{block}.norm2"), block), f"{block}.scale2"
            )
        return self._norm(x[:, 0], "norm")

    def bert(self, ids: Any, tokens: int) -> Any:
        """Returns the mean of the tokens' last states."""
        length, (ids, present) = ids.shape[1], _Trim()(ids)
        x = _Positions(length)(keras.layers.Embedding(tokens, self.width, name="words")(ids))
        x = self._dropped(self._norm(x, "norm"))
        for block in range(self.layers):
            x = self._norm(self._add(x, self._attend(x, present, block)), f"{block}.norm1")
            x = self._norm(self._add(x, self._feed_forward(x, block)), f"{block}.norm2")
        return _Mean()(x, present)

    def _attend(self, x: Any, present: Any, block: int) -> Any:
        query, value = (self._with_lora(x, f"{block}.{part}") for part in ("query", "value"))
        key = keras.layers.Dense(self.width, name=f"{block}.key")(x)
        mixed = _Attention(self.heads)(query, key, value, present)
        return keras.layers.Dense(self.width, name=f"{block}.out")(mixed)

    def _with_lora(self, x: Any, name: str) -> Any:
        whole = keras.layers.Dense(self.width, name=name)(x)
        if not self.lora:
            return whole
        low = keras.layers.Dense(self.lora, use_bias=False, name=f"{name}.lora_a")(x)
        back = keras.layers.Dense(self.width, None, False, "zeros", name=f"{name}.lora_b")
        return keras.layers.Add()([whole, back(low)])

    def _feed_forward(self, x: Any, block: int) -> Any:
        x = keras.layers.Dense(self.hidden, "gelu", name=f"{block}.up")(x)
        return keras.layers.Dense(self.width, name=f"{block}.down")(x)

    def _add(self, x: Any, branch: Any, scale: str | None = None) -> Any:
        branch = self._dropped(branch)
        return keras.layers.Add()([x, _Scale(name=scale)(branch) if self.scaled else branch])

    def _dropped(self, x: Any) -> Any:
        return keras.layers.Dropout(self.dropout)(x) if self.dropout else x

    def _norm(self, x: Any, name: str) -> Any:
        return keras.layers.LayerNormalization(epsilon=self.epsilon, name=name)(x)


def untrained_vit(x: Any, plan: Plan) -> Any:
    shorter = min(x.shape[1:3])
    sizes = range(-(-shorter // _PATCHES_A_SIDE), shorter + 1)
    patch = next((size for size in sizes[:3] if shorter % size == 0), sizes[0])
    return Transformer.sized(*plan.name.widths).vit(x, patch)


def untrained_bert(ids: Any, plan: Plan) -> Any:
    return Transformer.sized(*plan.name.widths).bert(ids, plan.tokens)


class _Positions(keras.layers.Layer):
    def __init__(self, count: int) -> None:
        super().__init__(name="positions")
        self._count = count

    def build(self, shape: tuple[int, ...]) -> None:
        start = keras.initializers.RandomNormal(stddev=0.02)
        self.embeddings = self.add_weight([self._count, shape[-1]], start, name="embeddings")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(x + tf.convert_to_tensor(self.embeddings)[: tf.shape(x)[1]], x.shape)


class _Scale(keras.layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.gamma = self.add_weight(shape[-1:], "ones", name="gamma")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * self.gamma


class _Attention(keras.layers.Layer):
    """Attention without its projections, which Keras's layer would hide from LoRA."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self._heads = heads

    def call(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, present: Any) -> tf.Tensor:
        bias = None if present is None else (present[:, None, None] - 1) * 1e9
        return attend(query, key, value, self._heads, bias)


def attend(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, heads: int, bias: tf.Tensor | None
) -> tf.Tensor:
    """Computes multi-head attention. `bias` is added to the scores, [rows, heads, query, key]."""
    head_width = query.shape[-1] // heads
    q, k, v = (
        tf.transpose(tf.reshape(tensor, [-1, _length(tensor), heads, head_width]), [0, 2, 1, 3])
        for tensor in (query, key, value)
    )
    scores = tf.matmul(q * head_width**-0.5, k, transpose_b=True)
    if bias is not None:
        scores += bias
    mixed = tf.transpose(tf.nn.softmax(scores) @ v, [0, 2, 1, 3])
    return tf.reshape(mixed, [-1, _length(query), query.shape[-1]])


def _length(x: tf.Tensor) -> int | tf.Tensor:
    return x.shape[1] or tf.shape(x)[1]


class _Trim(keras.layers.Layer):
    """Drops the padding that every row of the batch has. Also gives 1 for each token, else 0."""

    def call(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ends = tf.cast(ids > 0, tf.int32) * tf.range(1, ids.shape[1] + 1)
        kept = ids[:, : tf.maximum(tf.reduce_max(ends), 1)]
        return kept, tf.cast(kept > 0, tf.float32)


class _Mean(keras.layers.Layer):
    def call(self, states: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        shares = present / tf.maximum(tf.reduce_sum(present, axis=1, keepdims=True), 1)
        return tf.reduce_sum(states * shares[..., None], axis=1)
