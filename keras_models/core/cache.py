"""The key-value cache, with which a causal model reads only the tokens that are new.

Layers find their entries by the order in which they are traced. So any function of causal models,
such as a mixture of them, gets a cache without being written for one.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow as tf


@dataclasses.dataclass
class _Cache:
    earlier: Sequence[tf.Tensor]
    extended: list[tf.Tensor] = dataclasses.field(default_factory=list)


_cache: contextvars.ContextVar[_Cache | None] = contextvars.ContextVar("cache", default=None)


@contextlib.contextmanager
def using_cache(earlier: Sequence[tf.Tensor] = ()) -> Iterator[list[tf.Tensor]]:
    """Makes the models that are traced in the block continue from the entries `earlier`.

    It yields a list that holds the entries for the next call, each [rows, tokens so far, width].
    """
    cache = _Cache(earlier)
    token = _cache.set(cache)
    try:
        yield cache.extended
    finally:
        _cache.reset(token)


def with_earlier(new: tf.Tensor) -> tf.Tensor:
    """Puts what the earlier tokens gave at this place in the model before `new`, on axis 1."""
    cache = _cache.get()
    if cache is None:
        return new
    whole = tf.concat([cache.earlier[len(cache.extended)], new], 1) if cache.earlier else new
    cache.extended.append(whole)
    return whole


def earlier_tokens() -> tf.Tensor | int:
    """Returns how many tokens the cache holds, which is the position of the first new one."""
    cache = _cache.get()
    return tf.shape(cache.earlier[0])[1] if cache and cache.earlier else 0
