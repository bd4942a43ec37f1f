"""The base class for CSV and Excel, where titles, empty rows and totals may surround a table."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

from keras_models.base.errors import InputError
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.header import Row, common_width, find_header, is_all_numbers
from pipelines.data.readers.source import Request
from pipelines.data.readers.table import Batch, TableSource

SAMPLE_ROWS = 100
EMPTY_ROWS = "Empty rows are skipped"
_TOTALS = ("total", "totals", "grand total", "sum")
Record = tuple[int, Sequence[Any], int]  # first line, cells, approximate size in bytes


class GridSource(TableSource):
    _header: Sequence[str] = ()
    _header_line = 0  # 0 for a table without a header, and until the header is found

    @abc.abstractmethod
    def _records(self) -> Iterator[Record]:
        """Yields the records that are not empty. One that can't be split has no cells."""

    @abc.abstractmethod
    def _fault(self, cells: Sequence[Any]) -> str | None: ...

    def _column(self, cells: Sequence[Any]) -> Any:
        return cells

    def _find_header(self, sample: list[Record], request: Request) -> None:
        rows = [Row(line, list(map(text_of, cells))) for line, cells, _ in sample if cells]
        if not rows:
            raise InputError(f"{self.path} is empty. Pass a file with a header line and rows.")
        if request.options.no_header:
            self._number_columns(common_width([row.cells for row in rows])[0], request)
        else:
            self._read_header(rows, request)
        self._assign_columns([name for name in self._header if name], request)

    def _read_header(self, rows: list[Row], request: Request) -> None:
        (line, cells), is_header = find_header(rows, request)
        if not is_header:
            raise InputError(
                f"{self.where(line)} looks like data, so the table has no header. Add one, or pass "
                f"--no_header, which names the columns 1 to {len(cells)}."
            )
        width = max(at + 1 for at, cell in enumerate(cells) if cell) if any(cells) else 0
        self._header_line, self._header = line, tuple(cells[:width])
        if is_all_numbers(cells):
            self.add_note("A row of numbers is taken as the header. For data, pass --no_header.")
        if not all(self._header):
            self.add_note("Columns without a name, such as a saved index, are left out.")

    def _number_columns(self, width: int, request: Request) -> None:
        self._header = tuple(str(at + 1) for at in range(width))
        inputs = tuple(request.inputs or ())
        # Without the label's column, the others have moved from where training saw them.
        if len(inputs) == width and not request.labelled and inputs != self._header:
            self._header = inputs
            self.add_note(f"The columns are taken in the model's order: {', '.join(inputs[:10])}.")

    def _batches(self) -> Iterator[Batch]:
        totals, last = [], 0
        for block in self._in_blocks(self._data_records(), lambda record: record[2]):
            yield self._batch(block)
            totals += [line for line, cells, _ in block if _is_total(cells)][:2]
            last = block[-1][0]
        if totals == [last]:  # if several rows start with "total", it is an ordinary value
            raise InputError(f"{self.where(last)} looks like a row of totals. Remove it.")

    def _data_records(self) -> Iterator[Record]:
        for record in self._records():
            if record[0] > self._header_line:
                yield record
            elif record[0] < self._header_line:
                self.counts["Rows above the header are skipped"] += 1

    def _batch(self, block: list[Record]) -> Batch:
        lines, rows, _ = zip(*block, strict=True)
        faults = {at: fault for at, fault in enumerate(map(self._fault, rows)) if fault}
        if self._header_line and not is_all_numbers(self._header):
            repeats = (at for at, row in enumerate(rows) if row == self._header)
            faults |= dict.fromkeys(repeats, "the row repeats the header. Remove it.")
        width = len(self._header)
        whole = (padded(row, width) for row in rows)
        columns = dict(zip(self._header, zip(*whole, strict=False), strict=False))
        return Batch(lines, lambda name: self._column(columns[name]), faults)


def padded(cells: Sequence[Any], width: int) -> Sequence[Any]:
    return cells if len(cells) >= width else [*cells, *[None] * (width - len(cells))]


def _is_total(cells: Sequence[Any]) -> bool:
    first = next(filter(None, cells), None)
    return isinstance(first, str) and first.casefold().rstrip(":") in _TOTALS
