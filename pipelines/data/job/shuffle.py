"""Moves rows from blocks to the dataset's parts, through files and in bounded memory.

`place` sorts a run of blocks into buckets of neighbouring parts, in one file. `write` collects a
bucket's pieces from those files. The runner itself moves only their offsets.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.data import storage
from pipelines.data.dataset import ROW, SHARE, part_path
from pipelines.data.job.blocks import Block
from pipelines.data.readers.source import IMAGE, LABEL, image_column, images_of
from pipelines.data.schema import columns, statistics
from pipelines.data.splitting.schemes import grouped
from tfx_artifacts.store import folders

_BUCKET_VALUES = 2**23
_PART, _FIT = "_part", "_fit"
_PLACED = {LABEL: "label", SHARE: "share", _PART: "part", _FIT: "fit"}
PIECE = np.dtype([("bucket", "i4"), ("run", "i4"), ("offset", "i8"), ("bytes", "i8")])


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says where the files go, and how many rows a bucket can hold."""

    dataset: Path
    scratch: Path
    features: list[dict[str, Any]]
    targets: int  # the number of float targets in a row

    @property
    def bucket_rows(self) -> int:
        return max(_BUCKET_VALUES // self._width, 1)

    def bucket_starts(self, sizes: np.ndarray) -> np.ndarray:
        """Returns each bucket's first part. A large part gets a bucket to itself."""
        turns = (np.cumsum(sizes) - sizes) * self._width // _BUCKET_VALUES
        large = np.flatnonzero(sizes > self.bucket_rows)
        return np.union1d(np.unique(turns, return_index=True)[1], large)

    def run_file(self, run: int) -> Path:
        return self.scratch / f"{run}.run"

    @functools.cached_property
    def _width(self) -> int:
        sizes = (math.prod(feature.get("shape", [8])) for feature in self.features)
        return sum(sizes) + 4 * self.targets


class Placing(NamedTuple):
    block: Block
    first_row: int
    styles: columns.Styles


class Written(NamedTuple):
    rows: int
    statistics: list[list[Any]]  # for each chunk of rows, and each feature
    checksums: list[str]


def place(layout: Layout, bucket_starts: np.ndarray, run: int, blocks: list[Placing]) -> np.ndarray:
    """Writes a run's file: the schema, then a piece for each bucket. Returns their offsets."""
    table = pa.concat_tables(_placed(layout, *block) for block in blocks).combine_chunks()
    buckets = np.searchsorted(bucket_starts, table[_PART].to_numpy(), side="right") - 1
    pieces = []
    with storage.create(layout.run_file(run)) as file:
        offset = file.write(table.schema.serialize().to_pybytes())
        for bucket, rows in grouped(buckets):
            if bucket >= 0:
                (batch,) = table.take(rows).to_batches()
                size = file.write(batch.serialize().to_pybytes())
                pieces.append((bucket, run, offset, size))
                offset += size
    return np.array(pieces, PIECE)


def write(layout: Layout, pieces: np.ndarray, one_part: bool) -> Written:
    """Writes one bucket's parts. `pieces` are in the order of their runs, so rows keep theirs."""
    tabular = [feature for feature in layout.features if feature["type"] != "image"]
    sizes, measures = [], []

    def measured(chunk: pa.Table) -> pa.Table:
        fit = chunk.filter(chunk[_FIT]) if tabular else chunk
        measures.append([statistics.measure(fit, feature) for feature in tabular])
        sizes.append(len(chunk))
        return chunk

    chunks = map(measured, _chunks(layout, pieces, layout.bucket_rows if one_part else math.inf))
    if one_part:
        checksums = [_write_part(layout, chunks)]
    else:
        (table,) = chunks
        parts = (table.take(rows) for _, rows in grouped(table[_PART].to_numpy()))
        checksums = [_write_part(layout, iter([part])) for part in parts]
    return Written(sum(sizes), measures, checksums)


def _placed(layout: Layout, block: Block, first_row: int, styles: columns.Styles) -> pa.Table:
    """Returns a block's rows in their stored types, with the columns that say where they go."""
    plan = block.plan()
    table = columns.convert(block.read(*(f["input"] for f in layout.features)), styles)
    inputs = {feature["input"]: table[feature["input"]] for feature in layout.features}
    if (domains := plan["domain"].to_numpy()).any():
        images = images_of(table[IMAGE], layout.features[0]["shape"])
        inputs[IMAGE] = image_column(_apply_domains(domains, images))
    placed = {name: plan[field] for name, field in _PLACED.items()}
    return pa.table({**inputs, **placed, ROW: first_row + np.arange(len(table))})


def _apply_domains(domains: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Turns each image by as many quarters as its domain says. From 4 on it is also inverted."""
    shifted = np.empty_like(images)
    for domain, rows in grouped(domains):
        turned = np.rot90(images[rows], domain % 4, axes=(1, 2))
        shifted[rows] = 255 - turned if domain >= 4 else turned
    return shifted


def _chunks(layout: Layout, pieces: np.ndarray, max_rows: float) -> Iterator[pa.Table]:
    held, rows, schema = [], 0, None
    for count, (_, run, offset, size) in enumerate(pieces.tolist(), 1):
        with layout.run_file(run).open("rb") as file:
            schema = schema or pa.ipc.read_schema(file)
            file.seek(offset)
            held.append(pa.ipc.read_record_batch(pa.py_buffer(file.read(size)), schema))
        rows += len(held[-1])
        if rows > max_rows or count == len(pieces):
            chunk, held, rows = pa.Table.from_batches(held).combine_chunks(), [], 0
            yield chunk


def _write_part(layout: Layout, chunks: Iterator[pa.Table]) -> str:
    first = next(chunks)
    path = part_path(layout.dataset, first[_PART][0].as_py())
    schema = first.drop_columns([_PART, _FIT]).schema
    settings = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with storage.create(path) as file, pq.ParquetWriter(file, schema, **settings) as writer:
        for chunk in itertools.chain([first], chunks):
            writer.write_table(chunk.drop_columns([_PART, _FIT]))
    return folders.sha256_of(path)
