"""Names the models, functions and classes that a Python caller passes, since runs store only text.

A name is `NAME@DIGEST`, and stands for its object only in this process. The digest is of the code
and of the values that it reads, so no run is reused or resumed after either has been edited. It
does not cover files that the code opens, nor what is inside most objects of libraries.
"""

import argparse
import functools
import hashlib
import inspect
import pkgutil
import re
import sys
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from keras_models.base.errors import InputError

NAME = re.compile(r"\w+@[0-9a-f]{8}(\.[0-9a-f]{8})?")  # a model's weights have the second digest
_PACKAGES = ("keras_models", "pipelines", "tff_algos", "tfx_artifacts")
# Those of a Keras model, a Keras loss, a tensor, a data frame and an array.
_CONTENT_METHODS = ("get_weights", "get_config", "numpy", "to_numpy", "tobytes")
_objects: dict[str, Any] = {}


def is_name(text: object) -> bool:
    return isinstance(text, str) and bool(NAME.fullmatch(text))


def named(value: Any, title: str | None = None, digest: str | None = None) -> str:
    """Returns the name of a function or a class, and keeps it for `resolve`."""
    inner = getattr(value, "func", value)  # of a partial
    title = title or getattr(inner, "__name__", type(inner).__name__)
    name = re.sub(r"\W", "", title) + f"@{digest or digest_of(value)}"
    _objects[name] = _objects[without_weights(name)] = value
    return name


def without_weights(name: str) -> str:
    """Cuts a model's name to its architecture, which is all that a stored run still needs."""
    return name.partition(".")[0] if is_name(name) else name


def resolve(name: str) -> Any:
    """Returns the object of such a name, or imports `module:function`."""
    if not is_name(name):
        return pkgutil.resolve_name(name)
    if (found := _objects.get(name, _objects.get(without_weights(name)))) is None:
        raise InputError(
            f"{name} was passed to fedweave in another Python process. Pass it again, unchanged, "
            "to pipelines.train(data, out, resume=True, ...)."
        )
    return found


def digest_of(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _parts(value, {}):
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:8]


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Yields what decides how `value` acts. Of installed code it takes only the names."""
    if isinstance(value, str | bytes | int | float | PurePath | None):
        yield value
    elif id(value) not in seen:
        seen[id(value)] = value  # which keeps its id from being used again
        yield type(value).__name__
        for part in _contents(value):
            yield from _parts(part, seen)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [*value] if isinstance(value, list | tuple) else sorted(value, key=repr)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.MethodType | classmethod | staticmethod | property):
        return [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
    if isinstance(value, type | types.FunctionType | types.ModuleType):
        return _definition(value) if _is_own(value) else [value.__name__]
    for name in _CONTENT_METHODS:
        if callable(method := getattr(value, name, None)):
            return [method()]
    has_settings = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    is_open = has_settings or _is_own(type(value))
    return [type(value), getattr(value, "__dict__", None)] if is_open else []


def _is_own(value: Any) -> bool:
    """Tells whether a module, a class or a function is the user's, and not a library's."""
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__ or ""
    if name.partition(".")[0] in (*sys.stdlib_module_names, *_PACKAGES):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" or (bool(file) and not re.search("(site|dist)-packages", file))


def _definition(value: Any) -> list[Any]:
    if not isinstance(value, types.FunctionType):
        members = {n: m for n, m in vars(value).items() if callable(m) or not n.startswith("__")}
        return [getattr(value, "__bases__", ()), members]
    read = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
    captured = inspect.getclosurevars(value).nonlocals
    return [value.__code__, value.__defaults__, value.__kwdefaults__, captured, read]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
