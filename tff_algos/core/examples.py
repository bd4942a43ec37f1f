"""Converts a user's examples to the whole tensors that a client holds."""

import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.tensorflow_compat import eager_shape, numpy_view
from tff_algos.core.types import Client, checked

_MAX_ROWS = 2**31 - 1


def make_client(data: Any, id: int | str, network: Network) -> Client:
    """Makes a cohort member. A text `id` becomes a number that is the same on every machine."""
    if isinstance(id, str):
        id = int.from_bytes(hashlib.sha256(id.encode()).digest()[:7])
    x, y = as_tensors(data, network)
    return {"id": tf.constant(id, tf.int64), "x": x, "y": y}


def as_tensors(data: Any, network: Network) -> tuple[tf.Tensor, tf.Tensor]:
    """Converts a pair `(x, y)`, or a `tf.data.Dataset` of pairs, batched or not, to two tensors.
    A classifier's labels may be whole numbers or one-hot rows."""
    x_spec, y_spec = network.rows_spec
    x, y = _joined(data, x_spec) if isinstance(data, tf.data.Dataset) else data
    x, y = tf.cast(x, x_spec.dtype), tf.convert_to_tensor(y)
    if network.task.has_classes and _are_class_indices(y, x, network.classes):
        return x, y
    if y.dtype == tf.string:
        raise InputError("A client's targets must be numbers. Give each class its index.")
    if network.task.has_classes:
        return x, _class_indices(tf.cast(y, tf.float64), tf.shape(x)[0], network.classes)
    y = tf.reshape(tf.cast(y, y_spec.dtype), [-1, *y_spec.shape[1:]])
    return x, checked(
        y, tf.equal(tf.shape(x)[0], tf.shape(y)[0]), f"Give a client targets of {y_spec.shape}."
    )


def _joined(data: tf.data.Dataset, spec: tf.TensorSpec) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns all inputs, and all targets as [rows, width]."""

    def as_batch(*element: Any) -> tuple[tf.Tensor, tf.Tensor]:
        x, y = (element[0]["x"], element[0]["y"]) if len(element) == 1 else element
        x = tf.reshape(x, [-1, *spec.shape[1:]])
        rows = tf.shape(x)[0]
        return x, tf.reshape(y, [rows, tf.size(y) // tf.maximum(rows, 1)])

    whole = data.map(as_batch).unbatch().batch(_MAX_ROWS)
    nothing = as_batch(*(tf.zeros([0], part.dtype) for part in whole.element_spec))
    return whole.concatenate(tf.data.Dataset.from_tensors(nothing)).take(1).get_single_element()


def _are_class_indices(y: tf.Tensor, x: tf.Tensor, classes: int) -> bool:
    """Says whether `y` needs no conversion. `_class_indices` takes longer than reading a client."""
    shape = eager_shape(y)
    if shape is None or y.dtype != tf.int32 or shape != (eager_shape(x) or ())[:1]:
        return False
    return bool(np.all((numpy_view(y) >= 0) & (numpy_view(y) < classes)))


def _class_indices(y: tf.Tensor, rows: tf.Tensor, classes: int) -> tf.Tensor:
    values = tf.reshape(y, [-1])
    is_one_hot = (classes > 1) & (rows > 0) & tf.equal(tf.size(values), rows * classes)

    def from_one_hot() -> tuple[tf.Tensor, tf.Tensor]:
        table = tf.reshape(values, [-1, classes])
        labels = tf.argmax(table, axis=1, output_type=tf.int32)
        return labels, tf.reduce_all(tf.equal(table, tf.one_hot(labels, classes, dtype=y.dtype)))

    def from_numbers() -> tuple[tf.Tensor, tf.Tensor]:
        labels = tf.clip_by_value(tf.cast(values, tf.int32), 0, classes - 1)
        exact = tf.reduce_all(tf.equal(tf.cast(labels, y.dtype), values))
        return labels, exact & tf.equal(tf.size(labels), rows)

    labels, is_valid = tf.cond(is_one_hot, from_one_hot, from_numbers)
    return checked(
        labels,
        is_valid,
        f"The model has {classes} classes, so each row of a client needs one label: a whole number "
        f"from 0 to {classes - 1}, or a one-hot row of that many classes.",
    )
