"""Reads an `.npz` file's arrays as rows: a table, images or signals, with labels or masks."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError, check_choice
from keras_models.tasks.registry import task_class
from pipelines.data.options import MAX_COLUMNS, MAX_IMAGE_VALUES
from pipelines.data.readers import masks
from pipelines.data.readers.cells import as_text, column_of
from pipelines.data.readers.headers import may_name_people
from pipelines.data.readers.npz_file import NpzFile
from pipelines.data.readers.source import (
    ARRAY,
    BLOCK_BYTES,
    CLIENT,
    FILE,
    GROUP,
    KEY,
    LABEL,
    SPARE,
    TEST_SPLIT,
    TIME,
    Request,
    Source,
    array_column,
    input_names,
    list_column,
)

_DEFAULT_INPUTS = ("x", "images", "image", "imgs", "features", "inputs", "data", "arr_0")
_DEFAULT_LABELS = ("y", "labels", "label", "targets", "target", "masks", "mask", "arr_1")
_DEFAULT_CLASSES = ("class_names", "classes", "target_names", "label_names")


def open_npz(path: Path, request: Request) -> list[Source]:
    """Opens the splits. With `test_split`, it opens the first of `x_test`, `x` and `x_train`."""
    keys = NpzFile(path).keys()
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
        if _key(keys, [str(main.label).partition(",")[0]], "test"):
            sources.append(NpzSource(path, request.for_test_split(), keys, "test"))
            sources[1].origin = TEST_SPLIT
        else:
            main.add_note(f"{test} is left out, as there is no {main.label}_test.")
    if request.labelled and (unused := _key(keys, _DEFAULT_INPUTS, "val")):
        main.add_note(f"{unused} is left out: clients give the validation rows.")
    return sources


def has_inputs(keys: list[str]) -> bool:
    """Says whether one of these arrays' names is `x`, or another that stands for the inputs."""
    return any(_key(keys, _DEFAULT_INPUTS, split) for split in ("", "train", "test"))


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
        self.path, self._file = path, NpzFile(path)
        self._x = str(_key(keys, _DEFAULT_INPUTS, split))
        self._group_in_x: int | None = None
        with self._file.open(self._x) as (_, shape, _, dtype):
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
        self._label_keys: list[str] = []  # of an array for each target, or of the masks
        if request.labelled and "," in (request.label or "") and not find([request.label or ""]):
            self.label_columns = [name.strip() for name in str(request.label).split(",")]
            self._label_keys = [require([name]) for name in self.label_columns]
            self.label = ",".join(self.label_columns)
        elif request.labelled:
            key = require([request.label] if request.label else _DEFAULT_LABELS)
            self.label = _without_split(key)
            if names := _key(keys, _DEFAULT_CLASSES):
                self.class_names = list(_as_text(self._file.read(names)))
            self._find_labels(key, request)
        by_name = {name: find([name]) for name in map(_without_split, keys)}
        self._beside = self._columns_beside(by_name, request, require)
        if request.seeks_people:
            self._choose_spare(by_name)

    def _columns_beside(
        self, keys: dict[str, str | None], request: Request, require: Callable[[list[str]], str]
    ) -> dict[str, str]:
        """Adds the arrays that are read as columns beside an image or an array, and sets `left_out`
        to the others that could be. Returns the key of each, by its input's name."""
        used = {self._x, *self._keys.values(), *self._label_keys, *request.drop}
        free = [n for n, key in keys.items() if key and key not in used and self._is_column(key)]
        asked = [name for name in request.inputs or request.beside if name != "x"]
        asked = (free if "*" in asked else asked) if self.array_shape else []
        added = input_names(asked, [ARRAY])
        self.inputs = self.inputs | added
        self.left_out = [name for name in free if name not in asked]
        return {name: require([column]) for column, name in added.items()}

    def _is_column(self, key: str) -> bool:
        with contextlib.suppress(InputError), self._file.open(key) as (_, shape, *_):
            return shape == (self._rows,) and not key.endswith("_names")
        return False

    def _choose_spare(self, keys: dict[str, str | None]) -> None:
        """Sets `spare` to the unused arrays that may say whose each row is."""
        for name, key in keys.items():
            is_used = key in (*self._keys.values(), *self._beside.values(), *self._label_keys)
            if key and not is_used and may_name_people(name):
                with contextlib.suppress(InputError):  # then it holds no ids
                    self._column(SPARE, key)
                    self.spare = {**self.spare, name: SPARE + name}
                    self._keys[SPARE + name] = key

    def _find_labels(self, key: str, request: Request) -> None:
        """Takes a matrix of labels as several targets, unless it is one-hot and may be classes."""
        with self._file.open(key) as (_, shape, _, dtype):
            self.has_masks = masks.wants_masks(request, len(shape) > 2 and bool(self.array_shape))
        if self.has_masks:
            self._require_masks(key, shape, dtype)
            self._label_keys = [key]
            return
        self._keys[LABEL] = key
        labels = self._file.read(key)
        if task_class(request.task).has_classes:
            labels = _one_value_each(labels)
        if labels.ndim == 2 and labels.shape[1] > 1 and len(labels) == self._rows:
            numbered = [f"{self.label}.{column}" for column in range(labels.shape[1])]
            names = self.class_names or []
            self.label_columns = names if len(names) == len(numbered) else numbered

    def _require_masks(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if len(self.array_shape or ()) != 3:
            raise InputError(
                f"Masks are for images, and a row of {self._x} in {self.path} is {self.row_shape}. "
                "Save images as N×H×W×C."
            )
        wanted = (self._rows, *(self.array_shape or ())[:2])
        with_channel_first = (self._rows, 1, *wanted[1:])
        fits = shape == with_channel_first or (len(shape) <= 4 and shape[:3] == wanted)
        if not (fits and dtype.kind in "biuf"):
            raise InputError(
                f"{key} in {self.path} is {dtype} of shape {shape}. Give each image a mask of its "
                f"own size: numbers of shape {wanted}."
            )

    def where(self, line: int) -> str:
        return f"{self.path}, {self._x}[{line}]"

    def blocks(self) -> Iterator[pa.Table]:
        columns = {role: self._column(role, key) for role, key in self._keys.items()}
        beside = {name: self._values(key) for name, key in self._beside.items()}
        targets, mask_batches, start = [], None, 0
        if self.has_masks:
            mask_batches = self._file.batches(self._label_keys[0], self._rows_at_once)
        elif self.label_columns:
            targets = [*map(self._values, self._label_keys)] or [*columns.pop(LABEL).T]
        for x in self._file.batches(self._x, self._rows_at_once):
            rows = np.arange(start, start := start + len(x))
            cells = {role: pa.array(values[rows], pa.string()) for role, values in columns.items()}
            if targets:
                cells[LABEL] = list_column([as_text(column_of(pa.array(t[rows]))) for t in targets])
            cells |= {name: column_of(pa.array(values[rows])) for name, values in beside.items()}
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
            if mask_batches:
                cells |= masks.mask_cells(self._as_masks(next(mask_batches)), faults)
            yield self._block(self._inputs(x, faults) | cells, rows, faults)

    def _describe(self, shape: tuple[int, ...], dtype: np.dtype, request: Request) -> None:
        """Takes rows of this `shape` as images, as other arrays or as a table."""
        what = f"{self._x} in {self.path}"
        self._rows_at_once = max(BLOCK_BYTES // max(dtype.itemsize * math.prod(shape), 1), 1)
        if len(shape) >= 2 and dtype.kind in "biuf":
            if not 0 < math.prod(shape) <= MAX_IMAGE_VALUES:
                raise InputError(f"{what} has rows of {shape}. The limit is 2^24 values a row.")
            self.inputs, self._channels_first = {"x": ARRAY}, False
            if self._are_images(shape, dtype, request.kinds.get("x")):
                self._channels_first = len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4
                self.array_shape = (
                    (*shape[1:], shape[0]) if self._channels_first else (*shape, 1)[:3]
                )
            else:
                self._describe_arrays(shape, request)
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
                f"{what} is {dtype} of shape {(self._rows, *shape)}. Save numbers: a table as N×D "
                f"with D up to {MAX_COLUMNS:,}, signals as N×time×channels, or images as N×H×W×C."
            )

    def _are_images(self, shape: tuple[int, ...], dtype: np.dtype, kind: str | None) -> bool:
        """Takes whole numbers from 0 to 255 as pixels, unless another `kind` is asked for."""
        if len(shape) > 3 or dtype.kind not in "iu" or kind not in (None, "image"):
            return False
        batches = () if kind or dtype == np.uint8 else self._file.batches(self._x)
        return all(x.min() >= 0 and x.max() <= 255 for x in batches)

    def _describe_arrays(self, shape: tuple[int, ...], request: Request) -> None:
        # Grey images have no axis of channels, and would otherwise be taken for signals.
        is_grey = len(shape) == 2 and (
            request.image_size == (*shape, 1) or task_class(request.task).has_masks
        )
        self.array_type, self.array_shape = "array", (*shape, 1) if is_grey else shape
        *others, channels = self.array_shape
        if channels > MAX_COLUMNS:
            raise InputError(
                f"The last axis of {self._x} in {self.path} is its channels, and has {channels:,}. "
                f"The limit is {MAX_COLUMNS:,}: put time first, as N×time×channels."
            )
        if request.labelled and channels > max(others):
            self.add_note(
                f"Warning: the last axis of {self._x} is read as its {channels:,} channels. If "
                "they come first, move them with numpy.moveaxis(x, 1, -1)."
            )

    def _as_masks(self, batch: np.ndarray) -> np.ndarray:
        """Drops an axis of length 1, or takes a last one as one-hot."""
        size = (self.array_shape or ())[:2]
        is_one_hot = batch[0].size > math.prod(size)
        return batch.argmax(axis=-1) if is_one_hot else batch.reshape(len(batch), *size)

    def _inputs(self, x: np.ndarray, faults: dict[int, str]) -> dict[str, pa.Array]:
        if self.array_shape is None:
            x = x.astype(np.float64)
            return {name: pa.array(x[:, self._columns[key]]) for key, name in self.inputs.items()}
        if self.array_type == "array":
            with np.errstate(over="ignore"):
                x = x.astype(np.float32)
            for row in np.flatnonzero(np.isinf(x).reshape(len(x), -1).any(axis=1)).tolist():
                faults[row] = "the row has an infinite or huge value. Write NaN if it is missing."
            return {ARRAY: array_column(x)}
        if x.min() < 0 or x.max() > 255:
            raise InputError(
                f"{self._x} in {self.path} has pixels outside 0 to 255. Save it as uint8."
            )
        return {ARRAY: array_column(np.moveaxis(x, 1, 3) if self._channels_first else x)}

    def _column(self, role: str, key: str) -> np.ndarray:
        if role == LABEL and self.label_columns:
            values = self._file.read(key)
            return values.astype(float if values.dtype.kind in "biuf" else str)
        values = self._values(key)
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

    def _values(self, key: str) -> np.ndarray:
        values = np.concatenate([*map(_one_value_each, self._file.batches(key))] or [np.zeros(0)])
        if values.shape != (self._rows,):
            raise InputError(
                f"{key} in {self.path} has shape {values.shape}. It needs one value for each of "
                f"the {self._rows} rows of {self._x}."
            )
        return _as_text(values) if values.dtype.kind in "SM" else values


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
