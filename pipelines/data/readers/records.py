"""Reads records that name their own fields: JSON Lines, and ARFF with dense or sparse rows."""

import abc
import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_models.base.errors import InputError
from pipelines.data.readers import pictures
from pipelines.data.readers.cells import flattened, text_of
from pipelines.data.readers.files import choose_encoding, text_lines
from pipelines.data.readers.source import Request, canonical
from pipelines.data.readers.table import Batch, Record, TableSource, check_column_limit, is_label

_SAMPLE_RECORDS, _SAMPLE_BYTES = 10_000, 2**24
_NO_OBJECT = "the line is not a whole JSON object. Write one object a line, with no list around."
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_VALUE = re.compile(rf"""((?:{_QUOTED}|[^,'"%]++)*+)(,|%.*|$)""")  # and what ends it
_SPACED_VALUE = re.compile(rf"{_QUOTED}|\S+")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class RecordSource(TableSource):
    """A subclass yields `_records`. A field that a record lacks is a missing value."""

    _reads_all_fields = False

    @abc.abstractmethod
    def _records(self) -> Iterator[Record]: ...

    def _find_fields(self, request: Request) -> None:
        """Takes the fields of the first records as the table's columns."""
        fields: dict[str, list[bytes]] = {}
        size, fault = 0, None
        shape_is_known = len(request.image_size) == 3  # as for all shards but the first
        for record in itertools.islice(self._records(), 10 if shape_is_known else _SAMPLE_RECORDS):
            for name, value in record.cells.items():
                binary = fields.setdefault(name, [])
                if isinstance(value, bytes) and len(binary) < pictures.SAMPLE:
                    binary.append(value)
            check_column_limit(self, len(fields))
            fault = fault or (record.fault and f"{self.where(record.line)}: {record.fault}")
            if (size := size + record.size) > _SAMPLE_BYTES:
                break
        if not fields:
            raise InputError(fault or f"{self.path} has no rows. Pass a file with examples in it.")
        self._assign_columns(list(fields), request, fields)
        self._reads_all_fields = "*" in request.beside or not (request.inputs or self.array_shape)

    def _batches(self) -> Iterator[Batch]:
        return map(self._batch, self._in_blocks(self._records()))

    def _batch(self, records: list[Record]) -> Batch:
        known = set(self.columns)
        for record in records if self._reads_all_fields else ():
            if late := record.cells.keys() - known:
                raise InputError(
                    f"{self.where(record.line)} has the field {min(late)!r}, which the first "
                    "records lack. Add it to the first, as a missing value, or remove it."
                )
        return Batch(
            [record.line for record in records],
            lambda name: [record.cells.get(name) for record in records],
            {row: record.fault for row, record in enumerate(records) if record.fault},
        )


class JsonLinesSource(RecordSource):
    def __init__(self, path: Path, request: Request) -> None:
        self.path, self._request = path, request
        self._encoding, self.notes = choose_encoding(path, request.options.encoding)
        self._names: dict[str, str] = {}  # a field's first spelling, by its canonical one
        self._find_fields(request)

    def _records(self) -> Iterator[Record]:
        for number, line in enumerate(text_lines(self.path, self._encoding), 1):
            if line.strip():
                yield self._record(number, line)

    def _record(self, number: int, line: str) -> Record:
        try:
            fields = json.loads(line)
            if not isinstance(fields, dict):
                return Record(number, {}, 0, _NO_OBJECT)
            for key, value in fields.items():
                if isinstance(value, list) and len(value) != 1 and is_label(key, self._request):
                    fields[key] = json.dumps(value, ensure_ascii=False)
            cells = flattened(fields)
        except (ValueError, RecursionError):
            return Record(number, {}, 0, _NO_OBJECT)
        named = {self._name(key): value for key, value in cells.items()}
        if len(named) < len(cells):
            return Record(number, {}, 0, "two keys differ only in case or spacing. Rename one.")
        return Record(number, named, len(line))

    def _name(self, key: str) -> str:
        name = canonical(key)
        return self._names.get(name) or self._names.setdefault(name, text_of(key) or "_")


class _Attribute(NamedTuple):
    name: str
    kind: str  # numeric, nominal or string, which includes dates
    zero: Any  # its value where a sparse row leaves it out


