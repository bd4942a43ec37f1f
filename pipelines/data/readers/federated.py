"""Reads files that hold examples by client: LEAF's JSON, and TFF's HDF5 and SQLite."""

import abc
import codecs
import contextlib
import dataclasses
import itertools
import json
import math
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ijson
import numpy as np

from keras_models.base.errors import InputError, check_choice
from pipelines.data import storage
from pipelines.data.readers import pictures
from pipelines.data.readers.cells import flattened, text_of
from pipelines.data.readers.files import check_expansion_limit, open_plain, reporting_damage
from pipelines.data.readers.records import RecordSource
from pipelines.data.readers.source import BLOCK_BYTES, TEST_SPLIT, Request, Source
from pipelines.data.readers.table import Record, check_column_limit, is_label
from pipelines.data.readers.tfrecord import check_record_limit, parse_example

SQLITE_SIGNATURE = b"SQLite format 3\0"
_LEAF_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(users|num_samples|hierarchies|user_data)"\s*:')
CLIENT_COLUMN = "client"
Example = tuple[str, dict[str, Any] | None]  # its client, and its fields unless it is damaged
_IMAGE_NAMES = ("pixels", "image", "images", "img")
_FEMNIST_PIXELS = 784  # LEAF calls every input x, so only the size and range tell its images


class FederatedSource(RecordSource):
    """Reads the client as a column `client`, and a field of raw pixels as an image."""

    unit = "example"

    @abc.abstractmethod
    def _examples(self) -> Iterator[Example]:
        """Yields the examples in order. A field is a plain value, a list or an array."""

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self._request = path, request
        self._image: tuple[str, tuple[int, ...], int] | None = None  # field, shape, white's value
        if request.image or not request.inputs:
            self._find_pixels(request)
            request = dataclasses.replace(request, drop=(*request.drop, CLIENT_COLUMN))
        if self._image and not request.image_size:
            request = dataclasses.replace(request, image_size=self._image[1])
        if request.labelled and not request.client:
            request = dataclasses.replace(request, client=CLIENT_COLUMN)
        self._raw_shape = request.image_size
        self._find_fields(request)

    def _find_pixels(self, request: Request) -> None:
        """Sets `_image` if a field of the first examples looks like raw pixels."""
        examples = itertools.islice(self._examples(), pictures.SAMPLE)
        sample = [fields for _, fields in examples if fields]
        for name, first in sample[0].items() if sample else ():
            shape = _image_shape(_numbers(first), request.image_size)
            if not shape or name in request.drop or is_label(name, request):
                continue
            values = np.concatenate([_numbers(fields.get(name)).ravel() for fields in sample])
            white = 1 if values.max() <= 1 else 255
            named = name.lower() in _IMAGE_NAMES or bool(request.image_size)
            femnist = (name, math.prod(shape), white) == ("x", _FEMNIST_PIXELS, 1)
            if (named or femnist) and values.min() >= 0 and values.max() <= white:
                self._image = name, shape, white
                size = "×".join(map(str, shape))
                note = f"{name!r} is read as images of {size}, with pixels from 0 to {white}."
                self.add_note(note)
                return

    def _records(self) -> Iterator[Record]:
        for number, (client, fields) in enumerate(self._examples(), 1):
            if fields is None:
                yield Record(number, {}, 0, "the example is damaged. Write the file again.")
            else:
                yield self._record(number, client, fields)

    def _record(self, number: int, client: str, fields: dict[str, Any]) -> Record:
        cells = {}
        if CLIENT_COLUMN in fields and text_of(fields.pop(CLIENT_COLUMN)) != client:
            self.counts[f"A field named {CLIENT_COLUMN!r} is replaced by the client's id"] += 1
        if self._image:
            name, shape, white = self._image
            values = _numbers(fields.pop(name, None))
            if values.size != math.prod(shape) or not 0 <= values.min() <= values.max() <= white:
                fault = f"{name!r} is not {math.prod(shape)} pixels from 0 to {white}, as at first."
                return Record(number, {}, 0, f"{fault} Mend or remove the example.")
            pixels = np.round(values * (255 / white)).astype(np.uint8).reshape(shape)
            raw = shape == self._raw_shape  # else it is resized, as an encoded image is
            cells[name] = pixels.tobytes() if raw else pictures.encode_png(pixels)
        for name, value in fields.items():
            if isinstance(value, np.ndarray | np.generic):
                check_column_limit(self, value.size)
                value = value.ravel().tolist()
            whole = isinstance(value, list) and len(value) > 1 and is_label(name, self._request)
            cells |= flattened({name: json.dumps(list(map(text_of, value))) if whole else value})
        size = sum(len(cell) if isinstance(cell, bytes | str) else 32 for cell in cells.values())
        return Record(number, cells | {CLIENT_COLUMN: client}, size)


