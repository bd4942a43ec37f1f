"""Reads CSV and TSV, and finds the table in such a file or in an Excel sheet.

Titles, empty rows and totals may surround the table.
"""

import abc
import collections
import contextlib
import csv
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from keras_models.base.errors import InputError
from pipelines.data.options import MAX_CELL_CHARACTERS, MAX_COLUMNS
from pipelines.data.readers.cells import MISSING_NUMBER, text_of
from pipelines.data.readers.files import choose_encoding, text_lines
from pipelines.data.readers.source import Request, canonical
from pipelines.data.readers.table import (
    Batch,
    Record,
    Row,
    TableSource,
    check_column_limit,
    is_label,
)

SAMPLE_ROWS = 100
EMPTY_ROWS = "Empty rows are skipped"
_TOTALS = ("total", "totals", "grand total", "sum")
_NUMERIC = re.compile(r"[-+−(<>$€£¥. ]*\d[\d\s.,:/%)eETZ$€£¥+-]*")  # a number or a date
_COLUMNS_EXAMINED = 30  # at each end of a row
_SEPARATORS = ",;\t|"


class GridSource(TableSource):
    """A subclass calls `_find_header` with its first records, and yields `_records`."""

    _header: Sequence[str] = ()
    _header_line = 0  # 0 for a table without a header, and until the header is found
    _first_rows: Sequence[Sequence[str]] = ()

    @abc.abstractmethod
    def _records(self) -> Iterator[Row]:
        """Yields the records that are not empty. One that can't be split has no cells."""

    @abc.abstractmethod
    def _faults(self, rows: Sequence[Sequence[Any]]) -> dict[int, str]:
        """Says why each bad record is bad, by its position."""

    def _column(self, cells: Sequence[Any]) -> Any:
        return cells

    def _find_header(self, sample: list[Record], request: Request) -> None:
        rows = [Record(row.line, list(map(text_of, row.cells))) for row in sample if row.cells]
        if not rows:
            raise InputError(f"{self.path} is empty. Pass a file with a header line and rows.")
        if request.options.no_header:
            self._number_columns(common_width([row.cells for row in rows])[0], request)
        else:
            self._read_header(rows, request)
        self._first_rows = [row.cells for row in rows if row.line > self._header_line]
        self._assign_columns([name for name in self._header if name], request, {})
        self._first_rows = ()  # a source is sent to every worker

    def _refuse_column(self, name: str) -> str:
        for cells in self._first_rows:
            for column, cell in zip(self._header, cells, strict=False):
                if column and canonical(cell) == canonical(name):
                    raise InputError(
                        f"{self.path} has no column {name!r}. That is a value of the column "
                        f"{column!r}: name the column instead."
                    )
        return super()._refuse_column(name)

    def _read_header(self, rows: list[Record], request: Request) -> None:
        (line, cells, *_), is_header = _locate_header(rows, request)
        if not is_header:
            raise InputError(
                f"{self.where(line)} looks like data, so the table has no header. Add one, or pass "
                f"--no_header, which names the columns 1 to {len(cells)}."
            )
        width = max((position + 1 for position, cell in enumerate(cells) if cell), default=0)
        self._header_line, self._header = line, tuple(cells[:width])
        if _is_all_numbers(cells):
            self.add_note("A row of numbers is taken as the header. For data, pass --no_header.")
        if not all(self._header):
            self.add_note("Columns without a name, such as a saved index, are left out.")

    def _number_columns(self, width: int, request: Request) -> None:
        self._header = tuple(str(position + 1) for position in range(width))
        inputs = tuple(request.inputs or ())
        # Without the label's column, the others have moved from where training saw them.
        if len(inputs) == width and not request.labelled and inputs != self._header:
            self._header = inputs
            self.add_note(f"The columns are taken in the model's order: {', '.join(inputs[:10])}.")

    def _batches(self) -> Iterator[Batch]:
        block: list[Row] = []
        for block in self._in_blocks(itertools.dropwhile(self._is_above_data, self._records())):
            yield self._batch(block)
        if block and _is_total(block[-1][1]) and self._first_total() == block[-1][0]:
            raise InputError(f"{self.where(block[-1][0])} looks like a row of totals. Remove it.")

    def _is_above_data(self, record: Row) -> bool:
        if record[0] < self._header_line:
            self.counts["Rows above the header are skipped"] += 1
        return record[0] <= self._header_line

    def _first_total(self) -> int:
        """Reads again, up to the first row that starts with "total". If several rows do, it is an
        ordinary value."""
        counts, rows = self.counts.copy(), self._records()
        first = next(n for n, cells, _ in rows if n > self._header_line and _is_total(cells))
        self.counts = counts
        return first

    def _batch(self, block: list[Row]) -> Batch:
        lines, rows = ([*map(operator.itemgetter(field), block)] for field in (0, 1))
        faults, header, width = self._faults(rows), self._header, len(self._header)
        if self._header_line and header in rows and not _is_all_numbers(header):
            repeats = (index for index, row in enumerate(rows) if row == header)
            faults |= dict.fromkeys(repeats, "the row repeats the header. Remove it.")
        if min(map(len, rows)) < width:
            rows = [padded(row, width) for row in rows]
        cell_of = {name: operator.itemgetter(place) for place, name in enumerate(header)}
        return Batch(lines, lambda name: self._column([*map(cell_of[name], rows)]), faults)


