"""The base class for records that name their own fields. An absent field is a missing value."""

import abc
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_models.base.errors import InputError
from pipelines.data.readers import pictures
from pipelines.data.readers.source import Request
from pipelines.data.readers.table import Batch, TableSource, check_column_limit

_SAMPLE_RECORDS, _SAMPLE_BYTES = 10_000, 2**24


class Record(NamedTuple):
    line: int
    cells: dict[str, Any]
    size: int
    fault: str | None = None


class RecordSource(TableSource):
    _reads_all_fields = False

    @abc.abstractmethod
    def _records(self) -> Iterator[Record]: ...

    def _find_fields(self, request: Request) -> None:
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
        return map(self._batch, self._in_blocks(self._records(), lambda record: record.size))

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
            {at: record.fault for at, record in enumerate(records) if record.fault},
        )