def _numbers(value: Any) -> np.ndarray:
    """Returns a list or an array of numbers as an array, and anything else as an empty one."""
    try:
        array = np.asarray(value if isinstance(value, list | np.ndarray) else ())
    except ValueError:  # lists of several lengths
        return np.zeros(0)
    return array if array.dtype.kind in "iuf" else np.zeros(0)


def _image_shape(values: np.ndarray, asked: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns H×W×C, or None. A flat list gets the size `asked` if it fits, or else a square."""
    if values.ndim > 1:
        shape = (*values.shape, 1)[:3]
        return shape if values.size and values.ndim < 4 and shape[2] in (1, 3) else None
    sizes = [asked[:2]] * bool(asked) + [(math.isqrt(values.size // c),) * 2 for c in (1, 3)]
    shapes = ((*size, channels) for size in sizes for channels in (1, 3))
    return next((s for s in shapes if math.prod(s) == values.size and s[0] * s[1] > 1), None)


def is_leaf(path: Path, start: bytes) -> bool:
    """Tests for a user's `x`, since a record of JSON Lines may have a field `users` too."""
    if not _LEAF_START.match(start):
        return False
    with contextlib.suppress(ijson.JSONError, UnicodeError), _open_json(path) as file:
        events = (event for event in ijson.parse(file) if event[1:] == ("map_key", "x"))
        return any(prefix.startswith("user_data.") for prefix, _, _ in events)
    return False


class LeafSource(FederatedSource):
    """Reads `{"users": [...], "user_data": {USER: {"x": [...], "y": [...]}}}`, user by user."""

    def __init__(self, path: Path, request: Request) -> None:
        super().__init__(path, request)
        if self.label and not self.label_columns and self._labels_are_characters():
            self._verbatim, self.has_literal_labels = [*self._verbatim, self.label], True

    def _labels_are_characters(self) -> bool:
        """In LEAF's Shakespeare a label is the next character, which may be a space or a period."""
        sample = itertools.islice(self._records(), pictures.SAMPLE)
        labels = [record.cells.get(self.label) for record in sample]
        return all(isinstance(label, str) and len(label) == 1 for label in labels)

    def _examples(self) -> Iterator[Example]:
        try:
            with _open_json(self.path) as file:
                for user, data in ijson.kvitems(file, "user_data", use_float=True):
                    columns = list(data.values()) if isinstance(data, dict) else [None]
                    lengths = {len(cells) if isinstance(cells, list) else None for cells in columns}
                    if len(lengths) > 1 or None in lengths:
                        raise InputError(
                            f"The user {user!r} in {self.path} needs lists x and y of one length."
                        )
                    for row in zip(*columns, strict=True):
                        yield user, dict(zip(data, row, strict=True))
        except (ijson.JSONError, UnicodeError, RecursionError):
            raise InputError(
                f"{self.path} is not whole JSON in UTF-8. Copy it again, and write null for NaN."
            ) from None


@contextlib.contextmanager
def _open_json(path: Path) -> Iterator[IO[bytes]]:
    with open_plain(path) as file:
        if file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        yield file


class Hdf5Source(FederatedSource):
    """Reads the files of TFF's `HDF5ClientData`: an array at `examples/CLIENT/FEATURE`."""

    def _examples(self) -> Iterator[Example]:
        import h5py  # slow to import

        damaged = f"{self.path} is not a whole HDF5 file. Copy it again."
        with reporting_damage(damaged), open_plain(self.path) as file, h5py.File(file) as root:
            clients = self._member(root, "examples", is_array=False)
            for client in sorted(clients):
                yield from self._examples_of(client, self._member(clients, client, is_array=False))

    def _examples_of(self, client: str, group: Any) -> Iterator[Example]:
        arrays = {name: self._member(group, name, is_array=True) for name in sorted(group)}
        lengths = {array.shape[:1] for array in arrays.values()}
        if len(lengths) > 1 or () in lengths:
            raise InputError(f"The arrays of the client {client!r} in {self.path} need one length.")
        stored = sum(array.id.get_storage_size() for array in arrays.values())
        check_expansion_limit(self.path, stored, sum(array.nbytes for array in arrays.values()))
        row_bytes = sum(a.dtype.itemsize * math.prod(a.shape[1:]) for a in arrays.values())
        check_record_limit(f"An example of {self.path}", row_bytes)
        step = max(BLOCK_BYTES // max(row_bytes, 1), 1)
        for start in range(0, max(lengths, default=(0,))[0], step):
            for row in zip(*(a[start : start + step] for a in arrays.values()), strict=True):
                yield client, dict(zip(arrays, row, strict=True))

    def _member(self, group: Any, name: str, *, is_array: bool) -> Any:
        """Returns a group or an array, unless it is a link or its values lie in other files."""
        import h5py

        is_here = isinstance(group.get(name, getlink=True), h5py.HardLink)
        member: Any = group[name] if is_here else None
        is_right_kind = isinstance(member, h5py.Dataset if is_array else h5py.Group)
        if not is_right_kind or (is_array and (member.external or member.is_virtual)):
            raise InputError(
                f"{self.path} is not TFF's client data: see {name!r} in {group.name!r}. Store "
                "each array in the file itself, at examples/CLIENT/FEATURE."
            )
        return member


def open_sqlite(path: Path, request: Request) -> list[Source]:
    """Opens one split, and the matching test split if there is one (`train` gives `test`)."""
    with _connect(path) as database:
        splits = sorted(
            text_of(row[0]) for row in database.execute("SELECT DISTINCT split_name FROM examples")
        )
    if not splits:
        raise InputError(f"{path} has no rows. Pass a file with examples in it.")
    candidates = [name for name in splits if "train" in name] or splits
    if not request.options.split and len(candidates) > 1:
        raise InputError(f"{path} has the splits {', '.join(splits[:30])}. Choose with --split.")
    main = check_choice(f"split of {path}:", request.options.split or candidates[0], splits)
    test = main.replace("train", "test")
    has_test = test != main and test in splits
    if has_test and request.test_split and not request.options.split:
        main, has_test = test, False
    sources: list[Source] = [SqliteSource(path, request, main)]
    if has_test and request.labelled:
        sources.append(SqliteSource(path, request.like(sources[0]).for_test_split(), test))
        sources[1].origin = TEST_SPLIT
    if unused := [name for name in splits if name not in (main, test)[: len(sources)]]:
        sources[0].add_note(f"Splits left out: {', '.join(unused[:10])}. --split chooses one.")
    return sources


class SqliteSource(FederatedSource):
    """Reads one split of TFF's `SqlClientData`, whose rows are serialized `tf.train.Example`s."""

    def __init__(self, path: Path, request: Request, split: str) -> None:
        self._split = split
        super().__init__(path, request)

    def where(self, line: int) -> str:
        return f"{self.path}, split {self._split!r}, example {line}"

    def _examples(self) -> Iterator[Example]:
        query = "SELECT client_id, serialized_example_proto FROM examples WHERE split_name = ?"
        with _connect(self.path) as database:
            for client, content in database.execute(query, [self._split]):
                features = parse_example(content) if isinstance(content, bytes) else None
                fields = {
                    name: list(values) or None for name, (_, values) in (features or {}).items()
                }
                yield text_of(client), fields or None


@contextlib.contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.ExitStack() as stack:
        local = path
        with path.open("rb") as file:
            packed = file.read(len(SQLITE_SIGNATURE)) != SQLITE_SIGNATURE
        if packed or isinstance(path, storage.BeamPath):  # SQLite opens only plain, local files
            local = Path(stack.enter_context(tempfile.TemporaryDirectory()), "copy.sqlite")
            with open_plain(path) as file, local.open("wb") as copy:
                shutil.copyfileobj(file, copy)
        try:
            database = sqlite3.connect(
                f"{local.absolute().as_uri()}?mode=ro", uri=True, check_same_thread=False
            )
            stack.callback(database.close)
            # A view is refused, since its query might never end.
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            if ("examples",) not in tables.fetchall():
                raise sqlite3.Error("it has no table named examples")
            yield database
        except sqlite3.Error as error:
            raise InputError(
                f"{path} is not a whole database of TFF's SqlClientData: {error}. Save any other "
                "table as CSV or Parquet."
            ) from None
