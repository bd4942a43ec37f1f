"""Packs a text or an image, and a table's columns, into one float row.

Rounds, gates and caches then see a single tensor. A model starts by splitting the row again, with
built-in layers only.
"""

import math
from collections.abc import Sequence
from types import ModuleType

import keras
import tensorflow as tf

from keras_models.core.topology import Symbolic

# Token ids are packed as small fractions, or they would swamp a gate that reads the whole row.
# Dividing by a power of two is exact.
_TOKEN_SCALE = 2.0**15


def pack(main: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    """Joins images or int32 token ids, [rows, ...], and a table, [rows, width], into flat rows."""
    if main.dtype == tf.int32:
        main = tf.cast(main, tf.float32) / _TOKEN_SCALE
    return tf.concat([tf.reshape(main, [-1, main.shape[1:].num_elements()]), table], axis=1)


def packed_input(
    shape: tuple[int, ...], table_width: int, tokens: int, library: ModuleType = keras
) -> tuple[Symbolic, Symbolic, Symbolic]:
    """Returns an input for packed rows, its text or image of `shape`, and its table."""
    size = math.prod(shape)
    row = library.Input([size + table_width], name="packed_row")
    main = take(row, 0, shape, "main", library)
    if tokens:
        main = library.layers.Rescaling(_TOKEN_SCALE, name="unpacked_ids")(main)
    return row, main, take(row, size, [table_width], "table", library)


def take(
    rows: Symbolic, start: int, shape: Sequence[int], name: str, library: ModuleType
) -> Symbolic:
    """Returns the values of flat `rows` from `start` on, as [rows, *shape]."""
    layers, width = library.layers, rows.shape[1]
    column = layers.Reshape([width, 1], name=f"column_for_{name}")(rows)
    cut = layers.Cropping1D((start, width - start - math.prod(shape)), name=f"cut_{name}")(column)
    return layers.Reshape(tuple(shape), name=f"unpacked_{name}")(cut)
