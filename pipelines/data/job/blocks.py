"""The tasks of Beam's workers, which move rows through files in a shared scratch folder.

`stage` reads the input into blocks, and `convert` parses them and sets bad rows aside. `place`
sorts a run of blocks into buckets of neighbouring parts, in one file. `write` collects a bucket's
pieces from those files, and writes its parts. Memory stays bounded, and the runner itself moves
only offsets.
"""

import collections
import dataclasses
import functools
import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from pipelines.data import parts, storage
from pipelines.data.dataset import (
    PERSON,
    ROW,
    SHARE,
    labels_of,
    mask_column,
    target_column,
)
from pipelines.data.job import fitting
from pipelines.data.options import PartitionOptions
from pipelines.data.parts import PART
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.source import (
    ARRAY,
    FAULT,
    LABEL,
    LINE,
    MASK,
    TIME,
    Reject,
    Source,
    array_column,
    arrays_of,
    list_column,
)
from pipelines.data.schema import channels, columns, missing, outlines, parsers, texts
from pipelines.data.splitting import keys
from pipelines.data.splitting.plan import PLACEMENT
from pipelines.data.splitting.schemes import grouped

POSITION = "_position"  # a row's position in its source, counting bad rows too
CONTENT = "_content"  # the key of a row's features
_MAX_LISTED_FILES = 100
_NO_TIME = "the row's time is neither a date nor a number. Mend it, or remove the row."
_BUCKET_VALUES = 2**23
_FIT = "_fit"
_PLACED = {LABEL: "label", SHARE: "share", PART: "part", _FIT: "fit"}
PIECE = np.dtype([("bucket", "i4"), ("run", "i4"), ("offset", "i8"), ("bytes", "i8")])


@dataclasses.dataclass(frozen=True)
class Block:
    """Names a file of rows, and the plan that says where each row goes."""

    path: Path
    source: int  # an index into `Inputs.sources`
    origin: int  # that source's
    rows: int
    converted: Sequence[str] = ()  # the columns that a second file holds in their stored types

    def read(self, *names: str) -> pa.Table:
        """Reads columns as they were typed, or all of them."""
        return _load(self.path, names)

    def read_converted(self, *names: str) -> dict[str, pa.ChunkedArray]:
        """Reads features, or CONTENT, in their stored types. An array has its type already."""
        wanted = set(names)
        files = {self._converted_file: wanted & {*self.converted}}
        files[self.path] = wanted - {*self.converted}
        tables = [_load(path, sorted(held)) for path, held in files.items() if held]
        found = {n: c for t in tables for n, c in zip(t.column_names, t.columns, strict=True)}
        return {name: found[name] for name in names}

    def without(self, is_bad: np.ndarray) -> "Block":
        """Writes a copy of the block without the rows that `is_bad` marks."""
        if not is_bad.any():
            return self
        path = self.path.with_name(f"{self.path.name}.kept")
        block = dataclasses.replace(self, path=path, rows=int(np.count_nonzero(~is_bad)))
        _save(self.read().filter(~is_bad), path)
        if self.converted:
            _save(_load(self._converted_file).filter(~is_bad), block._converted_file)
        return block

    def with_converted(self, table: pa.Table) -> "Block":
        _save(table, self._converted_file)
        return dataclasses.replace(self, converted=tuple(table.column_names))

    def with_more_converted(self, added: Mapping[str, Any]) -> "Block":
        """Adds or replaces converted columns. Doing so twice changes nothing."""
        kept = self.read_converted(*(name for name in self.converted if name not in added))
        return self.with_converted(pa.table({**kept, **added}))

    def save_plan(self, placements: np.ndarray, targets: np.ndarray) -> None:
        """Stores where each row goes."""
        plan = {name: placements[name].copy() for name in PLACEMENT.names or ()}
        if targets.ndim > 1:  # the plan knows only their strata
            plan["label"] = target_column(targets)
        _save(pa.table(plan), self._plan_file)

    def plan(self) -> pa.Table:
        """Reads the fields of PLACEMENT, with the label as it is to be stored."""
        return _load(self._plan_file)

    @property
    def _plan_file(self) -> Path:
        return self.path.with_name(f"{self.path.name}.plan")

    @property
    def _converted_file(self) -> Path:
        return self.path.with_name(f"{self.path.name}.converted")


def _save(table: pa.Table, path: Path) -> None:
    with storage.create(path) as file:
        feather.write_feather(table, file, "uncompressed")


def _load(path: Path, names: Sequence[str] = ()) -> pa.Table:
    with path.open("rb") as file:
        return feather.read_table(file, names or None, use_threads=False)


class Staged(NamedTuple):
    blocks: list[Block]
    rejects: list[Reject]
    counts: Mapping[str, int] = {}  # `Source.counts`, which only this worker has seen