def padded(cells: Sequence[Any], width: int) -> Sequence[Any]:
    return cells if len(cells) >= width else [*cells, *[None] * (width - len(cells))]


def _is_total(cells: Sequence[Any]) -> bool:
    first = next(filter(None, cells), None)
    return isinstance(first, str) and first.casefold().rstrip(":") in _TOTALS


def _locate_header(sample: Sequence[Record], request: Request) -> tuple[Record, bool]:
    """Returns the header and True, or the table's first row and False if it has no header.

    The header is the first row that names the requested columns and is not data. Titles above it
    fill at most half of the table's width.
    """
    # Empty columns around the table are no part of it.
    filled = {index for row in sample for index, cell in enumerate(row.cells) if cell}
    width = max(len(filled & set(range(common_width([row.cells for row in sample])[0]))), 1)
    wide = [row for row in sample if 2 * sum(map(bool, row.cells)) > width] or list(sample)
    wanted = request.columns
    for row in [*wide, *sample]:
        names = [cell for cell in row.cells if canonical(cell) in wanted]
        if not wanted <= set(map(canonical, names)):
            continue
        if request.labelled and not request.label:
            names += [cell for cell in row.cells if is_label(cell, request)]
        others = [other.cells for other in wide if other.cells != row.cells]
        if not _is_data(row.cells, others) and (names or row is wide[0]):
            return row, True
        # Years or wavelengths may name columns too. They then look like data.
        if row is wide[0] and names and not any(_is_value(n, row.cells, others) for n in names):
            return row, True
    first = wide[0].cells
    others = [row.cells for row in wide if row.cells != first]  # a header may be repeated
    return wide[0], not _is_data(first, others or [row.cells for row in wide[1:]])


def common_width(rows: Sequence[Sequence[object]]) -> tuple[int, int]:
    """Returns the commonest number of cells, and how many rows have it."""
    widths = collections.Counter(len(cells) for cells in rows if cells)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _is_all_numbers(cells: Sequence[str]) -> bool:
    return all(_NUMERIC.fullmatch(cell) for cell in cells if cell)


