"""Reads TFRecords of `tf.train.Example`, alone or as a dataset of TensorFlow Datasets (TFDS).

It uses none of TensorFlow's I/O, so it works on any Beam file system. TFDS gives only metadata.
"""

import dataclasses
import itertools
import os
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from keras_models.base.errors import InputError, check_choice
from pipelines.data import storage
from pipelines.data.options import MAX_RECORD_BYTES
from pipelines.data.readers.cells import flattened
from pipelines.data.readers.files import open_plain
from pipelines.data.readers.records import RecordSource
from pipelines.data.readers.source import FAULT, TEST_SPLIT, Request, Source
from pipelines.data.readers.table import Record, check_column_limit

_HEADER = struct.Struct("<Q4s")  # the record's length, and the checksum of that
TFDS_PREFIX = "tfds:"
_TEST_SPLITS = ("test", "validation", "valid", "val")  # the first that exists is the test split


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
                check_record_limit(self.where(number), length or 0)
                content, checksum = file.read(length or 0), file.read(4)
                if length is None or len(checksum) < 4:
                    raise InputError(f"{self.where(number)} is cut off or damaged. Copy it again.")
                yield number, content, checksum == _checksum(content)


def check_record_limit(what: str, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise InputError(f"{what} has {size:,} bytes. The limit is {MAX_RECORD_BYTES:,}.")


def _checksum(content: bytes) -> bytes:
    """Returns the CRC-32C of `content`, masked as the format prescribes."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def tfds_folders(files: list[Path]) -> list[Path]:
    """Returns the folders among `files` that hold a prepared TFDS dataset."""
    described = {file.parent for file in files if file.name == "dataset_info.json"}
    return [f.parent for f in files if f.name == "features.json" and f.parent in described]


def prepare_tfds(name: str) -> Path:
    """Returns the dataset's folder, after downloading it if it is not on this machine."""
    tfds = _library()
    try:
        try:
            builder = tfds.core.read_only_builder.builder_from_files(name)
        except tfds.core.DatasetNotFoundError:
            plain = name.partition("/")[0].partition(":")[0]
            check_choice("TFDS dataset", plain, tfds.list_builders(with_community_datasets=False))
            builder = tfds.builder(name)
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )
    except InputError:
        raise
    except Exception as error:  # each dataset's own code may fail in its own way
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"TFDS can't prepare {name}: {reason} Run `tfds build`, and pass its folder."
        ) from None
    return storage.locate(builder.data_dir)


def open_tfds(folder: Path, request: Request) -> list[Source]:
    """Returns a source for each shard of a prepared dataset's train and test splits."""
    info = _info(folder)
    features = dict(_leaves(info.features))
    names = {name: spec.names for name, spec in features.items() if getattr(spec, "names", None)}
    keys = info.supervised_keys
    if not request.label and keys and isinstance(keys[1], str):
        request = dataclasses.replace(request, label=keys[1])
    if pixels := next((name for name, spec in features.items() if _is_pixel_tensor(spec)), None):
        request = dataclasses.replace(request, image_size=(*features[pixels].shape, 1)[:3])

    splits = list(info.splits)
    main = "train" if "train" in splits else splits[0]
    test = next((name for name in _TEST_SPLITS if name in splits and name != main), None)
    sources: list[Source] = []

    def add(split: str, asked: Request) -> list[Source]:
        start, shards = len(sources), info.splits[split]
        for name, rows in zip(shards.filenames, shards.shard_lengths, strict=True):
            if rows:
                like = asked.like(sources[0]) if sources else asked
                sources.append(TfRecordSource(folder / name, like, names, pixels))
        return sources[start:]

    if not add(test if test and request.test_split else main, request):
        raise InputError(f"{folder} has no rows. Pass a dataset with examples in it.")
    if test and request.labelled and (tests := add(test, request.for_test_split())):
        if next(tests[0].blocks())[FAULT].null_count:
            for source in tests:
                source.origin = TEST_SPLIT
        else:  # this test split has no labels
            sources, test = sources[: -len(tests)], None
    if request.labelled and (unused := [name for name in splits if name not in (main, test)]):
        sources[0].add_note(f"Splits left out: {', '.join(unused)}.")
    return sources


def _info(folder: Path) -> Any:
    tfds = _library()
    with tempfile.TemporaryDirectory() as local:  # TFDS would not go through Beam's file systems
        for file in storage.find_files(folder)[1]:
            if file.suffix in (".json", ".txt"):
                Path(local, file.name).write_bytes(file.read_bytes())
        try:
            info = tfds.builder_from_directory(local).info
            next(iter(info.splits))
        except Exception:  # TFDS raises errors of many kinds
            raise InputError(f"{folder} is not a whole TFDS dataset. Prepare it again.") from None
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise InputError(
            f"{folder} is stored as {info.file_format.value}. Prepare it as tfrecord, the default."
        )
    return info


def _leaves(feature: Any, name: str = "") -> list[tuple[str, Any]]:
    """Lists the nested features under their names in a `tf.train.Example`."""
    if not isinstance(feature, _library().features.FeaturesDict):
        return [(name, feature)]
    children = (_leaves(child, f"{name}/{key}".lstrip("/")) for key, child in feature.items())
    return list(itertools.chain.from_iterable(children))


def _is_pixel_tensor(feature: Any) -> bool:
    is_bytes = type(feature) is _library().features.Tensor and feature.np_dtype == np.uint8
    return is_bytes and len(feature.shape) in (2, 3) and None not in feature.shape


def _library() -> Any:
    os.environ.setdefault("NO_GCE_CHECK", "true")  # or Google's libraries seek a metadata server
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # TFDS has no public switch for its look-ups there
    return tfds
