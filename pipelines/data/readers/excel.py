"""Streams a sheet of an `.xlsx` workbook. Formulas give their saved values, and are never run."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import openpyxl

from keras_models.base.errors import InputError, check_choice
from pipelines.data.readers.compression import open_zip
from pipelines.data.readers.grid import SAMPLE_ROWS, GridSource, Record, padded
from pipelines.data.readers.source import Request, canonical

_LAST_ROW = 2**20  # of Excel's grid


class ExcelSource(GridSource):
    unit = "row"

    def __init__(self, path: Path, request: Request) -> None:
        self.path = path
        with self._workbook() as book:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            if request.options.sheet:
                names = [sheet.title for sheet in book.worksheets]
                sheets = [book[check_choice(f"sheet of {path}:", request.options.sheet, names)]]
            samples = {s.title: list(itertools.islice(self._rows(s), SAMPLE_ROWS)) for s in sheets}
            self._sheet = max(samples, key=lambda name: _sheet_score(samples[name], request))
        if sum(map(bool, samples.values())) > 1:
            self.notes = [f"The sheet {self._sheet!r} is read. --sheet chooses another."]
        sample = samples[self._sheet]
        width = max((len(cells) for _, cells, _ in sample), default=0)
        whole = [(line, padded(cells, width), 0) for line, cells, _ in sample]
        self._find_header(whole, request)

    def where(self, line: int) -> str:
        return f"{self.path}, sheet {self._sheet!r}, row {line}"

    def _fault(self, cells: Sequence[Any]) -> None:
        """Accepts any width: cells can't shift in a sheet, so extra ones are comments."""

    def _records(self) -> Iterator[Record]:
        with self._workbook() as book:
            yield from self._rows(book[self._sheet])

    def _rows(self, sheet: Any) -> Iterator[Record]:
        sheet.reset_dimensions()  # some programs write wrong ones
        rows = itertools.islice(sheet.iter_rows(values_only=True), _LAST_ROW)
        for line, row in enumerate(rows, 1):
            cells = [(cell.strip() or None) if isinstance(cell, str) else cell for cell in row]
            if cells.count(None) < len(cells):
                yield line, cells, sum(len(cell) for cell in cells if isinstance(cell, str))

    @contextlib.contextmanager
    def _workbook(self) -> Iterator[Any]:
        try:
            with open_zip(self.path) as (file, _):
                with warnings.catch_warnings(action="ignore"):
                    book = openpyxl.load_workbook(
                        file, read_only=True, data_only=True, keep_links=False
                    )
                yield book
        except (InputError, PermissionError, MemoryError):
            raise
        except Exception:  # openpyxl raises errors of many kinds
            raise InputError(
                f"{self.path} is not a whole Excel workbook. Save it again as .xlsx or as CSV."
            ) from None


def _sheet_score(sample: list[Record], request: Request) -> tuple[int, bool, bool]:
    """Ranks a sheet by the requested columns that it names, then by looking like a table."""
    texts = {canonical(cell) for _, cells, _ in sample for cell in cells if isinstance(cell, str)}
    wide = sum(len(cells) - cells.count(None) > 1 for _, cells, _ in sample)
    return len(request.columns & texts), wide > 1, bool(sample)
