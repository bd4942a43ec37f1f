"""Streams `.npz` files a block at a time. Nothing in them is ever unpickled."""

import contextlib
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError, check_choice
from keras_models.tasks.registry import task_class
from pipelines.data.options import MAX_CELL_CHARACTERS, MAX_COLUMNS, MAX_IMAGE_VALUES
from pipelines.data.readers.cells import as_text, column_of
from pipelines.data.readers.files import open_zip, reporting_damage
from pipelines.data.readers.headers import may_name_people
from pipelines.data.readers.source import (
    BLOCK_BYTES,
    CLIENT,
    FILE,
    GROUP,
    IMAGE,
    KEY,
    LABEL,
    SPARE,
    TEST_SPLIT,
    TIME,
    Request,
    Source,
    image_column,
    list_column,
)

_DEFAULT_INPUTS = ("x", "images", "image", "imgs", "features", "inputs", "data", "arr_0")
_DEFAULT_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")
_DEFAULT_CLASSES = ("class_names", "classes", "target_names", "label_names")


def open_npz(path: Path, request: Request) -> list[Source]:
    """Opens the splits. With `test_split`, it opens the first of `x_test`, `x` and `x_train`."""
    with _archive(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    order = ("test", "", "train") if request.test_split else ("train", "")
    split = next((split for split in order if _key(keys, _DEFAULT_INPUTS, split)), None)
    if split is None:
        raise InputError(
            f"{path} has no array x_{order[0]} or x. It holds: {', '.join(keys) or 'nothing'}. "
            "Save it with numpy.savez(path, x=..., y=...)."
        )
    main = NpzSource(path, request, keys, split)
    sources: list[Source] = [main]
    if request.labelled and (test := _key(keys, _DEFAULT_INPUTS, "test")):
        if _key(keys, [str(main.label)], "test"):
            sources.append(NpzSource(path, request.for_test_split(), keys, "test"))
            sources[1].origin = TEST_SPLIT
        else:
            main.add_note(f"{test} is left out, as there is no {main.label}_test.")
    if request.labelled and (unused := _key(keys, _DEFAULT_INPUTS, "val")):
        main.add_note(f"{unused} is left out: clients give the validation rows.")
    return sources


def _key(keys: list[str], names: Sequence[str], split: str = "") -> str | None:
    """Finds the first of `names` in that split, spelled as x_train, X_train, train_x or trainX."""
    known = {key.lower().replace("_", ""): key for key in keys}
    plain = (name.lower().replace("_", "") for name in names)
    return next((known[k] for n in plain for k in (n + split, split + n) if k in known), None)


def _without_split(key: str) -> str:
    return re.sub(r"^(train|test)_|_(train|test)$", "", key, flags=re.IGNORECASE)


class NpzSource(Source):
    """One split of an `.npz` file: its inputs, and any arrays of labels, clients or times."""

    def __init__(self, path: Path, request: Request, keys: list[str], split: str) -> None:
        self.path = path
        self._x = str(_key(keys, _DEFAULT_INPUTS, split))
        self._group_in_x: int | None = None
        with self._open(self._x) as (_, shape, _, dtype):
            self._rows = shape[0]
            self._describe(shape[1:], dtype, request)

        def find(names: Sequence[str]) -> str | None:
            names = list(map(_without_split, names))
            return _key(keys, names, split) or (_key(keys, names) if split == "train" else None)

        def require(names: Sequence[str]) -> str:
            return find(names) or check_choice(
                f"array of {path}:", f"{names[0]}_{split}".strip("_"), keys
            )

        asked = {CLIENT: request.client, TIME: request.time, KEY: request.key}
        if self._group_in_x is None and (request.needs_group or find([request.group or ""])):
            asked[GROUP] = request.group
        self._from_file = {
            role: request.path_columns[FILE]
            for role in (CLIENT, GROUP)
            if (asked.get(role) or "").lower() == FILE and not find([FILE])
        }
        if request.client_optional and not find([request.client or ""]):
            del asked[CLIENT]
        self._keys = {
            role: require([name])
            for role, name in asked.items()
            if name and role not in self._from_file
        }
        self.has_clients = CLIENT in self._keys | self._from_file
        self.has_group = GROUP in self._keys | self._from_file or self._group_in_x is not None
        if request.labelled:
            self._keys[LABEL] = require([request.label] if request.label else _DEFAULT_LABELS)
            self.label = _without_split(self._keys[LABEL])
            if names := _key(keys, _DEFAULT_CLASSES):
                self.class_names = list(_as_text(self._read_all(names)))
            self._find_label_columns(request)
        if request.seeks_people:
            self._choose_spare({name: find([name]) for name in map(_without_split, keys)})

    def _choose_spare(self, keys: dict[str, str | None]) -> None:
        """Sets `spare` to the unused arrays that may say whose each row is."""
        for name, key in keys.items():
            if key and key not in self._keys.values() and may_name_people(name):
                with contextlib.suppress(InputError):  # then it holds no ids
                    self._column(SPARE, key)
                    self.spare = {**self.spare, name: SPARE + name}
                    self._keys[SPARE + name] = key

    def _find_label_columns(self, request: Request) -> None:
        """Takes a matrix of labels as several targets, unless it is one-hot and may be classes."""
        labels = self._read_all(self._keys[LABEL])
        if task_class(request.task).has_classes:
            labels = _one_value_each(labels)
        if labels.ndim == 2 and labels.shape[1] > 1 and len(labels) == self._rows:
            numbered = [f"{self.label}.{column}" for column in range(labels.shape[1])]
            names = self.class_names or []
            self.label_columns = names if len(names) == len(numbered) else numbered

    def where(self, line: int) -> str:
        return f"{self.path}, {self._x}[{line}]"

    def blocks(self) -> Iterator[pa.Table]:
        columns = {role: self._column(role, key) for role, key in self._keys.items()}
        targets = columns.pop(LABEL) if self.label_columns else None
        start = 0
        for x in self._batches(self._x):
            rows = np.arange(start, start := start + len(x))
            cells = {role: pa.array(values[rows], pa.string()) for role, values in columns.items()}
            if targets is not None:
                cells[LABEL] = list_column([as_text(pa.array(part)) for part in targets[rows].T])
            cells |= {role: pa.repeat(name, len(x)) for role, name in self._from_file.items()}
            faults = {
                row: f"{self._keys[role]} has no value for this row. Fill it in, or remove the row."
                for role, values in columns.items()
                if not role.startswith(SPARE)
                for row in np.flatnonzero(values[rows] == "").tolist()
            }
            if self._group_in_x is not None:
                ids = x[:, self._group_in_x]
                cells[GROUP] = as_text(column_of(pa.array(ids)))
                missing = np.flatnonzero(np.isnan(ids)).tolist()
                faults |= dict.fromkeys(missing, "the row has no person. Fill it in, or remove it.")
            yield self._block(self._inputs(x) | cells, rows, faults)

    def _describe(self, shape: tuple[int, ...], dtype: np.dtype, request: Request) -> None:
        """Takes rows of this `shape` as images or as a table."""
        what = f"{self._x} in {self.path}"
        if len(shape) in (2, 3) and dtype.kind in "iu":
            if not 0 < math.prod(shape) <= MAX_IMAGE_VALUES:
                raise InputError(
                    f"{what} has images of {shape}. The limit is 2^24 values an image."
                )
            self._channels_first = len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4
            self.image_shape = (*shape[1:], shape[0]) if self._channels_first else (*shape, 1)[:3]
            self.inputs = {"x": IMAGE}
        elif len(shape) == 1 and dtype.kind in "biuf" and 0 < shape[0] <= MAX_COLUMNS:
            self._columns = {f"x{column}": column for column in range(shape[0])}
            group = (request.group or "").lower()
            self._group_in_x = self._columns.pop(group, None)
            for name in request.drop:
                if name.lower() != group:
                    del self._columns[check_choice(f"column of {what}:", name, self._columns)]
            self.inputs = request.inputs or {name: name for name in self._columns}
            for name in self.inputs:
                check_choice(f"column of {what}:", name, self._columns)
        else:
            raise InputError(
                f"{what} is {dtype} of shape {(self._rows, *shape)}. Save images as uint8 from 0 "
                "to 255, N×H×W or N×H×W×C, and a table as numbers, N×D with D up to "
                f"{MAX_COLUMNS:,}."
            )

    def _inputs(self, x: np.ndarray) -> dict[str, pa.Array]:
        if self.image_shape is None:
            x = x.astype(np.float64)
            return {name: pa.array(x[:, self._columns[key]]) for key, name in self.inputs.items()}
        if x.min() < 0 or x.max() > 255:
            raise InputError(
                f"{self._x} in {self.path} has pixels outside 0 to 255. Save it as uint8."
            )
        return {IMAGE: image_column(np.moveaxis(x, 1, 3) if self._channels_first else x)}

    def _column(self, role: str, key: str) -> np.ndarray:
        if role == LABEL and self.label_columns:
            values = self._read_all(key)
            return values.astype(float if values.dtype.kind in "biuf" else str)
        values = np.concatenate([*map(_one_value_each, self._batches(key))] or [np.zeros(0)])
        if values.shape != (self._rows,):
            raise InputError(
                f"{key} in {self.path} has shape {values.shape}. It needs one value for each of "
                f"the {self._rows} rows of {self._x}."
            )
        if values.dtype.kind == "f" and role != TIME:
            if not (np.isfinite(values) & (values == np.round(values))).all():
                if role == LABEL:
                    return np.where(np.isnan(values), "", _as_text(values))
                raise InputError(
                    f"{key} in {self.path} has fractions or NaN. Use whole numbers or text."
                )
            values = values.astype(np.int64)
        if role == LABEL and self.class_names is not None and values.dtype.kind in "iu":
            names = self.class_names
            if len(set(names)) < len(names) or ((values < 0) | (values >= len(names))).any():
                raise InputError(
                    f"class_names in {self.path} needs a name of its own for each label, from 0 to "
                    f"{values.max()}. Mend it, or leave it out."
                )
            return np.array(names, object)[values]
        return _as_text(values)

    def _read_all(self, key: str) -> np.ndarray:
        return np.concatenate(list(self._batches(key)) or [np.zeros(0)])

    def _batches(self, key: str) -> Iterator[np.ndarray]:
        with self._open(key) as (file, shape, fortran_order, dtype):
            row_bytes = dtype.itemsize * math.prod(shape[1:])
            # In Fortran order a row is scattered over the whole file.
            step = max(1, shape[0] if fortran_order else BLOCK_BYTES // max(row_bytes, 1))
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                flat = np.frombuffer(file.read(rows * row_bytes), dtype)
                yield flat.reshape(rows, *shape[1:], order="F" if fortran_order else "C")

    @contextlib.contextmanager
    def _open(self, key: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        npy = np.lib.format
        with _archive(self.path) as archive, archive.open(f"{key}.npy") as file:
            old = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(file)
            if dtype.kind not in "biufSUM" or not shape:
                raise InputError(
                    f"{key} in {self.path} is not an array of numbers or text. Python objects are "
                    "never unpickled: save it with .astype(str) or .astype(float)."
                )
            if dtype.itemsize > 4 * MAX_CELL_CHARACTERS:
                raise InputError(
                    f"{key} in {self.path} has cells of over {MAX_CELL_CHARACTERS:,} characters, "
                    "which is the limit."
                )
            yield file, shape, fortran_order, dtype


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    message = f"{path} is not a whole .npz file. Save it again with numpy.savez."
    with reporting_damage(message), open_zip(path) as (_, archive):
        yield archive


def _one_value_each(rows: np.ndarray) -> np.ndarray:
    """Flattens an N×1 array, and turns one-hot rows into class indices."""
    if rows.shape[1:] == (1,):
        return rows.ravel()
    numeric = rows.ndim == 2 and rows.dtype.kind in "biuf"
    if numeric and np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all():
        return rows.argmax(axis=1)
    return rows


def _as_text(values: np.ndarray) -> np.ndarray:
    text = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
    return text.astype(str).astype(object).ravel()
