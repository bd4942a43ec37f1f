"""Names computations, so that a real site can build them from its own installed code.

A computation has a name if the run's method lists it in `Method.computations`, or if a function
marked `registered` has built it. A site runs nothing else, and no code is ever sent to it.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

Name = dict[str, Any]  # plain data
Computations = Mapping[str, tff.Computation]  # a method's, by name
_P = ParamSpec("_P")
_T = TypeVar("_T")
_PLAIN = (type(None), bool, int, float, str, np.ndarray, np.generic)

_builders: dict[str, Callable[..., object]] = {}
# The builder, arguments and keywords of each result, by its id, for as long as it lives.
_calls: dict[int, tuple[str, tuple[object, ...], dict[str, object]]] = {}


class NoSuchName(LookupError):
    """An object has no name, or a name has no object."""


def registered(builder: Callable[_P, _T]) -> Callable[_P, _T]:
    """Lets a site call `builder` when the coordinator asks, and run the computation it returns.

    The arguments must be plain data, arrays, `tf.TensorSpec`s or results of registered builders.
    The coordinator chooses them, so register a builder only if no choice of them reveals a row.
    """
    key = f"{builder.__module__}.{builder.__qualname__}"
    _builders[key] = builder

    @functools.wraps(builder, updated=())
    def build(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        result = builder(*arguments, **keywords)
        _calls[id(result)] = key, arguments, keywords
        weakref.finalize(result, _calls.pop, id(result), None)
        return result

    return build


def name_of(target: object, computations: Computations) -> Name:
    """Returns the name from which `build_named` makes an equal object at a site."""
    for name, computation in computations.items():
        if computation is target:
            return {"method": name}
    if _is_plain(target):
        return {"value": target}
    if isinstance(target, tf.TensorSpec):
        return {"shape": target.shape.as_list(), "dtype": target.dtype.name}
    if isinstance(target, list | tuple):
        return {"items": tuple(name_of(item, {}) for item in target)}
    if id(target) not in _calls:
        raise NoSuchName(type(target).__name__)
    builder, arguments, keywords = _calls[id(target)]
    return {
        "builder": builder,
        "arguments": [name_of(argument, {}) for argument in arguments],
        "keywords": {word: name_of(argument, {}) for word, argument in keywords.items()},
    }


def build_named(name: Name, computations: Computations) -> object:
    """Returns the object that a name stands for, or raises `NoSuchName`."""
    match name:
        case {"method": key} if key in computations:
            return computations[key]
        case {"value": value}:
            return value
        case {"shape": shape, "dtype": dtype}:
            return tf.TensorSpec(shape, dtype)
        case {"items": items}:
            return tuple(build_named(item, {}) for item in items)
        case {"builder": key, "arguments": arguments, "keywords": keywords} if key in _builders:
            built = {word: build_named(argument, {}) for word, argument in keywords.items()}
            return _builders[key](*(build_named(argument, {}) for argument in arguments), **built)
    raise NoSuchName(title_of(name))


def title_of(name: Name) -> str:
    """Returns a computation's name in short, for a site's log."""
    return str(name.get("method") or name.get("builder")).rpartition(".")[2]


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)
