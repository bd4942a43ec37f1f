"""Reads CSV and TSV files, and detects their separator."""

import codecs
import collections
import contextlib
import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from keras_models.base.errors import InputError
from pipelines.data.limits import MAX_CELL_CHARACTERS, MAX_COLUMNS, MAX_LINE_CHARACTERS
from pipelines.data.readers.compression import open_plain
from pipelines.data.readers.grid import SAMPLE_ROWS, GridSource, Record, common_width
from pipelines.data.readers.source import Request
from pipelines.data.readers.table import check_column_limit

_SEPARATORS = ",;\t|"


class DelimitedSource(GridSource):
    def __init__(self, path: Path, request: Request) -> None:
        self.path = path
        self._encoding = encoding_of(path)
        self._characters = 0  # read so far
        samples = {separator: self._sample(separator) for separator in _SEPARATORS}
        self.separator = max(samples, key=lambda one: _regularity(samples[one]))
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
                f"the row has {len(cells)} cells, and the header has {width}. Remove or complete "
                f"it, and quote any cell that holds {self.separator!r}."
            )
        return None

    def _sample(self, separator: str) -> list[Record]:
        sample: list[Record] = []
        too_wide = 2 * MAX_COLUMNS  # even with a spreadsheet's empty columns
        # An error means a wrong separator, or will be raised again when the rows are read.
        with contextlib.suppress(InputError):
            for record in itertools.islice(self._records(separator), SAMPLE_ROWS):
                sample.append(record)
                if len(record[1]) > too_wide:
                    break
        if sample and len(sample[-1][1]) > too_wide:
            check_column_limit(self, len(sample[-1][1]))
        return sample

    def _records(self, separator: str | None = None) -> Iterator[Record]:
        with open_plain(self.path) as file:
            lines = self._lines(io.TextIOWrapper(file, self._encoding, newline=""))
            reader = csv.reader(
                lines, delimiter=separator or self.separator, skipinitialspace=True, strict=True
            )
            while True:
                line, start = reader.line_num + 1, self._characters
                try:
                    cells = tuple(map(str.strip, next(reader)))
                except StopIteration:
                    return
                except (csv.Error, UnicodeError) as error:
                    if reader.line_num != line or "expected after" not in str(error):
                        raise self._unreadable(line, error) from None
                    yield line, (), 0
                    continue
                if any(cells):
                    yield line, cells, self._characters - start
                elif cells:
                    self.counts["Empty rows are skipped"] += 1

    def _lines(self, file: IO[str]) -> Iterator[str]:
        while line := file.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise csv.Error(
                    f"a line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
                )
            self._characters += len(line)
            yield line

    def _unreadable(self, line: int, error: Exception) -> InputError:
        if "field limit" in str(error):
            return InputError(
                f"{self.where(line)} has a cell of over {MAX_CELL_CHARACTERS:,} "
                "characters, which is the limit. Look for an unclosed quote there, or shorten it."
            )
        return InputError(
            f"{self.where(line)} can't be read as CSV ({error}). Look for an unclosed quote there, "
            "and save the file as UTF-8."
        )


def encoding_of(path: Path) -> str:
    with open_plain(path) as file:
        start = file.read(4096)
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in start:
            for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
                if 2 * high_bytes.count(0) > len(high_bytes):
                    return encoding
            raise InputError(
                f"{path} has NUL bytes, and is in no format that fedweave reads. See `fedweave "
                "partition --help` for those."
            )
        file.seek(0)
        try:
            collections.deque(codecs.iterdecode(iter(lambda: file.read(2**20), b""), "utf-8"), 0)
        except UnicodeDecodeError:
            return "cp1252"  # what Excel writes in western locales
        return "utf-8-sig"


def _regularity(sample: list[Record]) -> tuple[bool, int, int]:
    width, records = common_width(sample)
    return width > 1, records, width
