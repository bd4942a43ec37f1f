"""Reads TFRecords of `tf.train.Example` without TensorFlow's I/O, so on any Beam file system."""

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from keras_models.base.errors import InputError
from pipelines.data import limits
from pipelines.data.readers.cells import flattened
from pipelines.data.readers.compression import open_plain
from pipelines.data.readers.records import Record, RecordSource
from pipelines.data.readers.source import Request
from pipelines.data.readers.table import check_column_limit

_HEADER = struct.Struct("<Q4s")  # the record's length, and the checksum of that


def starts_tfrecord(start: bytes) -> bool:
    return _checksum(start[:8]) == start[8 : _HEADER.size]


def parse_example(content: bytes) -> dict[str, tuple[str | None, Sequence[Any]]] | None:
    """Returns the kind and the values of each feature of a `tf.train.Example`, or None."""
    from tensorflow.core.example.example_pb2 import Example  # slow, so only for these formats

    try:
        features = Example.FromString(content).features.feature
    except DecodeError:
        return None
    kinds = {name: features[name].WhichOneof("kind") for name in sorted(features)}
    return {n: (k, getattr(features[n], k).value if k else ()) for n, k in kinds.items()}


class TfRecordSource(RecordSource):
    unit = "record"

    def __init__(
        self,
        path: Path,
        request: Request,
        names: Mapping[str, Sequence[str]] | None = None,
        pixels: str | None = None,
    ) -> None:
        """`names` maps a feature's indices to classes. The feature `pixels` holds raw pixels."""
        self.path, self._names, self._pixels = path, names or {}, pixels
        self._find_fields(request)
        self.class_names = list(self._names.get(self.label or "", ())) or None

    def _records(self) -> Iterator[Record]:
        for number, content, intact in self._frames():
            if features := parse_example(content) if intact else None:
                values = {name: self._value(name, *feature) for name, feature in features.items()}
                yield Record(number, flattened(values), len(content))
            else:
                fault = "the record is damaged, or is no tf.train.Example. Write the file again."
                yield Record(number, {}, 0, fault)

    def _value(self, name: str, kind: str | None, values: Sequence[Any]) -> Any:
        if name == self._pixels and kind == "int64_list":
            return bytes(value & 255 for value in values)
        check_column_limit(self, len(values))
        if (names := self._names.get(name)) and kind == "int64_list":
            return [names[index] if 0 <= index < len(names) else None for index in values]
        return list(values) or None

    def _frames(self) -> Iterator[tuple[int, bytes, bool]]:
        """Yields each record's number, its bytes, and whether their checksum is right."""
        with open_plain(self.path) as file:
            for number in itertools.count(1):
                if not (header := file.read(_HEADER.size)):
                    return
                length = _HEADER.unpack(header)[0] if starts_tfrecord(header) else None
                if length and length > limits.MAX_RECORD_BYTES:
                    raise InputError(
                        f"{self.where(number)} has {length:,} bytes. "
                        f"The limit is {limits.MAX_RECORD_BYTES:,}."
                    )
                content, checksum = file.read(length or 0), file.read(4)
                if length is None or len(checksum) < 4:
                    raise InputError(f"{self.where(number)} is cut off or damaged. Copy it again.")
                yield number, content, checksum == _checksum(content)


def _checksum(content: bytes) -> bytes:
    """Returns the CRC-32C of `content`, masked as the format prescribes."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