def stage(source: Source, number: int, scratch: Path, options: PartitionOptions) -> Staged:
    """Reads a source into blocks. It stops early once it has found too many bad rows."""
    staged, start, tolerance = Staged([], []), 0, options.max_rejects
    declared, bad = missing.Declared(options.missing_values), 0
    codes = {name: declared.of(column) for column, name in source.table_inputs.items()}
    for table in source.blocks():
        path = scratch / f"{number}-{start}.arrow"
        table = table.append_column(POSITION, [np.arange(start, start := start + len(table))])
        table = _mark_unreadable_times(table) if TIME in table.column_names else table
        staged.rejects.extend(rejects := source.rejects_in(table))
        good = table.filter(table[FAULT].is_null()).drop_columns(FAULT)
        if options.missing_values:
            good = missing.without_codes(good, codes)
            good, unlabelled = _without_label_codes(good, source, declared)
            staged.rejects.extend(unlabelled)
        _save(good, path)
        staged.blocks.append(Block(path, number, source.origin, len(good)))
        if (bad := bad + len(rejects)) > tolerance and not 0 < tolerance < 1:
            break
    return staged._replace(counts=source.counts)


def _without_label_codes(
    table: pa.Table, source: Source, declared: missing.Declared
) -> tuple[pa.Table, list[Reject]]:
    """Empties the targets that hold a code, and sets aside the rows that have nothing else."""
    if LABEL not in table.column_names or not len(table):
        return table, []
    labels, names = table[LABEL].combine_chunks(), source.label_columns or [str(source.label)]
    cells = [pc.list_element(labels, n) for n in range(len(names))] if len(names) > 1 else [labels]
    marks = [missing.is_code(c, declared.of(name)) for c, name in zip(cells, names, strict=True)]
    if len(names) > 1:
        emptied = [pc.if_else(mark, "", column) for mark, column in zip(marks, cells, strict=True)]
        table = table.drop_columns(LABEL).append_column(LABEL, list_column(emptied))
    is_unlabelled = np.all(marks, axis=0)
    reason = "the row's label is one of --missing_values."
    lines = table[LINE].filter(is_unlabelled).to_pylist()
    rejects = [source.reject(line, reason)._replace(is_expected=True) for line in lines]
    return table.filter(~is_unlabelled), rejects


def profile(block: Block, names: Sequence[str]) -> columns.Profiles:
    return columns.profile_block(block.read(), names)


def convert(
    block: Block,
    features: Sequence[dict[str, Any]],
    styles: columns.Styles,
    source: Source | None,
) -> Staged:
    """Stores the block's features in their types, and the key of each row's content.

    With the `source`, it first sets aside the rows that have a cell which does not fit its type.
    """
    rejects = []
    if source:
        table = columns.mark_failures(block.read(), styles, source)
        block, rejects = block.without(table[FAULT].is_valid().to_numpy()), source.rejects_in(table)
    if not block.rows:
        return Staged([], rejects)
    if not features:  # a series may be all that a table has
        return Staged([block], rejects)
    table = columns.convert(block.read(*(feature["input"] for feature in features)), styles)
    contents = keys.of_rows({feature["column"]: table[feature["input"]] for feature in features})
    table = table.select([feature["input"] for feature in features if "shape" not in feature])
    converted = dict(zip(table.column_names, table.columns, strict=True))
    return Staged([block.with_converted(pa.table({**converted, CONTENT: contents}))], rejects)


def digests_of(files: Sequence[Path]) -> list[dict[str, Any]]:
    """Returns each file's path, size and checksum, which the manifest records for lineage."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            digests.append({"path": text_of(path), "bytes": file.tell(), "sha256": sha256})
    return digests


def listed(digests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replaces very many digests by one for their folder, which covers names and contents."""
    if len(digests) <= _MAX_LISTED_FILES:
        return digests
    folder = str(storage.locate(os.path.commonpath([file["path"] for file in digests])))
    content = json.dumps([[file["path"].removeprefix(folder), file["sha256"]] for file in digests])
    sha256 = hashlib.sha256(content.encode()).hexdigest()
    size = sum(file["bytes"] for file in digests)
    return [{"path": folder, "bytes": size, "sha256": sha256, "files": len(digests)}]


def _mark_unreadable_times(table: pa.Table) -> pa.Table:
    styles = (style for kind in parsers.STYLES.values() for style in kind)
    timed = np.isfinite([parsers.parse(table[TIME], style) for style in styles]).any(axis=0)
    faults = pc.coalesce(table[FAULT], pc.if_else(timed, None, _NO_TIME))
    return table.drop_columns(FAULT).append_column(FAULT, faults)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says where the files go, and how many rows a bucket can hold."""

    dataset: Path
    scratch: Path
    features: list[dict[str, Any]]
    targets: int  # the number of float targets in a row
    has_group: bool
    clients: int  # the parts after theirs are the server's
    compared_parts: int  # so many of the first are clients that the input names
    target_names: Sequence[str]  # of the targets that are quantities
    pixel_classes: np.ndarray | None = None  # see `Targets`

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
        return (
            sum(sizes) * (4 if self.features[0]["type"] == channels.ARRAY else 1) + 4 * self.targets
        )


Placing = tuple[Block, int]  # a block, and its first row's number


class Written(NamedTuple):
    rows: int
    statistics: list[list[Any]]  # for each chunk of rows, and each feature
    checksums: dict[parts.Span, str]  # of each file
    outlines: dict[int, outlines.Outline]  # by part
    long_texts: np.ndarray  # how many rows have more words than each of `texts.LIMITS`


def place(layout: Layout, bucket_starts: np.ndarray, run: int, blocks: list[Placing]) -> np.ndarray:
    """Writes a run's file: the schema, then a piece for each bucket. Returns their offsets."""
    table = pa.concat_tables(_placed(layout, *block) for block in blocks).combine_chunks()
    buckets = np.searchsorted(bucket_starts, table[PART].to_numpy(), side="right") - 1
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


