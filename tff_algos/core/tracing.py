"""Traces a computation once for a whole process, however many runs need it.

Two functions give the same graph if they have the same code, and refer to equal values. What
differs from run to run, such as the seed, is an argument of the graph instead.
"""

import enum
import functools
import hashlib
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import cachetools
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested

_PACKAGES = ("keras_models.", "tff_algos.", "tensorflow_federated.python.learning.optimizers.")
_PLAIN = (type(None), int, float, str, bytes, enum.Enum, frozenset, tf.TensorSpec, tf.DType)
_traced: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(256)
_T = TypeVar("_T")


class _Incomparable(Exception):
    """A function refers to something whose behaviour its value does not decide."""


def reusable(constants: Nested, *specs: Nested) -> Callable[[Callable[..., Any]], tff.Computation]:
    """Works as `tff.tensorflow.computation(*specs)`, but reuses the graph of an equal function.

    The function takes the arrays `constants` first, and then two arguments or more. It gets the
    constants as tensors, so that its graph suits any values of them.
    """

    def decorate(function: Callable[..., Any]) -> tff.Computation:
        def call(arguments: tff.Value) -> tff.Value:
            fixed = tff.to_value(constants, None)
            graph = once(_with_constants, function, fixed.type_signature, arguments.type_signature)
            return graph(fixed, arguments)

        parameter = [tff.types.tensorflow_to_type(specs)] if specs else []
        return tff.federated_computation(call, *parameter)

    return decorate


def _with_constants(function: Callable[..., Any], *signature: tff.Type) -> tff.Computation:
    return tff.tensorflow.computation(lambda fixed, rest: function(fixed, *rest), *signature)


def traced(*specs: Nested) -> Callable[[Callable[..., Any]], tff.Computation]:
    """Works as `reusable`, for a function that takes no constants."""
    return lambda function: once(_computation, function, *specs)


def _computation(function: Callable[..., Any], *specs: Nested) -> tff.Computation:
    return tff.tensorflow.computation(function, *specs)


def once(build: Callable[..., _T], *arguments: object) -> _T:
    """Returns `build(*arguments)`, or what an equal call has returned. Nobody may change that."""
    key = key_of((build, arguments))
    built = _traced.get(key) or build(*arguments)
    if key:
        _traced[key] = built
    return built


def key_of(value: object) -> Hashable | None:
    """Returns a key that is equal only for values that act alike, or None for users' code.

    An object may list in `untraced` the attributes that no graph reads through it, or give its key
    itself as `identity`.
    """
    try:
        return _key(value)
    except _Incomparable:
        return None


def _type_key(type_: tff.Type) -> Hashable:
    """Equal types may differ in their Python containers, which a computation's results have."""
    return type_, getattr(type_, "python_container", None), *map(_type_key, type_.children())


def _key(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, tff.Type):
        return _type_key(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, list | tuple | dict):
        return type(value), *map(_key, value.items() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return _key((value.func, value.args, value.keywords))
    if isinstance(value, types.MethodType):
        return _key((value.__func__, value.__self__))
    if not getattr(value, "__module__", "").startswith(_PACKAGES):
        raise _Incomparable
    if isinstance(value, type):
        return value
    if isinstance(value, types.FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _key((captured, value.__defaults__, value.__kwdefaults__))
    if hasattr(value, "identity"):
        if value.identity is None:
            raise _Incomparable
        return type(value), _key(value.identity)
    skipped = getattr(value, "untraced", ())
    return type(value), _key({k: v for k, v in vars(value).items() if k not in skipped})
