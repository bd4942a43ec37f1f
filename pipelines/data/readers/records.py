"""Reads records that name their own fields, such as the objects of JSON Lines."""

import abc
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from keras_models.base.errors import InputError
from pipelines.data.readers import pictures
from pipelines.data.readers.cells import flattened, text_of
from pipelines.data.readers.source import Request, canonical
from pipelines.data.readers.table import Batch, Record, TableSource, check_column_limit, is_label
from pipelines.data.readers.text import choose_encoding, text_lines

_SAMPLE_RECORDS, _SAMPLE_BYTES = 10_000, 2**24
_NO_OBJECT = "the line is not a whole JSON object. Write one object a line, with no list around."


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
        self._reads_all_fields = "*" in request.beside or not (request.inputs or self.image_shape)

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
