"""Reads the server's own rows, and encodes them as models take them."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from keras_models.preprocessing.encoders import Encoder, WindowEncoder, fit_images
from pipelines.clients.cache import byte_cache
from pipelines.data.dataset import Dataset, raw_inputs
from pipelines.data.readers.source import ARRAY, arrays_of
from pipelines.data.unlabelled import read_unlabelled

Rows = tuple[tf.Tensor, tf.Tensor]


class ServerData:
    """Reads a dataset's pools: `pretrain`, `validation`, `public` and `global_test`."""

    def __init__(self, dataset: Dataset, encoder: Encoder, cache_megabytes: int) -> None:
        self.dataset, self.encoder = dataset, encoder
        self._cached = byte_cache(cache_megabytes << 17)  # clients have the other seven eighths

    def rows(self, pool: str) -> Rows:
        """Returns a whole pool's encoded rows and their labels."""
        return self._read(pool, *self.dataset.pools[pool]["parts"])

    def parts(self, pool: str) -> list[Callable[[], Rows]]:
        """Returns a loader for each part of a pool, so that the pool need not fit in memory."""
        return [functools.partial(self._read, pool, n) for n in self.dataset.pools[pool]["parts"]]

    def label_counts(self) -> np.ndarray:
        """Returns the counts that the trivial predictor knows."""
        return trivial_counts(self.dataset, self.encoder)

    def read_file(self, path: Path) -> tf.Tensor:
        """Returns the encoded rows of another file, with its images resized to fit."""
        table, shape = read_unlabelled(path, self.dataset.manifest, test_split=False)
        return encode_table(self.encoder, self.dataset.features, table, shape)

    def _read(self, pool: str, *parts: int) -> Rows:
        def read() -> Rows:
            inputs, labels, *_ = self.dataset.read(*parts)
            return self.encoder.examples(inputs, labels)

        # Validation rows are read often. A frozen encoder's features are costly.
        return self._cached(parts, read) if pool == "validation" or self.encoder.frozen else read()


def trivial_counts(dataset: Dataset, encoder: Encoder | None) -> np.ndarray:
    """Returns the training clients' label counts. If the encoder cuts text into windows, it returns
    how often each token occurs in the server's pretraining text."""
    if not isinstance(encoder, WindowEncoder):
        return dataset.label_counts()
    counts = np.zeros(encoder.tokenizer.tokens, np.int64)
    for part in dataset.pools["pretrain"]["parts"]:
        y = encoder.examples(*dataset.read(part)[:2])[1].numpy()
        counts += np.bincount(y[y[..., 1] > 0, 0], minlength=len(counts))
    return counts


def encode_table(
    encoder: Encoder, features: list[dict[str, Any]], table: pa.Table, shape: Sequence[int] | None
) -> tf.Tensor:
    """Encodes a table's rows. Images of another `shape` than the model's are resized."""
    if not shape or list(shape) == features[0]["shape"]:
        return encoder.encode(raw_inputs(table, features))
    blocks = (arrays_of(pa.chunked_array([block]), shape) for block in table[ARRAY].chunks)
    images = np.concatenate([fit_images(block, features[0]["shape"]) for block in blocks])
    return encoder.encode({ARRAY: images})