def starts_arff(start: bytes) -> bool:
    return bool(re.match(rb"(?i)(\xef\xbb\xbf)?(\s|%[^\r\n]*+)*+@relation\s", start))


class ArffSource(RecordSource):
    """Reads ARFF, the format of Weka and OpenML."""

    def __init__(self, path: Path, request: Request) -> None:
        self.path = path
        self._encoding, self.notes = choose_encoding(path, request.options.encoding)
        self._attributes: list[_Attribute] = []
        self._data_line = self._read_header()
        names = [attribute.name for attribute in self._attributes]
        needs_label = request.reads_label and not request.label
        if needs_label and not any(is_label(name, request) for name in names):
            request = dataclasses.replace(request, label=names[-1])  # as Weka does
        self._assign_columns(names, request, {})
        nominal = (attribute.name for attribute in self._attributes if attribute.kind == "nominal")
        self.categorical = [self.inputs[name] for name in nominal if name in self.inputs]

    def _lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(map(str.strip, text_lines(self.path, self._encoding)), 1):
            if line and not line.startswith("%"):
                yield number, line

    def _read_header(self) -> int:
        """Collects the attributes, and returns the line of `@data`."""
        for number, line in self._lines():
            if line.lower().startswith("@data") and self._attributes:
                return number
            if not line.lower().startswith("@relation"):
                self._attributes.append(self._attribute(number, line))
                check_column_limit(self, len(self._attributes))
        raise InputError(f"{self.path} has no @data line. Copy the whole ARFF file.")

    def _attribute(self, number: int, line: str) -> _Attribute:
        if match := _ATTRIBUTE.fullmatch(line):
            name, kind = _unquote(match[1]), match[2]
            if kind.startswith("{") and (values := _split(kind[1:].rpartition("}")[0])):
                return _Attribute(name, "nominal", _unquote(values[0]))
            if kind.lower().startswith(("numeric", "real", "integer")):
                return _Attribute(name, "numeric", 0.0)
            if kind.lower().startswith(("string", "date")):
                return _Attribute(name, "string", None)
        raise InputError(
            f"{self.where(number)} is not an ARFF attribute that fedweave reads. Write @attribute "
            "NAME, and then numeric, string, date or a list such as {a,b}."
        )

    def _records(self) -> Iterator[Record]:
        for number, line in self._lines():
            if number <= self._data_line:
                continue
            if (values := self._row(line)) is None:
                fault = f"the row is not one value for each of the {len(self.columns)} attributes."
                yield Record(number, {}, 0, f"{fault} Mend it, and leave out any weight.")
            else:
                yield Record(number, dict(zip(self.columns, values, strict=True)), len(line))

    def _row(self, line: str) -> list[Any] | None:
        """Parses a dense or a sparse row, or returns None if it is malformed."""
        attributes = self._attributes
        if not line.startswith("{"):
            cells = _split(line)
            if len(cells) != len(attributes):  # Weka also takes tabs or spaces between values
                cells = _SPACED_VALUE.findall(line) if len(cells) == 1 else cells
            return list(map(_value, cells, attributes)) if len(cells) == len(attributes) else None
        inner, closed, _ = line[1:].rpartition("}")
        row, pairs = [attribute.zero for attribute in attributes], _split(inner)
        for pair in filter(None, pairs):
            match = re.fullmatch(r"([0-9]{1,9})\s+([^{}]+|['\"].*)", pair)
            if not match or (index := int(match[1])) >= len(row):
                return None
            row[index] = _value(match[2], attributes[index])
        return row if closed and pairs else None


def _split(line: str) -> list[str]:
    """Splits at the commas outside quotes. Returns nothing if a quote is left open."""
    cells, position = [], 0
    while match := _VALUE.match(line, position):
        cells.append(match[1].strip())
        if match[2] != ",":
            return cells
        position = match.end()
    return []


def _unquote(cell: str) -> str:
    if not cell.startswith(("'", '"')):
        return cell
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), cell[1:-1])


def _value(cell: str, attribute: _Attribute) -> Any:
    if cell == "?":
        return None
    if attribute.kind == "numeric":
        with contextlib.suppress(ValueError):
            return float(cell)  # as text, 3.085 might have a thousands mark
    return _unquote(cell)
