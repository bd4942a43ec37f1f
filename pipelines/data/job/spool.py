"""Writes a program's examples to temporary Parquet files, so that the readers can take them."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keras_models.base.errors import InputError
from pipelines.data import storage
from pipelines.data.inputs import Inputs, open_inputs
from pipelines.data.options import PartitionOptions
from pipelines.data.readers import pictures
from pipelines.data.readers.cells import column_of, flattened, text_of
from pipelines.data.readers.source import Request
from pipelines.data.readers.table import is_label

_FOLDER = "examples"


def plain_cells(example: Mapping[str, Any], label: str | None = None) -> dict[str, Any]:
    """Flattens an example into cells. An image becomes a PNG, and a vector one cell per item."""
    if not isinstance(example, Mapping):
        raise InputError(f"An example is a {type(example).__name__}. Make each a dict of cells.")
    cells, request = _plain("", example), Request(label=label)
    for name, value in cells.items():
        if isinstance(value, list) and len(value) != 1 and is_label(str(name), request):
            cells[name] = json.dumps(list(map(text_of, value)), ensure_ascii=False)
    return flattened(cells)


def write_spool(scratch: Path, number: int, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes rows of `plain_cells` as the Parquet file with this `number`."""

    def column(name: str) -> pa.Array:
        cells = [row.get(name) for row in rows]
        binary = all(isinstance(cell, bytes | None) for cell in cells) and any(cells)
        return pa.array(cells, pa.binary()) if binary else column_of(cells)

    names = dict.fromkeys(name for row in rows for name in row)
    with storage.create(scratch / _FOLDER / f"{number:08}.parquet") as file:
        pq.write_table(pa.table({name: column(name) for name in names}), file)


def open_spool(scratch: Path, options: PartitionOptions) -> Inputs:
    """Opens all the files that `write_spool` wrote."""
    if not (scratch / _FOLDER).exists():
        raise InputError("There are no examples to write. Check the code that makes them.")
    inputs = open_inputs(scratch / _FOLDER, options)
    return dataclasses.replace(inputs, name="The input", source=None)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(key, item) for key, item in value.items()}
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.ndim < 2:
        return value.tolist()
    top = 1 if value.dtype.kind == "f" else 255
    is_image = value.shape[2:] in ((), (1,), (3,), (4,)) and value.dtype.kind in "iuf"
    if not (is_image and value.min() >= 0 and value.max() <= top):
        raise InputError(
            f"{name!r} is {value.dtype} of shape {value.shape}. Give an image as H×W or H×W×C, "
            "from 0 to 255 or as floats from 0 to 1, and anything else as a vector."
        )
    return pictures.encode_png(np.round(np.multiply(value, 255 / top)).astype(np.uint8))