def _is_data(cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Tests whether a row's cells are like the other cells of their columns."""
    votes = 0
    for position, cell in enumerate(cells):
        if _COLUMNS_EXAMINED <= position < len(cells) - _COLUMNS_EXAMINED:
            continue
        column = [text for text in _column(others, position) if text.lower() not in MISSING_NUMBER]
        if not column or cell.lower() in MISSING_NUMBER:
            continue
        numeric = 2 * sum(bool(_NUMERIC.fullmatch(value)) for value in column) > len(column)
        if cell in column or (numeric and _NUMERIC.fullmatch(cell)):
            votes += 1
        elif numeric:
            return False  # a word above numbers is a name
        elif 2 * len(set(column)) <= len(column):
            votes -= 1  # a new word among a few categories probably is
    return votes > 0


def _is_value(name: str, cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Tests whether a requested name is in this row by chance, as a class or a small number."""
    if name.isdecimal() and len(name) < 6:
        numbers = [cell for cell in cells if _NUMERIC.fullmatch(cell)]
        counting = [[str(start + step) for step in range(len(numbers))] for start in (0, 1)]
        if len(numbers) > 1 and numbers in counting:  # as pandas names columns by default
            return False
        if int(name) <= len(cells):
            return True
    return name in _column(others, cells.index(name))


def _column(rows: Sequence[Sequence[str]], position: int) -> list[str]:
    return [cells[position] for cells in rows if position < len(cells)]


class DelimitedSource(GridSource):
    def __init__(self, path: Path, request: Request) -> None:
        self.path = path
        self._encoding, self.notes = choose_encoding(path, request.options.encoding)
        samples = {separator: self._sample(separator) for separator in _SEPARATORS}
        self.separator = max(samples, key=lambda separator: _regularity(samples[separator]))
        # If the sample is empty, read again so that the cause is raised.
        sample = samples[self.separator] or [
            Record(*r) for r in itertools.islice(self._records(), 1)
        ]
        self._find_header(sample, request)

    def _column(self, cells: Sequence[Any]) -> pa.Array:
        return pa.array(cells, pa.string())

    def _faults(self, rows: Sequence[Sequence[str]]) -> dict[int, str]:
        width = len(self._header)
        odd = [index for index, cells in enumerate(rows) if len(cells) != width]
        return {index: fault for index in odd if (fault := self._fault(rows[index]))}

    def _fault(self, cells: Sequence[str]) -> str | None:
        width = len(self._header)
        if not cells:
            return "the row has text after a closing quote. Double each quote inside a cell."
        if len(cells) < width or any(cells[width:]):
            return (
                f"the row has {len(cells)} cells, and the table has {width} columns. Remove or "
                f"complete it, and quote any cell that holds {self.separator!r}."
            )
        return None

    def _sample(self, separator: str) -> list[Record]:
        sample: list[Record] = []
        too_wide = 2 * MAX_COLUMNS  # even with a spreadsheet's empty columns
        # An error means a wrong separator, or will be raised again when the rows are read.
        with contextlib.suppress(InputError):
            for record in itertools.islice(self._records(separator), SAMPLE_ROWS):
                sample.append(Record(*record))
                if len(sample[-1].cells) > too_wide:
                    break
        if sample and len(sample[-1].cells) > too_wide:
            check_column_limit(self, len(sample[-1].cells))
        return sample

    def _records(self, separator: str | None = None) -> Iterator[Row]:
        spaced = [place for place, name in enumerate(self._header) if name in self._verbatim]
        for line, raw, size in self._split(separator or self.separator):
            cells = tuple(map(str.strip, raw or ()))
            if raw and spaced and any(cells) and cells != self._header:
                cells = tuple(raw[n] if n in spaced else cell for n, cell in enumerate(cells))
            if raw is None or any(cells):
                yield line, cells, size
            elif line > self._header_line:
                self.counts[EMPTY_ROWS] += 1

    def _split(self, separator: str) -> Iterator[tuple[int, list[str] | None, int]]:
        """Yields each record's first line, its cells (None for bad quotes) and its size."""
        taken: list[str] = []  # the lines of the current record
        earlier: collections.deque[list[str]] = collections.deque(maxlen=SAMPLE_ROWS)

        def lines() -> Iterator[str]:
            for line in text_lines(self.path, self._encoding):
                taken.append(line)
                yield line

        reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
        while True:
            taken.clear()
            first, cells, error = reader.line_num + 1, None, None
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as caught:
                error = caught
            if error or len(taken) > 1:
                widths = {line.count(separator) + 1 for line in taken if line.strip()}
                whole_rows = len(widths) == 1 and 1 not in widths
                whole_rows &= cells is None or len(cells) in widths
                if whole_rows and separator == "\t":  # TSV is often written with no quoting at all
                    self.counts["Rows with unpaired quotes are read as they stand"] += len(taken)
                    yield from ((n, s.split("\t"), len(s)) for n, s in enumerate(taken, first))
                    continue
                if error and (len(taken) > 1 or "expected after" not in str(error)):
                    raise self._unreadable(first, error)
                # While the separator is being chosen, a wrong one may make any lines look alike.
                if cells and self._header and _are_rows(taken, separator, cells, earlier):
                    raise InputError(
                        f"{self.where(first)} opens a quote that ends only in line "
                        f"{reader.line_num}, and the lines between look like rows. Remove the two "
                        "quotes, or put their cells in quotes and double each quote inside."
                    )
            if cells:
                earlier.append(cells)
            yield first, cells, len("".join(taken))

    def _unreadable(self, line: int, error: Exception) -> InputError:
        if "field limit" in str(error):
            return InputError(
                f"{self.where(line)} has a cell of over {MAX_CELL_CHARACTERS:,} "
                "characters, which is the limit. Look for an unclosed quote there, or shorten it."
            )
        return InputError(
            f"{self.where(line)} can't be read as CSV ({error}). Look for an unclosed quote there."
        )


def _are_rows(
    lines: list[str], separator: str, joined: list[str], earlier: Iterable[list[str]]
) -> bool:
    """Tests whether the `lines` of one record are really rows, which stray quotes have `joined`.

    Most must have the table's width, and fit the columns that hold numbers or a few categories.
    """
    rows = [line.strip().split(separator) for line in lines if line.strip()]
    whole = [row for row in rows if len(row) == len(joined) > 1]
    if len(whole) < max(0.8 * len(rows), 2):
        return False
    known = [row for row in earlier if len(row) == len(joined)]
    fits = []
    for place, cell in enumerate(joined):
        if "\n" in cell or "\r" in cell:
            continue
        values = {cell.strip(), *(row[place].strip() for row in known)}
        cells = [row[place].strip() for row in whole]
        if _NUMERIC.fullmatch(cell.strip()):
            fits += [bool(_NUMERIC.fullmatch(text)) or text in values for text in cells]
        elif 2 * len(values) <= len(known):
            fits += [text in values for text in cells]
    return sum(fits) > 0.8 * len(fits) if fits else len(whole) > 2


def _regularity(sample: list[Record]) -> tuple[bool, int, int]:
    """Ranks a separator: it should give several columns, and most rows the same number."""
    width, records = common_width([record.cells for record in sample])
    return width > 1, records, width
