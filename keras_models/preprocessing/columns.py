"""Stacks a table's columns into one matrix of numbers and one of categories.

TensorFlow takes about a millisecond to trace each input of a function, and again to load it. A
graph that reads the matrices costs the same for any number of columns.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

# The matrices' names. No input has two underscores within its name.
NUMBERS, CATEGORIES = "table__numbers", "table__categories"
_MATRICES = {"number": NUMBERS, "category": CATEGORIES}
_DTYPES = {"image": tf.uint8, "category": tf.string, "text": tf.string}


class Columns:
    """Describes the inputs of a dataset's `features`, one by one and stacked.

    Attributes:
        specs: The spec of each input.
        groups: The inputs in each matrix, in order.
        alone: The inputs that are in none, which are texts and arrays.
        stacked_specs: The spec of each of those, and of each matrix.
    """

    def __init__(self, features: list[dict[str, Any]]) -> None:
        self.specs = {feature["input"]: _spec(feature) for feature in features}
        self.groups: dict[str, list[str]] = {}
        self.alone: list[str] = []
        for feature in features:
            if matrix := _MATRICES.get(feature["type"]):
                self.groups.setdefault(matrix, []).append(feature["input"])
            else:
                self.alone.append(feature["input"])
        self.stacked_specs = {name: self.specs[name] for name in self.alone}
        for matrix, names in self.groups.items():
            dtype = self.specs[names[0]].dtype
            self.stacked_specs[matrix] = tf.TensorSpec([None, len(names)], dtype, matrix)

    def stack(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Turns tensors or arrays, by input, into those of `stacked_specs`."""
        return stack(inputs, self.alone, self.groups)


def stack(
    inputs: Mapping[str, Any], alone: Iterable[str], groups: Mapping[str, list[str]]
) -> dict[str, Any]:
    """Returns the inputs that stay `alone`, and a matrix for each group of columns."""
    stacked = {name: inputs[name] for name in alone}
    for matrix, names in groups.items():
        library: Any = tf if tf.is_tensor(inputs[names[0]]) else np
        stacked[matrix] = library.stack([inputs[name] for name in names], axis=1)
    return stacked


class Unstacked(Mapping[str, tf.Tensor]):
    """Gives stacked inputs by name again. Only a column that is read adds an op to the graph."""

    def __init__(self, columns: Columns, stacked: Mapping[str, tf.Tensor]) -> None:
        self._columns, self._stacked = columns, stacked

    def __getitem__(self, name: str) -> tf.Tensor:
        for matrix, names in self._columns.groups.items():
            if name in names:
                return self._stacked[matrix][:, names.index(name)]
        return self._stacked[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.specs)

    def __len__(self) -> int:
        return len(self._columns.specs)


def _spec(feature: dict[str, Any]) -> tf.TensorSpec:
    dtype = _DTYPES.get(feature["type"], tf.float32)
    return tf.TensorSpec([None, *feature.get("shape", [])], dtype, name=feature["input"])
