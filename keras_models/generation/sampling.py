"""Samples tokens one after another, inside one graph."""

from typing import NamedTuple

import tensorflow as tf

from keras_models.architectures.gpt import has_cache
from keras_models.core.cache import using_cache
from keras_models.core.network import without_batching
from keras_models.core.random import derive_seed
from keras_models.generation.writers import Writer

TOP_TOKENS = 40  # only the likeliest are drawn: a long tail of bad ones adds up


class _Progress(NamedTuple):
    ids: tf.Tensor  # the prompt's, and those written so far
    start: tf.Tensor  # where in them the model's window begins
    cache: list[tf.Tensor]


def sample(
    writer: Writer,
    prompt: tf.Tensor,
    *,
    length: int,
    end: int,
    tokens: tf.Tensor,
    temperature: tf.Tensor,
    seed: tf.Tensor,
) -> tf.Tensor:
    """Returns up to `tokens` ids that continue `prompt`. It stops at the token `end`.

    When the window of `length` tokens is full, the model keeps its later half and reads it again.
    """
    prompt_size = tf.size(prompt) + 1  # `end` also opens a text
    cached = all(has_cache(network.model) for network in writer.networks)

    def read(window: tf.Tensor, cache: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the logits of the token after `window`, and the cache that now covers it."""
        if cached:
            with using_cache(cache) as extended:
                logits = writer.logits(window[None, tf.shape(cache[0])[1] if cache else 0 :])
            return logits[0, -1], extended
        # A user's own model has no cache, so it reads the whole window for each token.
        padded = tf.pad(window, [[0, length - tf.size(window)]], constant_values=end)
        return writer.logits(tf.reshape(padded, [1, length]))[0, tf.size(window) - 1], []

    def step(ids: tf.Tensor, start: tf.Tensor, cache: list[tf.Tensor]) -> _Progress:
        full = tf.size(ids) - start > length
        start = tf.where(full, tf.size(ids) - length // 2, start)
        kept = [entry[:, : tf.where(full, 0, length)] for entry in cache]
        with without_batching():
            logits, cache = read(ids[start:], kept)
        step_seed = derive_seed(tf.stack([tf.cast(seed, tf.int64), 0]), tf.size(ids))
        return _Progress(tf.concat([ids, _draw(logits, temperature, step_seed)], 0), start, cache)

    first = step(tf.concat([[end], prompt], 0), tf.maximum(prompt_size - length, 0), [])
    growing = [tf.TensorShape([None, None, entry.shape[2]]) for entry in first.cache]
    ids, *_ = tf.while_loop(
        lambda ids, *_: (tf.size(ids) < prompt_size + tokens) & tf.not_equal(ids[-1], end),
        step,
        first,
        shape_invariants=_Progress(tf.TensorShape([None]), tf.TensorShape([]), growing),
    )
    written = ids[prompt_size : prompt_size + tokens]
    return written[tf.not_equal(written, end)]


def _draw(logits: tf.Tensor, temperature: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Draws one id, [1], by adding Gumbel noise. A temperature of 0 gives the likeliest."""
    best, ids = tf.math.top_k(logits, min(TOP_TOKENS, logits.shape[0]))
    noise = -tf.math.log(-tf.math.log(tf.random.stateless_uniform(best.shape, seed, 1e-20)))
    return tf.gather(ids, tf.argmax(best + temperature * noise))[None]