def write(layout: Layout, pieces: np.ndarray, span: parts.Span) -> Written:
    """Writes one bucket's parts. `pieces` are in the order of their runs, so rows keep theirs."""
    sizes, measures, outlined = list[int](), [], dict[int, outlines.Outline]()
    text_inputs, long_texts = [f["input"] for f in layout.features if f["type"] == "text"], []

    def measured(chunk: pa.Table) -> pa.Table:
        measures.append(_measured(layout, chunk))
        if not sizes:  # the start of a large client is enough
            outlined.update(_outlines(layout, chunk))
        if text_inputs:
            long_texts.append(texts.longer_than([chunk[name] for name in text_inputs]))
        sizes.append(len(chunk))
        return chunk.drop_columns(_FIT)

    if span[1] == 1:
        chunks = map(measured, _chunks(layout, pieces, layout.bucket_rows))
        checksums = {span: parts.write(layout.dataset, span, chunks)}
    else:
        (table,) = map(measured, _chunks(layout, pieces, math.inf))
        files = parts.packed(table, layout.clients)
        checksums = {held: parts.write(layout.dataset, held, iter([rows])) for held, rows in files}
    return Written(sum(sizes), measures, checksums, outlined, np.sum(long_texts, axis=0))


def _measured(layout: Layout, chunk: pa.Table) -> list[Any]:
    """Measures each feature on the rows that preprocessing is fit on. Some need nothing."""
    if not any(map(fitting.is_fitted, layout.features)):
        return [None] * len(layout.features)
    fit = chunk.filter(chunk[_FIT])
    people = fit[PERSON if layout.has_group else ROW].to_numpy()
    return [fitting.measure(fit, feature, people, layout.has_group) for feature in layout.features]


def _outlines(layout: Layout, chunk: pa.Table) -> Iterator[tuple[int, outlines.Outline]]:
    owners = chunk[PART].to_numpy()
    if (first := owners.min()) >= layout.compared_parts or (
        np.bincount(owners - first).max() < outlines.MIN_ROWS
    ):
        return
    by_type = collections.defaultdict[str, dict[str, Any]](dict)
    for feature in layout.features:
        kind = "date" if "date_order" in feature else feature["type"]
        by_type[kind][feature["column"]] = chunk[feature["input"]]
    numbers = {column: cells.to_numpy() for column, cells in by_type["number"].items()}
    if layout.target_names:
        numbers |= zip(layout.target_names, labels_of(chunk, layout.features).T, strict=True)
    names, matrix = list(numbers), np.reshape(list(numbers.values()), (len(numbers), len(chunk)))
    categories = {column: pc.ascii_lower(cells) for column, cells in by_type["category"].items()}
    for part, rows in grouped(owners):
        if part < layout.compared_parts and len(rows) >= outlines.MIN_ROWS:
            rows = rows[:: len(rows) // outlines.ENOUGH_ROWS + 1]
            own = {column: cells.take(rows) for column, cells in categories.items()}
            yield part, outlines.outline_of(names, matrix[:, rows].T, own, least=1)


def _placed(layout: Layout, block: Block, first_row: int) -> pa.Table:
    """Returns a block's rows in their stored types, with the columns that say where they go."""
    plan = block.plan()
    inputs = block.read_converted(*(feature["input"] for feature in layout.features))
    if (domains := plan["domain"].to_numpy()).any():
        images = arrays_of(inputs[ARRAY], layout.features[0]["shape"])
        shifted = np.empty_like(images)
        for domain, rows in grouped(domains):  # four quarter turns, and then those inverted
            turned = np.rot90(images[rows], domain % 4, axes=(1, 2))
            shifted[rows] = 255 - turned if domain >= 4 else turned
        inputs[ARRAY] = array_column(shifted)
    placed = {name: plan[field] for name, field in _PLACED.items()}
    if layout.pixel_classes is not None:
        placed[LABEL] = mask_column(block.read(MASK)[MASK], layout.pixel_classes)
    placed |= {PERSON: plan["person"].cast(pa.int64())} if layout.has_group else {}
    return pa.table({**inputs, **placed, ROW: first_row + np.arange(block.rows)})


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
