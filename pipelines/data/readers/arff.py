"""Reads ARFF, the format of Weka and OpenML, with dense or sparse rows."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_models.base.errors import InputError
from pipelines.data.readers.records import RecordSource
from pipelines.data.readers.source import Request
from pipelines.data.readers.table import Record, check_column_limit, is_label
from pipelines.data.readers.text import choose_encoding, text_lines

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_VALUE = re.compile(rf"""((?:{_QUOTED}|[^,'"%]++)*+)(,|%.*|$)""")  # and what ends it
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class _Attribute(NamedTuple):
    name: str
    kind: str  # numeric, nominal, string or date
    zero: Any  # its value where a sparse row leaves it out


def starts_arff(start: bytes) -> bool:
    """Tells whether a file that starts with these bytes is ARFF."""
    return bool(re.match(rb"(?i)(\xef\xbb\xbf)?(\s|%[^\r\n]*+)*+@relation\s", start))


class ArffSource(RecordSource):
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
