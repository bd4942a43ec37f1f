"""From a dataset's parts to the tensors that rounds take, through a cache with a byte budget."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import cachetools
import numpy as np
import pyarrow as pa
import tensorflow as tf

from keras_models.core.structures import size_in_bytes
from keras_models.preprocessing.encoders import Encoder, fit_images
from pipelines.data.dataset import Dataset, raw_inputs
from pipelines.data.readers.source import IMAGE, images_of
from pipelines.data.unlabelled import read_unlabelled
from tff_algos.core.rebuilding import Rebuilt

Loader = Callable[[], Any]
# In a population larger than this a client seldom comes back, and memory should not grow with it.
_CACHED_COHORTS = 25


class Feed(Rebuilt):
    """Its loaders hold only methods and numbers, so that they can be pickled."""

    def __init__(
        self,
        dataset: Dataset,
        cache_megabytes: int,
        cohort_size: int = 1,
        encoder: Encoder | None = None,
    ) -> None:
        self.dataset = dataset
        self.encoder = encoder or Encoder(dataset.features)
        quarter = cache_megabytes << 18
        self._cached_rows = _cache(quarter, 1)
        self._cached_clients = _cache(3 * quarter, 3 * quarter // (_CACHED_COHORTS * cohort_size))

    def read(self, *parts: int, share: str = "main") -> tuple[tf.Tensor, tf.Tensor]:
        """Encoded rows and their labels. A frozen model's features are small and costly, so they
        are always cached."""
        load = functools.partial(self._read, parts, share)
        return self._cached_rows((parts, share), load) if self.encoder.frozen else load()

    def _read(self, parts: Sequence[int], share: str) -> tuple[tf.Tensor, tf.Tensor]:
        examples = self.dataset.read(*parts, share=share)
        return self.encoder.encode_stored(examples.inputs), tf.constant(examples.labels, tf.int32)

    def read_file(self, path: Path) -> tf.Tensor:
        """Encoded rows of another file, with its images resized to fit."""
        table, shape = read_unlabelled(path, self.dataset.manifest, test_split=False)
        return encode_table(self.encoder, self.dataset.features, table, shape)

    def rows(self, part: int, share: str = "main", *, cache: bool = False) -> Loader:
        return functools.partial(self._rows, part, share, cache)

    def _rows(self, part: int, share: str, cache: bool) -> tuple[tf.Tensor, tf.Tensor]:
        if not cache:
            return self.read(part, share=share)
        return self._cached_rows(((part,), share), lambda: self._read([part], share))

    def client(self, number: int, prepare: Callable[..., Any]) -> Loader:
        """Loads `prepare(number, x, y)`, which runs once while the client stays cached."""
        return functools.partial(self._client, number, prepare)

    def _client(self, number: int, prepare: Callable[..., Any]) -> Any:
        return self._cached_clients(number, lambda: prepare(number, *self.read(number)))


def encode_table(
    encoder: Encoder, features: list[dict[str, Any]], table: pa.Table, shape: Sequence[int] | None
) -> tf.Tensor:
    """Images, whose `shape` may be another, are resized to fit."""
    if not shape:
        return encoder.encode(raw_inputs(table, features))
    blocks = (images_of(pa.chunked_array([block]), shape) for block in table[IMAGE].chunks)
    images = np.concatenate([fit_images(block, features[0]["shape"]) for block in blocks])
    return encoder.encode({IMAGE: images})


def _cache(budget: int, least_size: int) -> Callable[[Hashable, Loader], Any]:
    """A function of a key and what loads its value, which counts as at least `least_size` bytes."""
    cache: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(
        budget, lambda value: max(size_in_bytes(value), least_size)
    )
    return cachetools.cached(cache, lambda key, _: key, threading.Lock())(lambda _, load: load())
