"""From a dataset's parts to the tensors that rounds take, through a cache with a byte budget."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import cachetools
import tensorflow as tf

from keras_models.encoders import Encoder
from keras_models.network import size_in_bytes
from pipelines.data.dataset import Dataset

Loader = Callable[[], Any]


class Feed:
    def __init__(self, dataset: Dataset, cache_megabytes: int) -> None:
        self.dataset = dataset
        self.encoder = Encoder(dataset.features)
        cache: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(
            cache_megabytes << 20, size_in_bytes
        )
        self._cached = cachetools.cached(cache, lambda key, _: key, threading.Lock())(
            lambda _, load: load()
        )

    def read(self, *parts: int, share: str = "main") -> tuple[tf.Tensor, tf.Tensor]:
        """Encoded rows and their labels."""
        examples = self.dataset.read(*parts, share=share)
        return self.encoder.encode(examples.inputs), tf.constant(examples.labels, tf.int32)

    def rows(self, part: int, share: str = "main", *, cache: bool = False) -> Loader:
        load = functools.partial(self.read, part, share=share)
        return functools.partial(self._cached, (part, share), load) if cache else load

    def client(self, number: int, prepare: Callable[..., Any]) -> Loader:
        """Loads `prepare(number, x, y)`, which runs once while the client stays cached."""
        return functools.partial(self._cached, number, lambda: prepare(number, *self.read(number)))
