"""CSV as people save it: any usual separator and encoding, titles above the header, empty rows."""

import codecs
import collections
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from keras_models.options import InputError, choose
from pipelines.data.readers.source import (
    CLIENT,
    LABEL,
    LINE,
    MOST_COLUMNS,
    Request,
    Source,
    canonical,
    input_names,
)

_SEPARATORS = ",;\t|"
_USUAL_LABELS = ("label", "target", "class", "y")
_TOTALS = ("total", "totals", "grand total", "sum")
_SAMPLE_ROWS = 100
_BLOCK_CELLS = 250_000
_LONGEST_LINE = 2**22
Record = tuple[int, list[str]]  # the line that it starts on, and its cells


class DelimitedSource(Source):
    def __init__(self, path: Path, request: Request) -> None:
        self.path = path
        self._encoding = _encoding_of(path)
        self.separator = max(_SEPARATORS, key=lambda one: _regularity(self._sample(one)))
        sample = self._sample(self.separator) or list(itertools.islice(self._records(","), 1))
        if not sample:
            raise InputError(f"{path} is empty. Pass a file with a header line and rows.")
        self._header_line, self._header = _header(sample, request)
        self._positions = self._locate(request)

    def blocks(self) -> Iterator[pa.Table]:
        records = (row for row in self._records(self.separator) if row[0] > self._header_line)
        self.empty_rows, totals, last = 0, [], 0
        while block := list(itertools.islice(records, max(64, _BLOCK_CELLS // len(self._header)))):
            columns = list(zip(*map(self._checked, block), strict=False))
            cells = {
                name: pa.array(columns[at], pa.string()) for name, at in self._positions.items()
            }
            yield pa.table({**cells, LINE: pa.array([line for line, _ in block], pa.int64())})
            totals += [line for line, row in block if _is_total(row)][:2]
            last = block[-1][0]
        if totals == [last]:  # more than one, and "total" is an ordinary value
            raise InputError(f"{self.where(last)} looks like a row of totals. Remove it.")

    def _checked(self, record: Record) -> list[str]:
        line, cells = record
        width = len(self._header)
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{self.where(line)} has {len(cells)} cells, and the header has {width}. Remove "
                f"the line or complete it, and quote any cell that holds {self.separator!r}."
            )
        for role, what in ((LABEL, "label"), (CLIENT, "client")):
            if role in self._positions and not cells[self._positions[role]]:
                raise InputError(
                    f"{self.where(line)} has no {what} in the column "
                    f"{self._header[self._positions[role]]!r}. Fill it in, or remove the line."
                )
        return cells

    def _locate(self, request: Request) -> dict[str, int]:
        """Each block column's position in a record."""
        named = [name for name in self._header if name]
        if len(named) > MOST_COLUMNS:
            raise InputError(
                f"{self.path} has {len(named):,} columns. The limit is {MOST_COLUMNS:,}."
            )
        index = {canonical(name): at for at, name in enumerate(self._header) if name}
        if len(index) < len(named):
            twice = next(n for at, n in enumerate(self._header) if n and index[canonical(n)] != at)
            raise InputError(
                f"{self.where(self._header_line)} names two columns {twice!r}. Rename one, or add "
                "a header line if this is not one."
            )

        def find(name: str) -> int:
            if canonical(name) not in index:
                choose(f"column of {self.path}:", name, named)
            return index[canonical(name)]

        positions = {}
        if request.client and (not request.client_optional or canonical(request.client) in index):
            positions[CLIENT], self.has_clients = find(request.client), True
        if request.labelled:
            label = request.label or next((name for name in _USUAL_LABELS if name in index), None)
            if label is None:
                raise InputError(
                    f"Say which column of {self.path} to predict, with --label. "
                    f"Its columns are: {', '.join(named[:30])}."
                )
            positions[LABEL] = find(label)
            self.label = self._header[positions[LABEL]]
            if positions[LABEL] == positions.get(CLIENT):
                raise InputError(f"{self.label!r} can't be both --label and --client_column.")
        taken = {*positions.values(), *map(find, request.drop)}
        others = [name for at, name in enumerate(self._header) if name and at not in taken]
        self.inputs = request.inputs or input_names(others)
        if not self.inputs:
            raise InputError(f"{self.path} has no column to learn from. Add one beside the label.")
        if len(named) < len(self._header):
            self.notes = ["Columns without a name, such as a saved index, are left out."]
        return {**positions, **{name: find(column) for column, name in self.inputs.items()}}

    def _sample(self, separator: str) -> list[Record]:
        sample: list[Record] = []
        try:
            for record in itertools.islice(self._records(separator), _SAMPLE_ROWS):
                sample.append(record)
        except InputError:
            pass  # the wrong separator, or a fault that reading the rows will report
        return sample

    def _records(self, separator: str) -> Iterator[Record]:
        line = 1
        with self.path.open(encoding=self._encoding, newline="") as file:
            lines = iter(lambda: file.readline(_LONGEST_LINE), "")
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                for row in reader:
                    cells = [cell.strip() for cell in row]
                    if any(cells):
                        yield line, cells
                    elif cells:
                        self.empty_rows += 1
                    line = reader.line_num + 1
            except (csv.Error, UnicodeError) as error:
                raise InputError(
                    f"{self.where(line)} can't be read as CSV ({error}). Look for an unclosed "
                    "quote there, and save the file as UTF-8."
                ) from None


def _is_total(cells: list[str]) -> bool:
    return next(filter(None, cells)).casefold().rstrip(":") in _TOTALS


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in start:
            for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
                if 2 * high_bytes.count(0) > len(high_bytes):
                    return encoding
            raise InputError(f"{path} has NUL bytes. Pass a text CSV, or a file that ends in .npz.")
        file.seek(0)
        try:
            collections.deque(codecs.iterdecode(iter(lambda: file.read(2**20), b""), "utf-8"), 0)
        except UnicodeDecodeError:
            return "cp1252"  # what Excel writes in western locales
        return "utf-8-sig"


def _usual_width(sample: list[Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many records have it."""
    widths = collections.Counter(len(cells) for _, cells in sample)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _regularity(sample: list[Record]) -> tuple[bool, int, int]:
    width, records = _usual_width(sample)
    return width > 1, records, width


def _header(sample: list[Record], request: Request) -> Record:
    """The first record that is as wide as the table and mostly filled, and so not a title."""
    width = max(_usual_width(sample)[0], 1)
    wanted = {canonical(n) for n in (request.label, request.client, *(request.inputs or ())) if n}
    wide = [row for row in sample if 2 * sum(map(bool, row[1])) > width] or sample
    naming = [row for row in sample if wanted and wanted <= set(map(canonical, row[1]))]
    line, cells = next((row for row in naming if row in wide), (naming or wide)[0])
    while not cells[-1]:
        cells = cells[:-1]
    return line, cells
