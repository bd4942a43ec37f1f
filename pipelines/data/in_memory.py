"""Hands arrays and data frames to the readers, as a temporary `.npz` or Parquet file.

So whatever is in memory gives the same result as its file would.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keras_models.base.errors import InputError
from pipelines.data.readers.cells import column_of
from pipelines.data.readers.npz import has_inputs

NAME = "the input"
_NAME_THE_TARGETS = "Put the targets into the frame, pass it alone, and name them in `label`."
Input = str | PathLike[str] | Mapping[str, Any] | Any  # the last is an array or a data frame


def is_path(input: Input) -> bool:
    return isinstance(input, str | PathLike)


@contextlib.contextmanager
def as_file(input: Input) -> Iterator[str | PathLike[str]]:
    """Yields a path as it is. For anything else it yields a file, which no message then names."""
    if is_path(input):
        yield input  # type: ignore[misc]
        return
    with tempfile.TemporaryDirectory(prefix="fedweave-") as folder:
        path = _written(_columns(input), Path(folder))
        try:
            yield path
        except InputError as error:
            message = str(error).replace(str(path), NAME)
            raise InputError(
                message[:1].upper() + message[1:] if message.startswith(NAME) else message
            ) from None


def _columns(input: Any) -> dict[str, Any]:
    if isinstance(input, Mapping):
        return {str(name): values for name, values in input.items()}
    if hasattr(input, "column_names"):  # Arrow's
        return dict(zip(input.column_names, input.columns, strict=True))
    if hasattr(input, "columns"):  # pandas' and Polars'
        if any(getattr(getattr(input, "index", None), "names", ())):  # such as a column of times
            input = input.reset_index(drop=set(input.index.names) <= set(input.columns))
        if len(names := [*input.columns]) > len({*names}):
            twin = next(name for name in names if names.count(name) > 1)
            raise InputError(f"The input has two columns {twin!r}. Rename one, or drop it.")
        return {str(name): input[name] for name in names}
    if isinstance(input, tuple) and len(input) == 2:
        x, y = input
        if not hasattr(x, "columns"):
            return {"x": x, "y": y}
        if "y" in (columns := _columns(x)):
            raise InputError(f"The frame has a column 'y' already. {_NAME_THE_TARGETS}")
        return columns | {"y": y}
    if hasattr(input, "shape"):
        return {"x": input}
    raise InputError(
        f"The input is a {type(input).__name__}. Pass a path, a data frame, a pair (x, y), or a "
        'dict of arrays such as {"x": x, "y": y, "client": clients}.'
    )


def _written(columns: dict[str, Any], folder: Path) -> Path:
    arrays = {name: _array(name, values) for name, values in columns.items()}
    wide = [name for name, array in arrays.items() if np.ndim(array) > 1]
    if not wide:
        if len(lengths := {len(array): name for name, array in arrays.items()}) != 1:
            listed = ", ".join(f"{name!r} has {rows:,}" for rows, name in lengths.items())
            raise InputError(
                f"The input's columns need one number of rows: {listed or 'it has none'}."
            )
        pq.write_table(pa.table(arrays), folder / "input.parquet")
        return folder / "input.parquet"
    if wide == ["y"]:
        raise InputError(f"A table takes each target as a column of its own. {_NAME_THE_TARGETS}")
    if not has_inputs([*arrays]):
        arrays["x"] = arrays.pop(next(name for name in wide if name != "y"))
    plain: dict[str, Any] = {name: _plain(array) for name, array in arrays.items()}
    np.savez(folder / "input.npz", allow_pickle=False, **plain)
    return folder / "input.npz"


def _array(name: str, values: Any) -> np.ndarray | pa.Array:
    """Returns a column as Arrow's, and an array of more axes as NumPy's."""
    if isinstance(values, pa.ChunkedArray | pa.Array):
        return pa.chunked_array(values).combine_chunks()
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.zeros(())
    if not array.ndim:
        raise InputError(f"{name!r} must have a value for each row, all of one shape.")
    if array.ndim > 1:
        return array
    try:  # a data frame's own column knows its dates, categories and missing values
        return pa.array(values if hasattr(values, "isna") else array, from_pandas=True)
    except pa.ArrowException:  # numbers among text
        return column_of(array.tolist())


def _plain(array: np.ndarray | pa.Array) -> np.ndarray:
    """Leaves no Python objects, which an `.npz` would pickle."""
    if isinstance(array, pa.Array):
        values = array.to_numpy(zero_copy_only=False)
        return np.array(column_of(array).to_pylist()) if values.dtype == object else values
    with contextlib.suppress(TypeError, ValueError):
        return array.astype(float) if array.dtype == object else array
    return array.astype(str)
