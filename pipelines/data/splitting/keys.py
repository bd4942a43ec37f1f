"""Gives names and rows 64-bit keys, which depend on nothing but their content.

Every random choice of a plan follows from the seed and a key. Changing how a key is made deals
users' rows anew, so that a model may be tested on what its predecessor trained on.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.readers.source import canonical
from pipelines.data.schema.parsers import folded, normal_form


def of_names(names: Iterable[str | bytes]) -> np.ndarray:
    encoded = (name.encode() if isinstance(name, str) else name for name in names)
    return np.frombuffer(b"".join(hashlib.sha256(name).digest()[:8] for name in encoded), "<u8")


def of_cells(cells: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Keys float32 numbers, text or images. A missing cell gets 0."""
    if pa.types.is_floating(cells.type):
        values = np.asarray(cells, np.float32) + np.float32(0)  # which turns -0.0 into 0.0
        return (values.view(np.uint32) + np.uint64(1)) * ~np.isnan(values)
    if not pa.types.is_string(cells.type):
        return of_names(cells.to_pylist())
    distinct = pc.unique(cells)
    keys = of_names(distinct.cast(pa.binary()).to_pylist()) * np.array(pc.not_equal(distinct, ""))
    return keys[np.asarray(pc.index_in(cells, distinct))]


def of_column(column: str, cells: pa.ChunkedArray) -> np.ndarray:
    """Keys cells together with their column's name, whatever their letter case."""
    keys = of_cells(pc.ascii_lower(cells) if pa.types.is_string(cells.type) else cells)
    return mix(of_names([canonical(column)]), keys) * (keys != 0)


def of_rows(columns: Mapping[str, pa.ChunkedArray]) -> np.ndarray:
    """Keys whole rows. Neither the columns' order nor an empty column changes a key."""
    total = np.zeros(len(next(iter(columns.values()))), np.uint64)
    for column, cells in columns.items():
        total += of_column(column, cells)
    return total


def of_labels(names: Sequence[str], targets: np.ndarray) -> np.ndarray:
    """Keys each row's class by its name, or its row of float targets by their names."""
    if targets.ndim == 1:
        return of_names(folded(normal_form(name)) for name in names)[targets]
    # A label that the row lacks counts for nothing, so that a new label moves no other row.
    columns = np.where(targets == 0, np.nan, targets).T
    return of_rows(dict(zip(names, map(pa.array, columns), strict=True)))


def mix(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Returns output number `counters` of SplitMix64 (Steele, Lea and Flood 2014) for each key."""
    steps = np.array(counters + 1, ndmin=1).astype(np.uint64)
    bits = keys + steps * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def occurrences(keys: np.ndarray) -> np.ndarray:
    """Numbers the rows that have the same key, from 0."""
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.r_[True, keys[order][1:] != keys[order][:-1]])
    numbers = np.empty(len(keys), np.int64)
    numbers[order] = np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))
    return numbers
