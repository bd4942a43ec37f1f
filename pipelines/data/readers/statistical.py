"""Reads the files of SPSS, Stata and SAS, with their value labels and declared missing values."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipelines.data.readers.files import open_plain, reporting_damage
from pipelines.data.readers.source import Request, canonical
from pipelines.data.readers.table import Batch, TableSource

_CELLS_AT_ONCE = 2**23  # each read starts at the file's first row, so reads are few and large


@dataclasses.dataclass(frozen=True)
class Format:
    program: str
    function: str  # of pyreadstat
    signature: bytes  # a pattern for the file's first bytes


_FORMATS = [
    Format("SPSS", "read_sav", rb"\$FL[23]@"),
    Format("Stata", "read_dta", rb"<stata_dta>|[\x68\x69\x6c\x6e-\x73][\x01\x02]\x01\x00"),
    Format("SAS", "read_sas7bdat", rb"\x00{12}\xc2\xea\x81\x60"),
    Format("SAS", "read_xport", rb"HEADER RECORD\*{7}LIB"),
]


def format_of(start: bytes) -> Format | None:
    return next((known for known in _FORMATS if re.match(known.signature, start)), None)


class StatisticalSource(TableSource):
    """A column whose values all have labels is read as those labels. In any other column, such as
    a score with a label at each end, the numbers stay. A column's type, if
    the user or a model gives one, overrules that."""

    unit = "row"

    def __init__(self, path: Path, request: Request, file_format: Format) -> None:
        self.path, self._format, self._encoding = path, file_format, request.options.encoding
        names = self._read_file(metadataonly=True)[1].column_names
        self._assign_columns(names, request, {})
        self._labels = self._labels_in_use(request.kinds)
        self.categorical = [self.inputs[name] for name in self._labels if name in self.inputs]
        if self._labels:
            named = ", ".join(itertools.islice(self._labels, 10)) + ", …" * (len(self._labels) > 10)
            self.add_note(f"These columns are read as their value labels: {named}.")

    def _batches(self) -> Iterator[Batch]:
        line = 1
        for columns in self._chunks():
            for name, labels in self._labels.items():
                columns[name] = [labels.get(value, value) for value in columns[name]]
            rows = len(columns[self.columns[0]])
            for start in range(0, rows, self._block_rows):
                end = min(start + self._block_rows, rows)
                cells = {name: values[start:end] for name, values in columns.items()}
                yield Batch(range(line + start, line + end), cells.__getitem__, {})
            line += rows

    def _labels_in_use(self, kinds: Mapping[str, str]) -> dict[str, dict[Any, str]]:
        labels = self._read_file(metadataonly=True)[1].variable_value_labels
        if self._format.function == "read_sas7bdat" and self._catalog.exists():
            labels = self._labels_in_catalog()
        used = {name: set[Any]() for name in labels if canonical(name) not in kinds}
        for columns in self._chunks(list(used)) if used else ():
            for name, values in columns.items():
                used[name] |= set(values) - {None, ""}
        return {
            name: known
            for name, known in labels.items()
            if kinds.get(canonical(name)) == "category" or set() < used.get(name, set()) <= {*known}
        }

    @property
    def _catalog(self) -> Path:
        """SAS keeps value labels in a file of their own."""
        own = self.path.with_suffix(".sas7bcat")
        return own if own.exists() else self.path.with_name("formats.sas7bcat")

    def _labels_in_catalog(self) -> dict[str, dict[Any, str]]:
        catalog = _read(self._catalog, "SAS", "read_sas7bcat", encoding=self._encoding)[1]
        formats = self._read_file(metadataonly=True)[1].variable_to_label
        known = catalog.value_labels
        return {name: known[title] for name, title in formats.items() if title in known}

    def _chunks(self, names: list[str] | None = None) -> Iterator[dict[str, list[Any]]]:
        step = max(_CELLS_AT_ONCE // len(names or self.columns), 1)
        for offset in itertools.count(0, step):
            columns = self._read_file(usecols=names, row_offset=offset, row_limit=step)[0]
            if rows := len(next(iter(columns.values()), ())):
                yield columns
            if rows < step:
                return

    def _read_file(self, **options: Any) -> tuple[dict[str, list[Any]], Any]:
        program, function = self._format.program, self._format.function
        return _read(self.path, program, function, encoding=self._encoding, **options)


def _read(path: Path, program: str, function: str, **options: Any) -> Any:
    import pyreadstat  # slow to import

    damaged = f"{path} is not a whole {program} file. Copy it again, or pass its --encoding."
    with reporting_damage(damaged), open_plain(path) as file:
        return getattr(pyreadstat, function)(file, output_format="dict", **options)
