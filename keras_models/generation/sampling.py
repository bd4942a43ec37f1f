"""Samples tokens one after another, inside one graph."""

import functools
from typing import NamedTuple

import tensorflow as tf

from keras_models.architectures.gpt import has_cache
from keras_models.core.cache import using_cache
from keras_models.core.network import without_batching
from keras_models.core.random import derive_seed
from keras_models.generation.writers import Writer
from keras_models.tasks.next_token import NextToken

TOP_TOKENS = 40  # only the likeliest are drawn: a long tail of bad ones adds up


class _Progress(NamedTuple):
    ids: tf.Tensor  # the prompt's, and those written so far
    start: tf.Tensor  # where in them the model's window begins
    cache: list[tf.Tensor]


def sample(
    writer: Writer,
    task: NextToken,
    prompt: tf.Tensor,
    *,
    tokens: tf.Tensor,
    temperature: tf.Tensor,
    seed: tf.Tensor,
) -> tf.Tensor:
    """Returns up to `tokens` ids that continue the ids `prompt`. It stops at the end of a text.

    When the window is full, the model keeps its later half, and reads that again.
    """
    (length,), given = task.positions, tf.size(prompt) + 1
    cached = all(has_cache(network.model) for network in writer.networks)
    read = functools.partial(_read_new if cached else _read_all, writer, task)

    def step(ids: tf.Tensor, start: tf.Tensor, cache: list[tf.Tensor]) -> _Progress:
        full = tf.size(ids) - start > length
        start = tf.where(full, tf.size(ids) - length // 2, start)
        kept = [entry[:, : tf.where(full, 0, length)] for entry in cache]
        with without_batching():
            logits, cache = read(ids[start:], kept)
        own_seed = derive_seed(tf.stack([tf.cast(seed, tf.int64), 0]), tf.size(ids))
        return _Progress(tf.concat([ids, _draw(logits, temperature, own_seed)], 0), start, cache)

    first = step(tf.concat([[task.end], prompt], 0), tf.maximum(given - length, 0), [])
    growing = [tf.TensorShape([None, None, entry.shape[2]]) for entry in first.cache]
    ids, *_ = tf.while_loop(
        lambda ids, *_: (tf.size(ids) < given + tokens) & tf.not_equal(ids[-1], task.end),
        step,
        first,
        shape_invariants=_Progress(tf.TensorShape([None]), tf.TensorShape([]), growing),
    )
    written = ids[given : given + tokens]
    return written[tf.not_equal(written, task.end)]


def _read_new(
    writer: Writer, _: NextToken, window: tf.Tensor, cache: list[tf.Tensor]
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Runs the models on the tokens that the cache lacks, and returns the last one's logits."""
    with using_cache(cache) as extended:
        logits = writer.logits(window[None, tf.shape(cache[0])[1] if cache else 0 :])
    return logits[0, -1], extended


def _read_all(
    writer: Writer, task: NextToken, window: tf.Tensor, _: list[tf.Tensor]
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """A user's own model has no cache, so it reads the whole window for each token."""
    (length,), count = task.positions, tf.size(window)
    padded = tf.pad(window, [[0, length - count]], constant_values=task.end)
    return writer.logits(tf.reshape(padded, [1, length]))[0, count - 1], []


def _draw(logits: tf.Tensor, temperature: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Draws one id, [1], by adding Gumbel noise. A temperature of 0 gives the likeliest."""
    best, ids = tf.math.top_k(logits, min(TOP_TOKENS, logits.shape[0]))
    noise = -tf.math.log(-tf.math.log(tf.random.stateless_uniform(best.shape, seed, 1e-20)))
    return tf.gather(ids, tf.argmax(best + temperature * noise))[None]
