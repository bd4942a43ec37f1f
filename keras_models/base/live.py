"""Names the models, functions and classes that a Python caller passes, since runs store only text.

A name is `NAME@DIGEST`, and stands for its object only in this process. The digest is of the code
and of the values that it reads, so no run is reused or resumed after either has been edited.
"""

import functools
import hashlib
import inspect
import pkgutil
import re
import types
from collections.abc import Iterator
from typing import Any

from keras_models.base.errors import InputError

NAME = re.compile(r"\w+@[0-9a-f]{8}(\.[0-9a-f]{8})?")  # a model's weights have the second digest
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
    module = getattr(getattr(value, "func", value), "__module__", None)
    for part in _parts(value, module, {}):
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:8]


def _parts(value: Any, module: str | None, seen: dict[int, Any]) -> Iterator[Any]:
    """Yields what decides how `value` acts. It follows only code of the user's own `module`."""
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif id(value) not in seen:
        seen[id(value)] = value  # which keeps its id from being used again
        yield type(value).__name__
        for part in _contents(value, module):
            yield from _parts(part, module, seen)


def _contents(value: Any, module: str | None) -> list[Any]:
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
        is_own = getattr(value, "__module__", None) == module
        return _definition(value) if is_own else [value.__name__]
    if hasattr(value, "get_weights"):
        return value.get_weights()
    if hasattr(value, "get_config"):  # such as a Keras loss
        return [value.get_config()]
    if hasattr(value, "tobytes"):
        return [value.tobytes()]
    return (
        [type(value), getattr(value, "__dict__", None)] if type(value).__module__ == module else []
    )


def _definition(value: Any) -> list[Any]:
    if isinstance(value, type):
        members = {n: m for n, m in vars(value).items() if callable(m) or not n.startswith("__")}
        return [value.__bases__, members]
    read = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
    captured = inspect.getclosurevars(value).nonlocals
    return [value.__code__, value.__defaults__, value.__kwdefaults__, captured, read]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
