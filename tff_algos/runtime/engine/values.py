"""Converts between Python values and the runtime's values (see `tensors.Value`)."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.tensorflow_compat import cpu_tensor, eager_shape
from tff_algos.runtime.contexts import KeptAtSite, Sink, load
from tff_algos.runtime.devices import gpus
from tff_algos.runtime.engine import tensors
from tff_algos.runtime.engine.placed import Gathering, PerClient, Placed, Position, Single
from tff_algos.runtime.engine.tensors import Value


def is_per_client(spec: tff.Type) -> bool:
    return isinstance(spec, tff.FederatedType) and not spec.all_equal


def fields(value: Value, spec: tff.StructType) -> list[Value]:
    """Returns the elements of any Python container, in the order of `spec`."""
    names = tff.structure.name_list_with_nones(spec)
    if attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    elif hasattr(value, "_asdict") and None not in names:
        value = value._asdict()
    if isinstance(value, Mapping):
        if set(value) != set(names):
            raise TypeError(f"Expected {spec}, but got the fields {list(value)}.")
        return [value[name] for name in names]
    if not isinstance(value, Sequence | tff.structure.Struct) or len(value) != len(names):
        raise TypeError(f"Expected {spec}, but got a {type(value).__name__} that does not fit it.")
    return list(value)


def from_python(value: Value, spec: tff.Type, cohort_sizes: set[int]) -> Value:
    """Checks and converts an argument. Adds the length of each `CLIENTS` list to `cohort_sizes`."""
    if isinstance(spec, tff.TensorType):
        return _tensor(value, spec)
    if isinstance(spec, tff.StructType):
        pairs = zip(fields(value, spec), spec, strict=True)
        return tuple(from_python(field, element, cohort_sizes) for field, element in pairs)
    if isinstance(spec, tff.SequenceType):
        if isinstance(value, tf.data.Dataset):
            return _dataset(value, spec)
        return [from_python(element, spec.element, cohort_sizes) for element in value]
    if not isinstance(spec, tff.FederatedType):
        raise TypeError(f"The local runtime takes no argument of type {spec}.")
    if spec.all_equal:
        member = from_python(value, spec.member, cohort_sizes)
        return Single(lambda: member)
    if not isinstance(value, list | tuple):
        raise TypeError(f"Expected a list with one entry for each client, for {spec}.")
    cohort_sizes.add(len(value))
    return per_client(value, spec)


def per_client(members: Value, spec: tff.FederatedType) -> PerClient:
    """Returns a node that loads and converts `members[position]` when that client's turn comes."""
    return PerClient(
        lambda position: from_python(load(members[position]), spec.member, set()), Position()
    )


def _tensor(value: Value, spec: tff.TensorType) -> tf.Tensor:
    if _needs_no_conversion(value, spec):
        return value
    dtype = tensors.dtype_of(spec)
    if isinstance(value, np.ndarray | np.generic) and dtype != tf.string:
        if not np.can_cast(value.dtype, spec.dtype, "same_kind"):
            raise TypeError(f"Expected {spec}, but got an array of {value.dtype}.")
        value = np.asarray(value, spec.dtype)
        if not gpus() and _needs_no_conversion(tensor := cpu_tensor(value, dtype), spec):
            return tensor
    tensor = tf.convert_to_tensor(value, dtype)
    if not tensor.shape.is_compatible_with(spec.shape):
        raise TypeError(f"Expected {spec}, but got a tensor of shape {tensor.shape}.")
    return tensor


def _needs_no_conversion(value: Value, spec: tff.TensorType) -> bool:
    """Checks a cached client fast. TensorFlow's checks would take a tenth of a small round."""
    shape, wanted = eager_shape(value), spec.shape or ()
    if shape is None or value.dtype.as_numpy_dtype != spec.dtype.type:
        return False
    return len(shape) == len(wanted) and all(
        size in (None, actual) for actual, size in zip(shape, wanted, strict=True)
    )


def _dataset(dataset: tf.data.Dataset, spec: tff.SequenceType) -> tf.data.Dataset:
    element = tff.types.tensorflow_to_type(dataset.element_spec)
    if not spec.element.is_assignable_from(element):
        raise TypeError(f"Expected {spec}, but got a dataset of {element}.")
    return dataset


def elements(sequence: Value, element_type: tff.Type) -> Iterator[Value]:
    if isinstance(sequence, list):
        return iter(sequence)
    return (from_python(element, element_type, set()) for element in sequence)


def gather(result: Value, spec: tff.Type, sink: Sink) -> Value:
    """Replaces each per-client result with a node that gathers it, through `sink`, in a list."""
    if isinstance(spec, tff.StructType):
        return tuple(gather(*pair, sink) for pair in zip(result, spec, strict=True))
    if not is_per_client(spec):
        return result
    return Gathering(
        result, spec.member, lambda position, value: sink(position, to_python(value, spec.member))
    )


def placed_in(result: Value) -> list[Placed]:
    return [node for node in tensors.flatten(result) if isinstance(node, Placed)]


def to_python(value: Value, spec: tff.Type) -> Value:
    """Returns NumPy values, in the containers that the computation was written with."""
    if isinstance(value, KeptAtSite):
        return value
    if isinstance(spec, tff.FederatedType):
        return to_python(value.value, spec.member) if spec.all_equal else value.value
    if isinstance(spec, tff.SequenceType):
        return tensors.from_tensor(tensors.to_tensor(value, spec), spec)
    if isinstance(spec, tff.StructType):
        return contain([to_python(*pair) for pair in zip(value, spec, strict=True)], spec)
    if not isinstance(spec, tff.TensorType):
        raise TypeError(f"The local runtime returns no value of type {spec}.")
    return value.numpy()


def contain(items: list[Value], spec: tff.StructType) -> Value:
    """Puts `items` in the Python container of `spec`."""
    names = tff.structure.name_list_with_nones(spec)
    container = spec.python_container or (OrderedDict if any(names) else tuple)
    if not any(names):
        return container(items)
    named = dict(zip(names, items, strict=True))
    return container(named) if issubclass(container, Mapping) else container(**named)
