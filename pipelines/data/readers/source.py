"""What every reader gives: blocks of rows, as Arrow tables."""

import abc
import dataclasses
import keyword
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

# Beside these, a block has a column for each input. No input's name starts with an underscore.
LABEL, CLIENT, LINE = "_label", "_client", "_line"
IMAGE = "inputs"
MOST_COLUMNS = 10_000
_RESERVED = {"experts", "scores", "label_mix", "model_id", "self", *keyword.kwlist}


@dataclasses.dataclass(frozen=True)
class Request:
    """Which columns to read, by the names that the user gave."""

    labelled: bool = True
    test_split: bool = False  # of an unlabelled file with splits, read that one
    label: str | None = None  # None looks for a usual name
    client: str | None = None
    client_optional: bool = False
    inputs: dict[str, str] | None = None  # column -> input name; None takes all other columns
    drop: tuple[str, ...] = ()


class Source(abc.ABC):
    """Rows of one file. It is sent to Beam workers, so it holds no open file."""

    path: Path
    inputs: dict[str, str]  # column -> input name
    label: str | None = None
    image_shape: tuple[int, ...] | None = None
    class_names: list[str] | None = None
    separator: str = ","
    has_clients: bool = False
    empty_rows: int = 0  # with a separator for each column, and skipped; known after `blocks`
    notes: Sequence[str] = ()

    @abc.abstractmethod
    def blocks(self) -> Iterator[pa.Table]:
        """Raises `InputError` at the first row that can't be read."""

    @property
    def row_shape(self) -> str:
        if self.image_shape:
            return f"an image of {'×'.join(map(str, self.image_shape))}"
        return f"a table row of {len(self.inputs)} columns"

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"


def canonical(column: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", column).strip().casefold())


def input_names(columns: Sequence[str]) -> dict[str, str]:
    """A name for each column that TensorFlow keeps as it is in a signature."""
    names: dict[str, str] = {}
    taken = set(_RESERVED)
    for column in columns:
        plain = unicodedata.normalize("NFKD", column).encode("ascii", "ignore").decode().lower()
        name = re.sub(r"[^a-z0-9]+", "_", plain).strip("_")
        name = name if name[:1].isalpha() else f"column_{name or len(names) + 1}"
        while name in taken:
            name += "_"
        taken.add(name)
        names[column] = name
    return names


def image_column(images: np.ndarray) -> pa.Array:
    width = int(np.prod(images.shape[1:]))
    pixels = pa.py_buffer(np.ascontiguousarray(images, np.uint8).reshape(-1))
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(width), len(images), [None, pixels])


def images_of(column: pa.ChunkedArray, shape: Sequence[int]) -> np.ndarray:
    if not len(column):
        return np.zeros([0, *shape], np.uint8)
    array, width = column.combine_chunks(), column.type.byte_width
    pixels = np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)
    return pixels.reshape(len(array), *shape)
