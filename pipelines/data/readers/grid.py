"""The base class for CSV and Excel, where titles, empty rows and totals may surround a table."""

import abc
import collections
from collections.abc import Iterator, Sequence
from typing import Any

from keras_models.base.errors import InputError
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.source import Request, canonical
from pipelines.data.readers.table import Batch, TableSource

SAMPLE_ROWS = 100
_TOTALS = ("total", "totals", "grand total", "sum")
Record = tuple[int, Sequence[Any], int]  # first line, cells, approximate size in bytes


class GridSource(TableSource):
    @abc.abstractmethod
    def _records(self) -> Iterator[Record]:
        """Yields the records that are not empty. One that can't be split has no cells."""

    @abc.abstractmethod
    def _fault(self, cells: Sequence[Any]) -> str | None: ...

    def _column(self, cells: Sequence[Any]) -> Any:
        return cells

    def _find_header(self, sample: list[Record], request: Request) -> None:
        texts = [(line, list(map(text_of, cells)), 0) for line, cells, _ in sample if cells]
        if not texts:
            raise InputError(f"{self.path} is empty. Pass a file with a header line and rows.")
        self._header_line, self._header = _header(texts, request)
        if not all(self._header):
            self.notes = [
                *self.notes,
                "Columns without a name, such as a saved index, are left out.",
            ]
        self._assign_columns([name for name in self._header if name], request)

    def _batches(self) -> Iterator[Batch]:
        records = (record for record in self._records() if record[0] > self._header_line)
        self.counts.clear()
        totals, last = [], 0
        for block in self._in_blocks(records, lambda record: record[2]):
            yield self._batch(block)
            totals += [line for line, cells, _ in block if _is_total(cells)][:2]
            last = block[-1][0]
        if totals == [last]:  # if several rows start with "total", it is an ordinary value
            raise InputError(f"{self.where(last)} looks like a row of totals. Remove it.")

    def _batch(self, block: list[Record]) -> Batch:
        lines, rows, _ = zip(*block, strict=True)
        faults = {at: fault for at, fault in enumerate(map(self._fault, rows)) if fault}
        width = len(self._header)
        whole = (padded(row, width) for row in rows)
        columns = dict(zip(self._header, zip(*whole, strict=False), strict=False))
        return Batch(lines, lambda name: self._column(columns[name]), faults)


def padded(cells: Sequence[Any], width: int) -> Sequence[Any]:
    return cells if len(cells) >= width else [*cells, *[None] * (width - len(cells))]


def common_width(sample: Sequence[Record]) -> tuple[int, int]:
    """Returns the commonest number of cells, and how many records have it."""
    widths = collections.Counter(len(cells) for _, cells, _ in sample if cells)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _is_total(cells: Sequence[Any]) -> bool:
    first = next(filter(None, cells), None)
    return isinstance(first, str) and first.casefold().rstrip(":") in _TOTALS


def _header(sample: Sequence[Record], request: Request) -> tuple[int, Sequence[str]]:
    """Returns the first record that fills most of the table's width, which a title does not."""
    # Empty columns around the table are no part of it.
    filled = {at for _, cells, _ in sample for at, cell in enumerate(cells) if cell}
    width = max(len(filled & set(range(common_width(sample)[0]))), 1)
    wanted = request.columns
    wide = [row for row in sample if 2 * sum(map(bool, row[1])) > width] or sample
    naming = [row for row in sample if wanted and wanted <= set(map(canonical, row[1]))]
    line, cells, _ = next((row for row in naming if row in wide), (naming or wide)[0])
    return line, cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]
