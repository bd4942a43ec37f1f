"""`.npz` files, streamed a block at a time. Nothing in them is ever unpickled."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from keras_models.options import InputError, choose
from pipelines.data.readers.source import (
    CLIENT,
    IMAGE,
    LABEL,
    LINE,
    MOST_COLUMNS,
    Request,
    Source,
    image_column,
)

_BLOCK_BYTES = 2**22
_MOST_IMAGE_VALUES = 2**24


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype


def open_npz(path: Path, request: Request) -> list[Source]:
    """With `test_split`, only `x_test`, or else `x`, or else `x_train`."""
    with _archive(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    order = ("_test", "", "_train") if request.test_split else ("_train", "")
    found = [suffix for suffix in order if f"x{suffix}" in keys][:1]
    if not found:
        raise InputError(
            f"{path} has no array x{order[0]} or x. It holds: {', '.join(keys) or 'nothing'}. "
            "Save it with numpy.savez(path, x=..., y=...)."
        )
    sources: list[Source] = [NpzSource(path, request, keys, found[0])]
    if request.labelled and "x_test" in keys:
        if f"{sources[0].label}_test" in keys:
            sources.append(NpzSource(path, request, keys, "_test"))
        else:
            sources[0].notes = [f"x_test is left out, as there is no {sources[0].label}_test."]
    return sources


class NpzSource(Source):
    def __init__(self, path: Path, request: Request, keys: list[str], suffix: str) -> None:
        self.path = path
        self._x = f"x{suffix}"
        with self._open(self._x) as (_, header):
            self._rows = header.shape[0]
            self._describe(header, request)
        self._keys: dict[str, str] = {}

        def find(name: str) -> str:
            bare = suffix == "_train" and name in keys and name + suffix not in keys
            return choose(f"array of {path}:", name if bare else name + suffix, keys)

        if request.labelled:
            self.label = (request.label or "y").removesuffix("_train")
            self._keys[LABEL] = find(self.label)
            if "class_names" in keys:
                self.class_names = list(_as_text(self._whole("class_names")))
        if request.client and not (request.labelled and suffix == "_test"):
            client = request.client.removesuffix("_train").removesuffix("_test")
            if not request.client_optional or {client, client + suffix} & set(keys):
                self._keys[CLIENT], self.has_clients = find(client), True

    def where(self, line: int) -> str:
        return f"{self.path}, {self._x}[{line}]"

    def blocks(self) -> Iterator[pa.Table]:
        columns = {role: self._column(role, key) for role, key in self._keys.items()}
        start = 0
        for x in self._batches(self._x):
            rows = np.arange(start, start := start + len(x))
            cells = {role: pa.array(values[rows], pa.string()) for role, values in columns.items()}
            yield pa.table({**self._inputs(x), **cells, LINE: rows})

    def _describe(self, header: _Header, request: Request) -> None:
        shape, what = header.shape[1:], f"{self._x} in {self.path}"
        if len(shape) in (2, 3) and header.dtype.kind in "iu":
            if not 0 < math.prod(shape) <= _MOST_IMAGE_VALUES:
                raise InputError(
                    f"{what} has images of {shape}. The limit is 2^24 values an image."
                )
            self.image_shape = (*shape, 1)[:3]
            self.inputs = {"x": IMAGE}
        elif len(shape) == 1 and header.dtype.kind in "biuf" and 0 < shape[0] <= MOST_COLUMNS:
            self._columns = {f"x{at}": at for at in range(shape[0])}
            for name in request.drop:
                del self._columns[choose(f"column of {what}:", name, self._columns)]
            self.inputs = request.inputs or {name: name for name in self._columns}
            for name in self.inputs:
                choose(f"column of {what}:", name, self._columns)
        else:
            raise InputError(
                f"{what} is {header.dtype} of shape {header.shape}. Save images as uint8 from 0 to "
                f"255, N×H×W or N×H×W×C, and a table as numbers, N×D with D up to {MOST_COLUMNS:,}."
            )

    def _inputs(self, x: np.ndarray) -> dict[str, pa.Array]:
        if self.image_shape is None:
            x = x.astype(np.float64)
            return {name: pa.array(x[:, self._columns[key]]) for key, name in self.inputs.items()}
        if x.min() < 0 or x.max() > 255:
            raise InputError(
                f"{self._x} in {self.path} has pixels outside 0 to 255. Save it as uint8."
            )
        return {IMAGE: image_column(x)}

    def _column(self, role: str, key: str) -> np.ndarray:
        values = self._whole(key)
        if values.shape not in ((self._rows,), (self._rows, 1)):
            raise InputError(
                f"{key} in {self.path} has shape {values.shape}. It needs one value for each of "
                f"the {self._rows} rows of {self._x} (and no one-hot rows)."
            )
        values = values.ravel()
        if values.dtype.kind == "f":
            if not (np.isfinite(values) & (values == np.round(values))).all():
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

    def _whole(self, key: str) -> np.ndarray:
        return np.concatenate(list(self._batches(key)) or [np.zeros(0)])

    def _batches(self, key: str) -> Iterator[np.ndarray]:
        with self._open(key) as (file, (shape, fortran_order, dtype)):
            row_bytes = dtype.itemsize * math.prod(shape[1:])
            # In Fortran order a row is scattered over the whole file.
            step = max(1, shape[0] if fortran_order else _BLOCK_BYTES // max(row_bytes, 1))
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                flat = np.frombuffer(file.read(rows * row_bytes), dtype)
                yield flat.reshape(rows, *shape[1:], order="F" if fortran_order else "C")

    @contextlib.contextmanager
    def _open(self, key: str) -> Iterator[tuple[IO[bytes], _Header]]:
        npy = np.lib.format
        with _archive(self.path) as archive, archive.open(f"{key}.npy") as file:
            old = npy.read_magic(file) == (1, 0)
            header = _Header(
                *(npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
            )
            if header.dtype.kind not in "biufSU" or not header.shape:
                raise InputError(
                    f"{key} in {self.path} is not an array of numbers or text. Python objects are "
                    "never unpickled: save it with .astype(str) or .astype(float)."
                )
            yield file, header


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError, RuntimeError, OSError):
        raise InputError(
            f"{path} is not a whole .npz file. Save it again with numpy.savez."
        ) from None


def _as_text(values: np.ndarray) -> np.ndarray:
    text = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
    return text.astype(str).astype(object).ravel()
