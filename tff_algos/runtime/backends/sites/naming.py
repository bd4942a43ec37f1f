"""Names a computation so that a site can build it again from its own installed code.

A name starts at a root, and follows attributes and items from there. A root is either an object
that both sides build from the run's options, such as the method, or the result of a function that
is marked `rebuildable`. Nothing else has a name, so a site runs nothing else.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import cachetools
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

Name = dict[str, Any]  # plain data
Roots = Mapping[str, Callable[[], object]]
_P = ParamSpec("_P")
_T = TypeVar("_T")
_PLAIN = (type(None), bool, int, float, str, np.ndarray, np.generic)
_LIBRARIES = ("builtins", "keras", "tf_keras", "tensorflow", "tensorflow_federated", "numpy")
_CACHED_BUILDS = 64


class _Recipe(NamedTuple):
    result: weakref.ref[object]
    builder: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]
    path: list[object]  # of `result` in what the builder returned


_builders: dict[str, Callable[..., object]] = {}
_recipes: dict[int, _Recipe] = {}  # by the id of the result, for as long as that lives


class NoSuchName(LookupError):
    """An object has no name, or a name has no object."""


def rebuildable(builder: Callable[_P, _T]) -> Callable[_P, _T]:
    """Lets a site call `builder` when the coordinator asks, and run the computations it gives.

    The arguments must be plain data, arrays, or objects that have names. The coordinator chooses
    them, so mark a builder only if no choice of them makes its computation reveal a row.
    """
    key = f"{builder.__module__}.{builder.__qualname__}"
    _builders[key] = builder

    @functools.wraps(builder, updated=())
    def build(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        result = builder(*arguments, **keywords)
        is_dict = isinstance(result, dict)  # which takes no weak reference
        for path, part in (([k], v) for k, v in _children(result)) if is_dict else [([], result)]:
            reference = weakref.ref(part, functools.partial(_recipes.pop, id(part)))
            _recipes[id(part)] = _Recipe(reference, key, arguments, keywords, path)
        return result

    return build


def name_of(target: object, roots: Roots) -> Name:
    """Returns the name from which a `Builder` with equal `roots` makes an equal object."""
    if _is_plain(target):
        return {"value": target}
    if isinstance(target, tf.TensorSpec):
        return {"shape": target.shape.as_list(), "dtype": target.dtype.name}
    if id(target) in _recipes:
        return _built_name(_recipes[id(target)], [], roots)
    for root, get in roots.items():
        if (path := _path_to(target, get())) is not None:
            return {"root": root, "path": path}
    for recipe in [*_recipes.values()]:
        if (path := _path_to(target, recipe.result())) is not None:
            return _built_name(recipe, path, roots)
    if type(target) in (list, tuple):
        return {"items": type(target)(name_of(one, roots) for one in target)}  # type: ignore
    raise NoSuchName(type(target).__name__)


def title_of(name: Name) -> str:
    """Returns a name in short, for people."""
    start = name.get("root") or str(name.get("builder")).rpartition(".")[2]
    return ".".join(map(str, [start, *name.get("path", ())]))


class Builder:
    """Makes the objects that names stand for, and keeps the latest."""

    def __init__(self, roots: Roots, key_of: Callable[[object], Hashable]) -> None:
        self._roots, self._key_of = roots, key_of
        self._built: cachetools.LRUCache[Hashable, object] = cachetools.LRUCache(_CACHED_BUILDS)

    def build(self, name: Name) -> object:
        if "value" in name:
            return name["value"]
        if "dtype" in name:
            return tf.TensorSpec(name["shape"], name["dtype"])
        if "items" in name:
            return type(name["items"])(map(self.build, name["items"]))
        found = self._start(name)
        for step in name["path"]:
            if isinstance(getattr(type(found), str(step), None), functools.cached_property):
                getattr(found, step)
            if step not in (children := dict(_children(found))):
                raise NoSuchName(title_of(name))
            found = children[step]
        return found

    def _start(self, name: Name) -> object:
        if name.get("root") in self._roots:
            return self._roots[name["root"]]()
        if name.get("builder") not in _builders:
            raise NoSuchName(title_of(name))
        key = self._key_of({**name, "path": []})
        if key not in self._built:
            keywords = {word: self.build(own) for word, own in name["keywords"].items()}
            arguments = map(self.build, name["arguments"])
            self._built[key] = _builders[name["builder"]](*arguments, **keywords)
        return self._built[key]


def _built_name(recipe: _Recipe, path: list[object], roots: Roots) -> Name:
    return {
        "builder": recipe.builder,
        "arguments": [name_of(one, roots) for one in recipe.arguments],
        "keywords": {word: name_of(one, roots) for word, one in recipe.keywords.items()},
        "path": [*recipe.path, *path],
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


def _path_to(target: object, root: object) -> list[object] | None:
    """Searches breadth first, so the path is a shortest one."""
    waiting: collections.deque[tuple[object, list[object]]] = collections.deque([(root, [])])
    seen = {id(root)}
    while waiting:
        found, path = waiting.popleft()
        if found is target:
            return path
        for step, child in _children(found):
            if id(child) not in seen and not isinstance(child, _PLAIN):
                seen.add(id(child))
                waiting.append((child, [*path, step]))
    return None


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        yield from ((key, one) for key, one in value.items() if isinstance(key, str | int))
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, tff.templates.IterativeProcess):
        yield from {**vars(value), "next": value.next}.items()
    elif type(value).__module__.partition(".")[0] not in _LIBRARIES:
        yield from getattr(value, "__dict__", {}).items()
