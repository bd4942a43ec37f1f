"""The Vision Transformer (Dosovitskiy et al. 2021), BERT (Devlin et al. 2019) and causal
transformers for next tokens, with LoRA (Hu et al. 2022) on their queries and values."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_models.architectures.layers import Plan
from keras_models.base.errors import InputError
from keras_models.core.keras_compat import all_layers
from keras_models.core.topology import Symbolic

_HEAD_WIDTH, _PATCHES_A_SIDE = 64, 8
_GPT_HEAD_WIDTH, _NEIGHBOURS = 32, 4
# The entries that the earlier tokens gave, and those that also cover the new ones.
_cache = contextvars.ContextVar[tuple[Sequence[tf.Tensor], list[tf.Tensor]]]("cache")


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
    def sized(cls, layers: int, width: int, head_width: int = _HEAD_WIDTH) -> Self:
        return cls(layers, width, 1 if width % head_width else width // head_width, 4 * width)

    def vit(self, x: Any, patch: int) -> Any:
        """Returns the class token's last state. That token is the first row of `positions`."""
        x = keras.layers.Conv2D(self.width, patch, patch, name="patches")(x)
        x = keras.layers.Reshape([x.shape[1] * x.shape[2], self.width])(x)
        x = keras.layers.ZeroPadding1D((1, 0))(x)
        x = self._dropped(_Positions(x.shape[1])(x))
        for block in range(self.layers):
            attended = self._attend(self._norm(x, f"{block}.norm1"), None, block)
            x = self._add(x, attended, f"{block}.scale1")
            fed = self._feed_forward(self._norm(x, f"{block}.norm2"), block)
            x = self._add(x, fed, f"{block}.scale2")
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
        mixed = _Attention(self.heads)(*self._projections(x, block), present)
        return keras.layers.Dense(self.width, name=f"{block}.out")(mixed)

    def _projections(self, x: Any, block: int) -> tuple[Any, Any, Any]:
        query, value = (self._with_lora(x, f"{block}.{part}") for part in ("query", "value"))
        return query, keras.layers.Dense(self.width, name=f"{block}.key")(x), value

    def _with_lora(self, x: Any, name: str) -> Any:
        whole = keras.layers.Dense(self.width, name=name)(x)
        if not self.lora:
            return whole
        low = keras.layers.Dense(self.lora, use_bias=False, name=f"{name}.lora_a")(x)
        back = keras.layers.Dense(self.width, None, False, "zeros", name=f"{name}.lora_b")
        return keras.layers.Add()([whole, back(low)])

    def _feed_forward(self, x: Any, block: int, activation: object = "gelu") -> Any:
        x = keras.layers.Dense(self.hidden, activation, name=f"{block}.up")(x)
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


@dataclasses.dataclass(frozen=True)
class CausalTransformer(Transformer):
    def small(self, ids: Symbolic, tokens: int) -> Symbolic:
        """Returns the last states of a model that is made to learn from little text.

        It need not learn where tokens are: a convolution joins each token with the three before
        it, and attention fades with distance (ALiBi, Press et al. 2022).
        """
        start = keras.initializers.RandomNormal(stddev=1.0)
        x = keras.layers.Embedding(tokens, _GPT_HEAD_WIDTH, start, name="words")(ids)
        x = keras.layers.Dense(self.width, name="neighbours")(_Flat()(_Neighbours()(x)))
        slopes = 2.0 ** (-8 * (np.arange(self.heads) + 0.25) / self.heads)
        return self._blocks(ids, x, "relu", slopes.astype(np.float32))

    def gpt2(self, ids: Symbolic, tokens: int, positions: int) -> Symbolic:
        """Returns the logits of GPT-2 (Radford et al. 2019), whose head is its embedding table."""
        words = keras.layers.Embedding(tokens, self.width, name="words")
        places = keras.layers.Embedding(positions, self.width, name="places")
        x = self._dropped(_Flat()(keras.layers.Add()([words(ids), places(_Places()(ids))])))
        gelu = functools.partial(keras.activations.gelu, approximate=True)
        return TiedHead(words)(self._blocks(ids, x, gelu, np.zeros(1, np.float32)))

    def _blocks(
        self, ids: Symbolic, x: Symbolic, activation: object, slopes: np.ndarray
    ) -> Symbolic:
        """Adds the blocks. `x` has a row for each token, since a dense layer on three axes takes
        ten times the ops."""
        for block in range(self.layers):
            projections = self._projections(self._norm(x, f"{block}.norm1"), block)
            mixed = _CausalAttention(self.heads, slopes)(ids, *projections)
            x = self._add(x, keras.layers.Dense(self.width, name=f"{block}.out")(mixed))
            x = self._add(x, self._feed_forward(self._norm(x, f"{block}.norm2"), block, activation))
        return _ByWindow()(ids, self._norm(x, "norm"))


def untrained_gpt(ids: Symbolic, plan: Plan) -> Symbolic:
    layers, width = plan.name.widths
    return CausalTransformer.sized(layers, width, _GPT_HEAD_WIDTH).small(ids, plan.tokens)


def has_cache(model: keras.Model) -> bool:
    """Says whether `model` is one of our causal transformers, which can use a key-value cache."""
    return any(isinstance(layer, _CausalAttention) for layer in all_layers(model))


