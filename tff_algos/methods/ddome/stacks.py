"""Changes some rows of stacked weights and of their optimizer's state, and leaves the others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.core.structures import Nested, Tensors, Update, take
from tff_algos.aggregators.top_k import ExpertUpdates
from tff_algos.client.loop import Optimizer
from tff_algos.core import process

Stack = tuple[Any, Update]  # the optimizer's state and the weights, both with a row for each key
_ALIGNMENT = 64  # bytes. TensorFlow reads only such memory without copying it


def repeated(row: Nested, count: int) -> Nested:
    return tf.nest.map_structure(lambda one: tf.repeat([one], count, axis=0), row)


def step_rows(
    optimizer: Optimizer,
    stack: Stack,
    held: ExpertUpdates,
    constrain: Callable[[Tensors], Tensors] = lambda trainable: trainable,
) -> ExpertUpdates:
    """Takes a server step for each row that has an update, and returns only those rows."""

    def step(row: Any) -> Stack:
        moments, new = process.apply_update(optimizer, *row)
        return moments, new._replace(trainable=constrain(new.trainable))

    one_row = tf.nest.map_structure(lambda rows: tf.TensorSpec(rows.shape[1:], rows.dtype), stack)
    given = *take(stack, held.keys), held.values
    return ExpertUpdates(held.keys, tf.map_fn(step, given, fn_output_signature=one_row))


def with_rows(stack: Stack, rows: ExpertUpdates) -> Stack:
    """Returns a copy of `stack` with these rows replaced."""
    return tf.nest.map_structure(
        lambda old, new: tf.tensor_scatter_nd_update(old, rows.keys[:, None], new),
        stack,
        rows.values,
    )


def write_rows(stack: Stack, rows: ExpertUpdates) -> None:
    """Does what `with_rows` does, in place in NumPy arrays."""
    for old, new in zip(*map(tf.nest.flatten, (stack, rows.values)), strict=True):
        old[rows.keys] = new


def shareable(array: np.ndarray) -> np.ndarray:
    """Returns `array` if it suits `as_tensor` and `write_rows`, and otherwise a copy that does."""
    if array.flags.carray and array.ctypes.data % _ALIGNMENT == 0:
        return array
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy: np.ndarray = np.ndarray(
        array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT
    )
    copy[...] = array
    return copy


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """Returns a tensor over the array's own memory. `tf.constant` would copy it."""
    if not array.size:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
