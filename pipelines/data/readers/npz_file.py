"""Streams the arrays of an `.npz` file, a block of rows at a time. Nothing is ever unpickled."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from keras_models.base.errors import InputError
from pipelines.data.options import MAX_CELL_CHARACTERS
from pipelines.data.readers.files import open_zip, reporting_damage
from pipelines.data.readers.source import BLOCK_BYTES


class NpzFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def keys(self) -> list[str]:
        with self._archive() as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]

    def read(self, key: str) -> np.ndarray:
        return np.concatenate(list(self.batches(key)) or [np.zeros(0)])

    def batches(self, key: str, step: int | None = None) -> Iterator[np.ndarray]:
        with self.open(key) as (file, shape, fortran_order, dtype):
            row_bytes = dtype.itemsize * math.prod(shape[1:])
            step = step or max(1, BLOCK_BYTES // max(row_bytes, 1))
            if fortran_order:  # a row is then scattered over the whole file
                whole = np.frombuffer(file.read(shape[0] * row_bytes), dtype).reshape(
                    shape, order="F"
                )
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                if fortran_order:
                    yield whole[start : start + rows]
                else:
                    yield np.frombuffer(file.read(rows * row_bytes), dtype).reshape(
                        rows, *shape[1:]
                    )

    @contextlib.contextmanager
    def open(self, key: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        npy = np.lib.format
        with self._archive() as archive, archive.open(f"{key}.npy") as file:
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
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        message = f"{self.path} is not a whole .npz file. Save it again with numpy.savez."
        with reporting_damage(message), open_zip(self.path) as (_, archive):
            yield archive