def require_causal(model: keras.Model, shape: tuple[int, ...], origin: object) -> keras.Model:
    """Refuses a model that does not give the next token's logits, of this `shape`, from the tokens
    so far. One that reads later tokens would score well, and write nonsense."""
    if tuple(model.outputs[0].shape[1:]) != shape:
        raise InputError(
            f"{origin} gives rows of shape {tuple(model.outputs[0].shape[1:])}, and next tokens "
            f"need {shape}. End it with Dense({shape[-1]}) at every position."
        )
    if not has_cache(model):
        ids, half = np.random.default_rng(0).integers(1, shape[-1] - 1, shape[0]), shape[0] // 2
        changed = np.concatenate([ids[:half], ids[half:] % (shape[-1] - 2) + 1])
        before, after = model(np.array([ids, changed], np.int32), training=False)[:, :half]
        if not np.allclose(before, after, rtol=1e-4, atol=1e-6):
            raise InputError(
                f"{origin} reads later tokens than the one at hand, so it sees what it must "
                "predict. Use causal masks and padding, and no Bidirectional layer."
            )
    return model


class TiedHead(keras.layers.Layer):
    """Scores each token by the product of its embedding and the state."""

    def __init__(self, words: keras.layers.Embedding) -> None:
        super().__init__(name="head")
        self.words = words

    def call(self, states: tf.Tensor) -> tf.Tensor:
        table = tf.convert_to_tensor(self.words.embeddings)
        flat = tf.matmul(tf.reshape(states, [-1, table.shape[1]]), table, transpose_b=True)
        return _by_window(states, flat)

    def untied(self) -> keras.layers.Dense:
        """Returns a dense layer that gives the same logits from a copy of the table."""
        table = self.words.get_weights()[0]
        head = keras.layers.Dense(len(table), None, False, "zeros", trainable=self.words.trainable)
        head.build((None, table.shape[1]))
        head.set_weights([table.T])
        return head


class _CausalAttention(keras.layers.Layer):
    """Each token attends to itself and to those before it. Each head's scores fall by its slope
    for every token of distance."""

    def __init__(self, heads: int, slopes: np.ndarray) -> None:
        super().__init__()
        self._heads, self._slopes = heads, slopes[:, None, None]

    def call(self, ids: tf.Tensor, *flat: tf.Tensor) -> tf.Tensor:
        query, key, value = (_by_window(ids, tensor) for tensor in flat)
        key, value = with_earlier(key), with_earlier(value)
        places = tf.cast(tf.range(_length(key)), tf.float32)
        distances = places[earlier_tokens() :, None] - places
        bias = tf.where(distances < 0, -1e9, -distances * self._slopes)
        return tf.reshape(attend(query, key, value, self._heads, bias), [-1, query.shape[2]])


class _Neighbours(keras.layers.Layer):
    """Puts the embeddings of the tokens before each token beside its own."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(with_earlier(x), [[0, 0], [_NEIGHBOURS - 1, 0], [0, 0]])
        first, count = earlier_tokens(), _length(x)
        shifted = [padded[:, first + shift : first + shift + count] for shift in range(_NEIGHBOURS)]
        return tf.ensure_shape(tf.concat(shifted, 2), [*x.shape[:2], _NEIGHBOURS * x.shape[2]])


class _Flat(keras.layers.Layer):
    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, [-1, x.shape[2]])


class _ByWindow(keras.layers.Layer):
    def call(self, ids: tf.Tensor, flat: tf.Tensor) -> tf.Tensor:
        return _by_window(ids, flat)


def _by_window(like: tf.Tensor, flat: tf.Tensor) -> tf.Tensor:
    """Gives `flat`, which has a row for each token, the first two axes of `like`."""
    return tf.reshape(flat, [-1, _length(like), flat.shape[1]])


class _Places(keras.layers.Layer):
    def call(self, ids: tf.Tensor) -> tf.Tensor:
        places = tf.zeros_like(ids) + earlier_tokens() + tf.range(tf.shape(ids)[1])
        return tf.ensure_shape(places, ids.shape)


@contextlib.contextmanager
def using_cache(earlier: Sequence[tf.Tensor] = ()) -> Iterator[list[tf.Tensor]]:
    """Makes the models that are traced in the block continue from the entries `earlier`.

    This is the key-value cache. Layers find their entries by the order in which they are traced, so
    any function of causal models, such as a mixture, gets a cache without being written for one.

    It yields a list that holds the entries for the next call, each [rows, tokens so far, width].
    """
    extended: list[tf.Tensor] = []
    token = _cache.set((earlier, extended))
    try:
        yield extended
    finally:
        _cache.reset(token)


def with_earlier(new: tf.Tensor) -> tf.Tensor:
    """Puts what the earlier tokens gave at this place in the model before `new`, on axis 1."""
    earlier, extended = _cache.get(((), []))
    whole = tf.concat([earlier[len(extended)], new], 1) if earlier else new
    extended.append(whole)
    return whole


def earlier_tokens() -> tf.Tensor | int:
    """Returns how many tokens the cache holds, which is the position of the first new one."""
    earlier, _ = _cache.get(((), []))
    return tf.shape(earlier[0])[1] if earlier else 0
