"""The base class for files that hold examples by client: LEAF's JSON, and TFF's SQLite and HDF5."""

import abc
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pipelines.data.readers import pictures
from pipelines.data.readers.cells import flattened, text_of
from pipelines.data.readers.records import Record, RecordSource
from pipelines.data.readers.source import Request
from pipelines.data.readers.table import check_column_limit, is_label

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
        sample = [one for _, one in itertools.islice(self._examples(), pictures.SAMPLE) if one]
        for name, first in sample[0].items() if sample else ():
            shape = _image_shape(_numbers(first), request.image_size)
            if not shape or name in request.drop or is_label(name, request):
                continue
            values = np.concatenate([_numbers(one.get(name)).ravel() for one in sample])
            white = 1 if values.max() <= 1 else 255
            named = name.lower() in _IMAGE_NAMES or bool(request.image_size)
            femnist = (name, math.prod(shape), white) == ("x", _FEMNIST_PIXELS, 1)
            if (named or femnist) and values.min() >= 0 and values.max() <= white:
                self._image = name, shape, white
                size = "×".join(map(str, shape))
                self.add_note(
                    f"{name!r} is read as images of {size}, with pixels from 0 to {white}."
                )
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
    """Returns H×W×C. A flat list is `asked` if that fits its length, and otherwise a square."""
    if values.ndim > 1:
        shape = (*values.shape, 1)[:3]
        return shape if values.size and values.ndim < 4 and shape[2] in (1, 3) else None
    sizes = [asked[:2]] * bool(asked) + [(math.isqrt(values.size // c),) * 2 for c in (1, 3)]
    shapes = ((*size, channels) for size in sizes for channels in (1, 3))
    return next((s for s in shapes if math.prod(s) == values.size and s[0] * s[1] > 1), None)
