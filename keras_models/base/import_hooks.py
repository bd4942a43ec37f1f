"""Wraps another library's import, and puts off the imports that it makes in turn."""

import contextlib
import importlib.machinery
import os
import pkgutil
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType

Wrapper = Callable[[], contextlib.AbstractContextManager[object]]
Resolver = Callable[[str], object]
_BANNER = re.compile(rb"absl::InitializeLog|oneDNN custom operations")
_wrappers: dict[str, list[Wrapper]] = {}


def around_import(name: str, wrapper: Wrapper) -> None:
    """Makes the import of the top-level package `name` run inside `with wrapper()`."""
    if not _wrappers:
        sys.meta_path.insert(0, _Finder())
    _wrappers.setdefault(name, []).append(wrapper)


@contextlib.contextmanager
def deferring(names: Iterable[str], resolve: Resolver = pkgutil.resolve_name) -> Iterator[None]:
    """Gives a proxy to whoever imports one of these modules in the block. The proxy looks the real
    object up at its first use. After the block, `import` gives the real modules again."""
    active = [name for name in names if name not in sys.modules]
    sys.modules.update({name: _Proxy(name, active, resolve) for name in active})  # type: ignore[misc]
    try:
        yield
    finally:
        _withdraw(active)


def _withdraw(active: list[str]) -> None:
    while active:
        sys.modules.pop(active.pop(), None)


class _Proxy:
    """Stands for a module, or for something in it, given by its dotted name."""

    __path__ = ()  # so that it passes for a package
    __spec__ = None

    def __init__(self, name: str, active: list[str], resolve: Resolver) -> None:
        self.__name__, self._active, self._resolve = name, active, resolve

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__") and attribute != "__version__":
            raise AttributeError(attribute)
        name = f"{self.__name__}.{attribute}"
        return _Proxy(name, self._active, self._resolve) if self._active else self._resolve(name)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        _withdraw(self._active)
        return self._resolve(self.__name__)(*arguments, **keywords)  # type: ignore[operator]


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with contextlib.ExitStack() as stack:
            for wrapper in reversed(_wrappers[self.name]):
                stack.enter_context(wrapper())
            super().exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name in _wrappers else None
        if not spec or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


@contextlib.contextmanager
def without_tensorflow_banner() -> Iterator[None]:
    """Drops the lines about oneDNN that TensorFlow's import writes, whatever its log level is."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not _BANNER.search(line))
