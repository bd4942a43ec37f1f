"""Implements TFF's intrinsics. Those on placed values only add nodes to a lazy graph."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.runtime.engine import tensors, values
from tff_algos.runtime.engine.placed import (
    Declared,
    PerClient,
    Placed,
    Reduction,
    Selection,
    Single,
    declaration_in,
)
from tff_algos.runtime.engine.tensors import Value


class UnsupportedComputationError(NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"fedweave's local runtime can't run {what}. Try TFF's own runtime: leave out "
            "use_local_runtime(), or pass --runtime tff."
        )


def implement(uri: str, signature: tff.FunctionType) -> Callable[[Value], Value]:
    if uri not in _INTRINSICS:
        raise UnsupportedComputationError(f"the intrinsic {uri}")
    return functools.partial(_INTRINSICS[uri], signature)


def _apply(function: Callable[..., Value], *inputs: Placed) -> Placed:
    """Applies `function` at each client, or once if every input is the same for all clients."""
    shared = all(isinstance(source, Single) for source in inputs)
    return (Single if shared else PerClient)(function, *inputs)


def _map(signature: tff.FunctionType, arguments: Value) -> Placed:
    """Runs for each client even on a broadcast value, since the function may draw randomly."""
    function, source = arguments
    if declaration := declaration_in(signature.result.member):
        return Declared(function, source, declaration, signature.result.member[0])
    return PerClient(function, source)


def _zip(_: tff.FunctionType, struct: Value) -> Placed:
    return _apply(lambda *members: tensors.pack(struct, iter(members)), *values.placed_in(struct))


def _aggregate(signature: tff.FunctionType, arguments: Value) -> Placed:
    source, zero, accumulate, merge, report = arguments
    total = Reduction(
        lambda value: accumulate((zero, value)),
        source,
        spec=signature.parameter[0].member,
        merge=lambda left, right: merge((left, right)),
        empty=lambda: zero,
    )
    return Single(report, total)


def _reduce(
    operation: Callable[..., tf.Tensor],
    identity: Callable[[tf.DType], Value],
    signature: tff.FunctionType,
    source: Placed,
    terms: Callable[[Value], list[Value]] = tensors.flatten,
    source_spec: tff.Type | None = None,
) -> Placed:
    """Reduces over the cohort. Partial results are flat lists, which merge faster than structs."""
    spec = signature.result.member

    def merge(left: list[Value], right: list[Value]) -> list[Value]:
        with np.errstate(all="ignore"):  # TensorFlow does not warn of an overflow either
            return [*map(operation, left, right)]

    total = Reduction(
        terms,
        source,
        spec=spec if source_spec is None else source_spec,
        is_sum=operation is tensors.add,
        merge=merge,
        empty=lambda: tensors.flatten(_filled(spec, identity)),
    )
    like = tensors.build(spec)
    return Single(lambda flat: tensors.pack(like, map(tf.convert_to_tensor, flat)), total)


def _filled(spec: tff.Type, fill: Callable[[tf.DType], Value]) -> Value:
    def tensor(leaf: tff.TensorType) -> tf.Tensor:
        dtype = tensors.dtype_of(leaf)
        return tf.constant(fill(dtype), dtype, [size or 0 for size in leaf.shape])

    return tensors.build(spec, tensor)


_sum = functools.partial(_reduce, tensors.add, lambda _: 0)


def _secure_sum(
    largest: Callable[[int], int], signature: tff.FunctionType, arguments: Value
) -> Placed:
    """Checks the range of a secure sum's inputs, and adds them. Real sites mask any sum."""
    source, limits = arguments

    def checked(value: Value) -> Value:
        limit_of_each = (
            tensors.flatten(limits) if isinstance(limits, tuple) else itertools.repeat(limits)
        )
        for tensor, limit in zip(tensors.flatten(value), limit_of_each, strict=False):
            array, bound = tensor.numpy(), largest(int(limit))
            if array.size and not 0 <= array.min() <= array.max() <= bound:
                raise ValueError(f"A secure sum got a value outside 0 to {bound}.")
        return value

    return _sum(signature, _apply(checked, source))


