"""Streams a sheet of an `.xlsx` workbook. Formulas give their saved values, and are never run."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any
from xml.parsers import expat

from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries
from openpyxl.worksheet._read_only import ReadOnlyWorksheet

from keras_models.base.errors import check_choice
from pipelines.data.readers.files import open_zip, reporting_damage
from pipelines.data.readers.grid import EMPTY_ROWS, SAMPLE_ROWS, GridSource, padded
from pipelines.data.readers.source import Request, canonical
from pipelines.data.readers.table import Record, Row

_LAST_ROW = 2**20  # of Excel's grid
_UNSAVED = "#UNSAVED"  # stands for a formula that was never calculated
Merged = tuple[range, int]  # a merged range's columns, and its last row


class ExcelSource(GridSource):
    unit = "row"
    has_percent_format = True

    def __init__(self, path: Path, request: Request) -> None:
        self.path = path
        self._merged: dict[int, list[Merged]] = {}  # by their first row
        self._unsaved: dict[int, list[int]] = {}  # the columns of uncalculated formulas, by row
        with self._workbook() as book:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            if request.options.sheet:
                names = [sheet.title for sheet in book.worksheets]
                sheets = [book[check_choice(f"sheet of {path}:", request.options.sheet, names)]]
            samples = {s.title: list(itertools.islice(self._rows(s), SAMPLE_ROWS)) for s in sheets}
            self._sheet = max(samples, key=lambda name: _sheet_score(samples[name], request))
            self._read_layout(book[self._sheet])
            sample = list(itertools.islice(self._rows(book[self._sheet]), SAMPLE_ROWS))
        if sum(map(bool, samples.values())) > 1:
            self.add_note(f"The sheet {self._sheet!r} is read. --sheet chooses another.")
        width = max((len(row.cells) for row in sample), default=0)
        whole = [Record(row.line, padded(row.cells, width)) for row in sample]
        self._find_header(whole, request)

    def where(self, line: int) -> str:
        return f"{self.path}, sheet {self._sheet!r}, row {line}"

    def _faults(self, rows: Sequence[Sequence[Any]]) -> dict[int, str]:
        """Accepts any width: cells can't shift in a sheet, so extra ones are comments."""
        faults, used = dict[int, str](), {*self._read.values(), *self.label_columns}
        for index, cells in enumerate(rows if self._unsaved else ()):
            for name, cell in zip(self._header, cells, strict=False):
                if cell == _UNSAVED and name in used and index not in faults:
                    faults[index] = (
                        f"the formula in the column {name!r} has no saved value. Open the workbook "
                        "in a spreadsheet program, and save it again."
                    )
        return faults

    def _records(self) -> Iterator[Row]:
        with self._workbook() as book:
            yield from (record[:3] for record in self._rows(book[self._sheet]))

    def _rows(self, sheet: ReadOnlyWorksheet) -> Iterator[Record]:
        """Yields the rows that are not empty. Each cell of a merged range gets its value."""
        sheet.reset_dimensions()  # some programs write wrong ones
        merged: list[tuple[range, int, Any]] = []  # the ranges that reach this row, with values
        previous = 0
        for line, row in enumerate(itertools.islice(sheet.iter_rows(), _LAST_ROW), 1):
            values = dict(enumerate(map(_value, row)))
            values |= dict.fromkeys(self._unsaved.get(line, ()), _UNSAVED)
            merged = [(columns, last, value) for columns, last, value in merged if last >= line]
            # A title is merged across columns too, and must not be taken for a header.
            in_table = bool(self._header) and line > self._header_line
            for columns, last in self._merged.get(line, ()):
                if in_table or len(columns) == 1:
                    merged.append((columns, last, values.get(columns[0])))
            if all(value is None for value in values.values()):
                continue
            for columns, _, value in merged:
                values |= dict.fromkeys(columns, value)
            if in_table and line > previous + 1:
                self.counts[EMPTY_ROWS] += line - previous - 1
            cells, previous = tuple(map(values.get, range(max(values) + 1))), line
            yield Record(line, cells, sum(len(cell) for cell in cells if isinstance(cell, str)))

    @contextlib.contextmanager
    def _workbook(self) -> Iterator[Any]:
        damaged = f"{self.path} is not a whole Excel workbook. Save it again as .xlsx or as CSV."
        with reporting_damage(damaged), open_zip(self.path) as (file, _):
            with warnings.catch_warnings(action="ignore"):
                book = load_workbook(file, read_only=True, data_only=True, keep_links=False)
            yield book

    def _read_layout(self, sheet: ReadOnlyWorksheet) -> None:
        """Scans the sheet's XML for what openpyxl leaves out when it streams values."""
        cell: dict[str, str] = {}  # the current cell's attributes, and the tags inside it

        def start(tag: str, attributes: dict[str, str]) -> None:
            nonlocal cell
            tag = tag.rpartition(":")[2]
            if tag == "c":
                cell = attributes
            elif tag == "mergeCell":
                left, top, right, bottom = range_boundaries(attributes["ref"])
                self._merged.setdefault(top, []).append((range(left - 1, right), bottom))
            elif tag in ("f", "v"):
                cell[f"<{tag}>"] = ""

        def text(content: str) -> None:
            if "<v>" in cell:
                cell["<v>"] += content.strip()

        def end(tag: str) -> None:
            # A formula of type "str" may have saved an empty text.
            unsaved = "<f>" in cell and not cell.get("<v>") and cell.get("t", "n") == "n"
            if unsaved and tag.rpartition(":")[2] == "c" and "r" in cell:
                row, column = coordinate_to_tuple(cell["r"])
                self._unsaved.setdefault(row, []).append(column - 1)

        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.CharacterDataHandler = text
        with sheet._get_source() as xml:  # openpyxl has no public way to a sheet's XML
            parser.ParseFile(xml)


def _sheet_score(sample: list[Record], request: Request) -> tuple[int, bool, bool]:
    """Ranks a sheet by the requested columns that it names, then by looking like a table."""
    texts = {canonical(cell) for row in sample for cell in row.cells if isinstance(cell, str)}
    wide = sum(len(row.cells) - row.cells.count(None) > 1 for row in sample)
    return len(request.columns & texts), wide > 1, bool(sample)


def _value(cell: ReadOnlyCell) -> Any:
    """Returns a cell's value. A percentage is text, such as `80%`, as it would be in CSV."""
    value = cell.value
    if isinstance(value, str):
        return value.strip() or None
    if type(value) in (int, float) and cell.has_style and _is_percent(cell.number_format):
        return f"{Decimal(repr(value)).scaleb(2):f}%"
    return value


@functools.lru_cache
def _is_percent(number_format: str) -> bool:
    return "%" in re.sub(r'"[^"]*"|[\\_].', "", number_format)  # a quoted % does not scale
