"""A cache of tensors with a budget in bytes."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import cachetools

from keras_models.core.structures import size_in_bytes


def byte_cache(budget: int, min_size: int = 1) -> Callable[[Hashable, Callable[[], Any]], Any]:
    """Returns a function of a key and a loader, which calls the loader unless the key is cached.
    Each value counts as at least `min_size` bytes."""
    cache: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(
        budget, lambda value: max(size_in_bytes(value), min_size)
    )
    return cachetools.cached(cache, lambda key, _: key, threading.Lock())(lambda _, load: load())
