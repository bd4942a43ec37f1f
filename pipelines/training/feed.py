"""From a dataset's parts to the tensors that rounds take, through a cache with a byte budget."""

import functools
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import cachetools
import numpy as np
import pyarrow as pa
import tensorflow as tf

from keras_models.encoders import Encoder, fit_images
from keras_models.network import size_in_bytes
from pipelines.data.dataset import Dataset, raw_inputs
from pipelines.data.readers.source import IMAGE, images_of
from pipelines.data.unlabelled import read_unlabelled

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

    def read_file(self, path: Path) -> tf.Tensor:
        """Encoded rows of another file, with its images resized to fit."""
        features = self.dataset.features
        table, shape = read_unlabelled(path, self.dataset.manifest, test_split=False)
        if not shape:
            return self.encoder.encode(raw_inputs(table, features))
        blocks = (images_of(pa.chunked_array([block]), shape) for block in table[IMAGE].chunks)
        images = np.concatenate([fit_images(block, features[0]["shape"]) for block in blocks])
        return self.encoder.encode({IMAGE: images})

    def rows(self, part: int, share: str = "main", *, cache: bool = False) -> Loader:
        load = functools.partial(self.read, part, share=share)
        return functools.partial(self._cached, (part, share), load) if cache else load

    def client(self, number: int, prepare: Callable[..., Any]) -> Loader:
        """Loads `prepare(number, x, y)`, which runs once while the client stays cached."""
        return functools.partial(self._cached, number, lambda: prepare(number, *self.read(number)))