def _weighted_mean(signature: tff.FunctionType, arguments: tuple[Placed, Placed]) -> Placed:
    def weighted(pair: Value) -> list[Value]:
        with np.errstate(all="ignore"):
            return [tensors.weigh(tensor, pair[1]) for tensor in tensors.flatten(pair[0])]

    def divide(total: Value, weight: Value) -> Value:
        return tensors.map_tensors(lambda tensor: tensor / tf.cast(weight, tensor.dtype), total)

    # Both sums read the pair, so that they run in one pass and leave out the same missing clients.
    pairs = _zip(signature, arguments)
    is_weighted = isinstance(signature.parameter, tff.StructType)
    weight_spec = signature.parameter[1].member if is_weighted else np.float32
    spec = tff.StructType([signature.result.member, weight_spec])
    total = _sum(signature, pairs, weighted, spec)
    weight_sum = tff.FunctionType(None, tff.FederatedType(weight_spec, tff.SERVER))
    return Single(divide, total, _sum(weight_sum, pairs, lambda pair: [pair[1]], spec))


def _mean(signature: tff.FunctionType, source: Placed) -> Placed:
    return _weighted_mean(signature, (source, Single(lambda: tf.ones([]))))


def _select(_: tff.FunctionType, arguments: Value) -> Placed:
    client_keys, max_key, server_value, select = arguments

    def fetch(keys: tf.Tensor, limit: tf.Tensor, whole: Value) -> list[Value]:
        wanted = keys.numpy()
        if wanted.size and not 0 <= wanted.min() <= wanted.max() <= int(limit):
            raise ValueError(f"federated_select got the keys {wanted}, outside 0 to {int(limit)}.")
        return [select((whole, tf.constant(key))) for key in wanted]

    return Selection(fetch, client_keys, max_key, server_value)


def _sequence_reduce(signature: tff.FunctionType, arguments: Value) -> Value:
    sequence, total, operation = arguments
    for element in values.elements(sequence, signature.parameter[0].element):
        total = operation((total, element))
    return total


def _sequence_map(signature: tff.FunctionType, arguments: Value) -> list[Value]:
    function, sequence = arguments
    return list(map(function, values.elements(sequence, signature.parameter[1].element)))


def _sequence_sum(signature: tff.FunctionType, sequence: Value) -> Value:
    add = functools.partial(tensors.map_tensors, tf.add)
    zero = _filled(signature.result, lambda _: 0)
    return functools.reduce(add, values.elements(sequence, signature.result), zero)


_INTRINSICS: dict[str, Callable[[tff.FunctionType, Value], Value]] = {
    "federated_aggregate": _aggregate,
    "federated_apply": lambda _, arguments: Single(*arguments),
    "federated_broadcast": lambda _, source: source,
    "federated_eval_at_clients": lambda _, function: PerClient(lambda: function(None)),
    "federated_eval_at_server": lambda _, function: Single(lambda: function(None)),
    "federated_map": _map,
    "federated_map_all_equal": lambda _, arguments: _apply(*arguments),
    "federated_max": functools.partial(_reduce, tf.maximum, lambda dtype: dtype.min),
    "federated_mean": _mean,
    "federated_min": functools.partial(_reduce, tf.minimum, lambda dtype: dtype.max),
    "federated_secure_sum": functools.partial(_secure_sum, lambda bound: bound),
    "federated_secure_sum_bitwidth": functools.partial(_secure_sum, lambda bits: 2**bits - 1),
    "federated_select": _select,
    "federated_sum": _sum,
    "federated_value_at_clients": lambda _, value: Single(lambda: value),
    "federated_value_at_server": lambda _, value: Single(lambda: value),
    "federated_weighted_mean": _weighted_mean,
    "federated_zip_at_clients": _zip,
    "federated_zip_at_server": _zip,
    "sequence_map": _sequence_map,
    "sequence_reduce": _sequence_reduce,
    "sequence_sum": _sequence_sum,
}
