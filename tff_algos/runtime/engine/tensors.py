"""Converts between the runtime's nested values and the flat tensors that a graph takes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.tensorflow_compat import has_device_scope, numpy_view
from tff_algos.runtime.devices import gpus

# Inside the runtime a tensor is an eager tensor, a struct is a tuple, a sequence is a list or a
# `tf.data.Dataset`, a function is a callable, and a placed value is a `Placed` node.
Value = Any
_ARRAYS = (np.ndarray, np.generic)


def dtype_of(tensor_type: tff.TensorType) -> tf.DType:
    return tf.string if tensor_type.dtype.kind in "US" else tf.as_dtype(tensor_type.dtype)


def map_tensors(function: Callable[..., Value], *structs: Value) -> Value:
    if isinstance(structs[0], tuple):
        return tuple([map_tensors(function, *group) for group in zip(*structs, strict=True)])
    return function(*structs)


def add(left: Value, right: Value) -> Value:
    """Adds tensors or earlier results of `add`, which it may overwrite. Without a GPU it uses
    NumPy, because an eager op would take longer than most of these sums, and allocate each time."""
    if gpus():
        return tf.add(left, right)
    reusable = left if _is_reusable(left) else right if _is_reusable(right) else None
    return np.add(_view(left), _view(right), out=reusable)


def weigh(tensor: tf.Tensor, weight: tf.Tensor) -> Value:
    """Multiplies a tensor by a scalar, in the form that `add` is fastest on."""
    if gpus():
        return tensor * tf.cast(weight, tensor.dtype)
    values = _view(tensor)
    return values * values.dtype.type(_view(weight))


def on_own_device(inputs: list[Value]) -> list[Value]:
    """Copies a graph's numbers to the device that will run it. Left where they are, those that
    enter a loop, such as a client's rows and weights, would cross in each of its steps."""
    if not (gpus() or has_device_scope()):
        return inputs
    return [tf.identity(t) if tf.as_dtype(t.dtype).is_numeric else t for t in inputs]


def _is_reusable(value: Value) -> bool:
    return type(value) is np.ndarray and value.flags.writeable


def _view(value: Value) -> Value:
    return value if isinstance(value, _ARRAYS) else numpy_view(value)


def build(spec: tff.Type, leaf: Callable[[tff.Type], Value] = lambda leaf: leaf) -> Value:
    """Returns nested tuples in the shape of `spec`, with `leaf(type)` for each non-struct."""
    if isinstance(spec, tff.StructType):
        return tuple(build(element, leaf) for element in spec)
    return leaf(spec)


def flatten(value: Value) -> list[Value]:
    if not isinstance(value, tuple):
        return [value]
    flat = []
    for element in value:
        if isinstance(element, tuple):
            flat += flatten(element)
        else:
            flat.append(element)
    return flat


def pack(like: Value, remaining: Iterator[Value]) -> Value:
    """Reverses `flatten`: nests the items of `remaining` as `like` is nested."""
    if not isinstance(like, tuple):
        return next(remaining)
    return tuple(
        [pack(part, remaining) if isinstance(part, tuple) else next(remaining) for part in like]
    )


def leaves(spec: tff.Type | None) -> list[tff.Type]:
    return [] if spec is None else flatten(build(spec))


def spec_of(spec: tff.Type) -> tf.TensorSpec:
    if isinstance(spec, tff.SequenceType):
        return tf.TensorSpec([], tf.variant)
    return tf.TensorSpec(spec.shape, dtype_of(spec))


def to_tensor(value: Value, spec: tff.Type) -> tf.Tensor:
    if not isinstance(spec, tff.SequenceType):
        return value
    if isinstance(value, list):
        return _as_variant(value, leaves(spec.element))
    return tf.data.experimental.to_variant(value)


def from_tensor(tensor: tf.Tensor, spec: tff.Type) -> Value:
    if not isinstance(spec, tff.SequenceType):
        return tensor
    return tf.data.experimental.from_variant(
        tensor, tff.types.type_to_tf_tensor_specs(spec.element)
    )


def _as_variant(elements: list[Value], parts: list[tff.Type]) -> tf.Tensor:
    """Makes a dataset of `elements` with raw ops, as `tf.data`'s Python layer takes 1 ms."""
    specs = [spec_of(leaf) for leaf in parts]
    shapes, types = [spec.shape for spec in specs], [spec.dtype for spec in specs]
    if not elements:
        nothing = tuple(tf.zeros([0, *(n or 0 for n in spec.shape)], spec.dtype) for spec in specs)
        return tf.raw_ops.TensorSliceDataset(components=nothing, output_shapes=shapes)
    if len(elements) == 1:
        return tf.raw_ops.TensorDataset(components=flatten(elements[0]), output_shapes=shapes)
    middle = len(elements) // 2
    return tf.raw_ops.ConcatenateDataset(
        input_dataset=_as_variant(elements[:middle], parts),
        another_dataset=_as_variant(elements[middle:], parts),
        output_types=types,
        output_shapes=shapes,
    )
