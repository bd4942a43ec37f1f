"""The Parquet files of a dataset. Each holds one part, or a pack of small, neighbouring parts.

Opening a file costs far more than decoding a small client's rows. A pack is kept so small that
reading it for one of its clients costs little more than a file of that client alone would.
"""

import bisect
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cachetools
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipelines.data import storage
from tfx_artifacts.store import folders

PART = "_part"  # only a pack has this column
_PACK_BYTES, _COLUMN_BYTES = 2**16, 2**12  # each column adds to the cost of opening a file
_TINY_BYTES = 120_000  # a buffer of 128 KiB would be mapped anew for each file
_CACHE_BYTES, _BYTES_AT_ONCE = 2**26, 2**22
Span = tuple[int, int]  # the first part of a file, and how many parts it holds


def part_path(dataset: Path, first_part: int) -> Path:
    """Returns the path of the file that begins with this part."""
    return dataset / "parts" / f"{first_part // 1000:04}" / f"{first_part:07}.parquet"


def packed(table: pa.Table, clients: int) -> Iterator[tuple[Span, pa.Table]]:
    """Divides rows into files by their PART. Only the first `clients` parts may share one."""
    owners = table[PART].to_numpy()
    order = np.argsort(owners, kind="stable")
    parts, starts = np.unique(owners[order], return_index=True)
    rows, ends = [*starts, len(table)], np.cumsum(np.add.reduceat(_row_bytes(table)[order], starts))
    limit, first = max(_PACK_BYTES, _COLUMN_BYTES * table.num_columns), 0
    packable = np.searchsorted(parts, clients)
    while first < len(parts):
        full = limit + (ends[first - 1] if first else 0)
        end = max(int(np.searchsorted(ends[:packable], full, side="right")), first + 1)
        yield (int(parts[first]), end - first), table.take(order[rows[first] : rows[end]])
        first = end


def _row_bytes(table: pa.Table) -> np.ndarray:
    sizes = np.zeros(len(table), np.int64)
    for cells in table.columns:
        if pa.types.is_string(cells.type):
            sizes += 4 + pc.binary_length(cells).fill_null(0).to_numpy()
        else:
            sizes += cells.nbytes // len(table)
    return sizes


def write(dataset: Path, span: Span, row_groups: Iterator[pa.Table]) -> str:
    """Writes the file of these parts, and returns its checksum."""
    first_part, count = span
    tables = (table if count > 1 else table.drop_columns(PART) for table in row_groups)
    first, path = next(tables), part_path(dataset, first_part)
    settings: dict[str, Any] = {"use_dictionary": False, "write_statistics": False}
    settings["write_page_checksum"] = True
    if count > 1:  # or one client would pay for unpacking all the others
        settings["compression"] = "none"
    with storage.create(path) as file, pq.ParquetWriter(file, first.schema, **settings) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
    return folders.sha256_of(path)


class _Pack(NamedTuple):
    rows: pa.Table
    starts: list[int]  # of each part's rows, and then the end of the last


class _Selection:
    """Takes many parts out of their packs in one step, since a slice for each is slow."""

    def __init__(self) -> None:
        self.rows, self.bytes = list[int](), 0
        self._tables, self._length = list[pa.Table](), 0

    def add(self, pack: _Pack, places: Iterable[int]) -> None:
        for place in places:
            start, end = pack.starts[place : place + 2]
            self.rows += range(self._length + start, self._length + end)
        self._tables.append(pack.rows)
        self._length += len(pack.rows)
        self.bytes += pack.rows.get_total_buffer_size()

    def table(self) -> pa.Table:
        whole, rows = pa.concat_tables(self._tables), self.rows
        are_adjacent = rows == [*range(rows[0], rows[0] + len(rows))]
        return whole.slice(rows[0], len(rows)) if are_adjacent else whole.take(np.array(rows))


class PartReader:
    """Reads parts by their numbers. It keeps the latest packs, whose other parts often follow."""

    def __init__(self, dataset: Path, packs: Sequence[Span]) -> None:
        self._dataset, self._counts = dataset, dict(packs)
        self._firsts = sorted(self._counts)
        cache = cachetools.LRUCache[int, _Pack](
            _CACHE_BYTES, lambda pack: pack.rows.get_total_buffer_size()
        )
        self._pack = cachetools.cached(cache, lambda first: first, threading.Lock())(self._load)

    def row_groups(self, parts: Iterable[int]) -> Iterator[pa.Table]:
        """Yields the rows of these parts in their order, in tables of a bounded size."""
        held = _Selection()
        for first, neighbours in itertools.groupby(parts, self._pack_of):
            if held.rows and (first is None or held.bytes > _BYTES_AT_ONCE):
                yield held.table()
                held = _Selection()
            if first is None:
                yield from itertools.chain.from_iterable(map(self._stored, neighbours))
            else:
                held.add(self._pack(first), (part - first for part in neighbours))
        if held.rows:
            yield held.table()

    def _pack_of(self, part: int) -> int | None:
        """Returns the first part of the pack that holds `part`, if one does."""
        if not (at := bisect.bisect(self._firsts, part)):
            return None
        first = self._firsts[at - 1]
        return first if part < first + self._counts[first] else None

    def _load(self, first: int) -> _Pack:
        table = pa.concat_tables(self._stored(first))
        parts = np.arange(first, first + self._counts[first] + 1)
        starts = np.searchsorted(table[PART].to_numpy(), parts).tolist()
        if starts[-1] - starts[0] < len(table) or len(set(starts)) < len(starts):
            raise folders.damaged(part_path(self._dataset, first))  # it has other parts
        return _Pack(table.remove_column(table.schema.get_field_index(PART)), starts)

    def _stored(self, first: int) -> Iterator[pa.Table]:
        path = part_path(self._dataset, first)
        try:
            with path.open("rb") as content:
                # Most files are tiny, and `ParquetFile` would take half as long again.
                start = content.read(_TINY_BYTES)
                source = pa.BufferReader(start) if len(start) < _TINY_BYTES else content
                file = pq.ParquetReader(pa.system_memory_pool())
                file.open(source, page_checksum_verification=True, pre_buffer=False)
                for group in range(file.num_row_groups):
                    table = file.read_row_group(group, use_threads=False)
                    if (table.schema.get_field_index(PART) >= 0) != (first in self._counts):
                        raise folders.damaged(path)
                    yield table
        except (OSError, pa.ArrowException):
            raise folders.damaged(path) from None
