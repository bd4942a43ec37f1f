"""Reads Parquet a batch at a time. A column of encoded images makes them image data."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from keras_models.base.errors import InputError
from pipelines.data.readers import pictures
from pipelines.data.readers.files import check_expansion_limit, open_plain
from pipelines.data.readers.source import ARRAY, Request
from pipelines.data.readers.table import Batch, TableSource, check_column_limit, is_label

_SAVED_INDEX = "__index_level_"  # how pandas names an index that it saves


class ParquetSource(TableSource):
    unit = "row"

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self._request = path, request
        with self._open() as file:
            check_column_limit(self, file.metadata.num_columns)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
            packed = sum(chunk.total_compressed_size for chunk in chunks)
            # In memory, each cell takes at least a byte.
            unpacked = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
            check_expansion_limit(path, packed, unpacked)
            first = next(file.iter_batches(pictures.SAMPLE, use_threads=False), None)
            table = pa.Table.from_batches([] if first is None else [first], file.schema_arrow)
            sample = self._flattened(table)
        binary = {name: cells.to_pylist() for name, cells in sample if _is_binary(cells.type)}
        names = [name for name, _ in sample if not name.startswith(_SAVED_INDEX)]
        self._assign_columns(names, request, binary)

    def _batches(self) -> Iterator[Batch]:
        start = 1
        with self._open() as file:
            for rows in file.iter_batches(self._block_rows, use_threads=False):
                rows.validate(full=True)
                yield self._batch(start, rows)
                start += len(rows)

    def _batch(self, start: int, rows: pa.RecordBatch) -> Batch:
        columns: dict[str, Any] = dict(self._flattened(pa.table(rows)))
        if unknown := [n for n in columns.keys() - self.columns if not n.startswith(_SAVED_INDEX)]:
            raise InputError(
                f"{self.path} has lists of several lengths, and {min(unknown)!r} only after row "
                f"{pictures.SAMPLE}. Give them one length."
            )
        if self.array_shape:
            columns[self._read[ARRAY]] = columns[self._read[ARRAY]].to_pylist()
        lines = range(start, start + len(rows))
        return Batch(lines, lambda name: columns.get(name, [None] * len(rows)), {})

    def _flattened(self, table: pa.Table) -> list[tuple[str, pa.Array]]:
        """Names nested fields `outer.inner`, and a list's numbers `name.0`, `name.1`..."""
        while any(pa.types.is_struct(field.type) for field in table.schema):
            table = table.flatten()
        columns = []
        for name, chunks in zip(table.column_names, table.columns, strict=True):
            cells = chunks.combine_chunks()
            if not _is_vector(cells.type) or is_label(name, self._request):
                columns.append((name, cells))
                continue
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
            check_column_limit(self, len(columns) + lengths.max(initial=0))
            starts, items = np.cumsum(lengths) - lengths, cells.flatten()
            columns += [
                (f"{name}.{item}", items.take(pa.array(starts + item, mask=lengths <= item)))
                for item in range(lengths.max(initial=0))
            ]
        return columns

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with open_plain(self.path) as file:
            try:
                yield pq.ParquetFile(
                    file, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
                )
            except (pa.ArrowException, OSError, UnicodeError):
                raise InputError(
                    f"{self.path} is not a whole Parquet file. Copy or write it again."
                ) from None


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)


def _is_vector(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and (
        pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type)
    )
