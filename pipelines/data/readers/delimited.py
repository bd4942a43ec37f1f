"""Reads CSV and TSV files, and detects their separator."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from keras_models.base.errors import InputError
from pipelines.data.limits import MAX_CELL_CHARACTERS, MAX_COLUMNS
from pipelines.data.readers.grid import EMPTY_ROWS, SAMPLE_ROWS, GridSource, Record, common_width
from pipelines.data.readers.source import Request
from pipelines.data.readers.table import check_column_limit
from pipelines.data.readers.text import choose_encoding, text_lines

_SEPARATORS = ",;\t|"
_JOINED_ROWS = "Warning: quotes join lines that look like whole rows"


class DelimitedSource(GridSource):
    def __init__(self, path: Path, request: Request) -> None:
        self.path = path
        self._encoding, self.notes = choose_encoding(path, request.options.encoding)
        samples = {separator: self._sample(separator) for separator in _SEPARATORS}
        self.separator = max(samples, key=lambda separator: _regularity(samples[separator]))
        # If the sample is empty, read again so that the cause is raised.
        sample = samples[self.separator] or list(itertools.islice(self._records(), 1))
        self._find_header(sample, request)

    def _column(self, cells: Sequence[Any]) -> pa.Array:
        return pa.array(cells, pa.string())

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
                sample.append(record)
                if len(record.cells) > too_wide:
                    break
        if sample and len(sample[-1].cells) > too_wide:
            check_column_limit(self, len(sample[-1].cells))
        return sample

    def _records(self, separator: str | None = None) -> Iterator[Record]:
        for line, raw, size in self._split(separator or self.separator):
            cells = tuple(map(str.strip, raw or ()))
            if raw is None or any(cells):
                yield Record(line, cells, size)
            elif line > self._header_line:
                self.counts[EMPTY_ROWS] += 1

    def _split(self, separator: str) -> Iterator[tuple[int, list[str] | None, int]]:
        """Yields each record's first line, its cells (None for bad quotes) and its size."""
        taken: list[str] = []  # the lines of the current record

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
                if whole_rows and cells:
                    self.counts[_JOINED_ROWS] += len(taken)
            yield first, cells, sum(map(len, taken))

    def _unreadable(self, line: int, error: Exception) -> InputError:
        if "field limit" in str(error):
            return InputError(
                f"{self.where(line)} has a cell of over {MAX_CELL_CHARACTERS:,} "
                "characters, which is the limit. Look for an unclosed quote there, or shorten it."
            )
        return InputError(
            f"{self.where(line)} can't be read as CSV ({error}). Look for an unclosed quote there."
        )


def _regularity(sample: list[Record]) -> tuple[bool, int, int]:
    """Ranks a separator: it should give several columns, and most rows the same number."""
    width, records = common_width([cells for _, cells, _ in sample])
    return width > 1, records, width
