"""Shortens the import of TensorFlow, Keras and TFF, which load libraries that few runs use.

While one of the three is imported, each such library is represented by a proxy, which imports it
at its first use. Afterwards `import jax` gives the real module, as it does everywhere else.
"""

import contextlib
import gc
import importlib.machinery
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

_IMPORTERS = ("tensorflow", "keras", "tensorflow_federated")
_TFF_ENVIRONMENTS = "tensorflow_federated.python.core.environments"
# Their importers only call them, or name them in annotations. Check that when a pin changes.
_DEFERRED = (
    "boto3",
    "botocore",
    "botocore.exceptions",
    "distutils",
    "distutils.spawn",
    "dp_accounting",
    "fsspec",
    "h5py",
    "jax",
    "pandas",
    "requests",
    "scipy",
    "scipy.sparse",
    "tensorflow_model_optimization",
    "tensorflow_model_optimization.python.core.internal",
    "tensorflow_privacy",
    "vizier",
    "vizier.client",
    f"{_TFF_ENVIRONMENTS}.jax_frontend.jax_computation",
    f"{_TFF_ENVIRONMENTS}.xla_backend.xla_serialization",
)
_proxied: list[str] = []  # the names that stand for a proxy in `sys.modules`


class _Proxy:
    """Stands for a module, or for something in it, given by its dotted name."""

    __path__ = ()  # so that it passes for a package
    __spec__ = None

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__") and attribute != "__version__":
            raise AttributeError(attribute)
        name = f"{self.__name__}.{attribute}"
        return _Proxy(name) if _proxied else pkgutil.resolve_name(name)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        _remove_proxies()
        return pkgutil.resolve_name(self.__name__)(*arguments, **keywords)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with contextlib.nullcontext() if _proxied else _deferring():
            super().exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name in _IMPORTERS else None
        if not spec or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())


@contextlib.contextmanager
def _deferring() -> Iterator[None]:
    _proxied.extend([name for name in _DEFERRED if _can_defer(name)])
    sys.modules.update({name: _Proxy(name) for name in _proxied})  # type: ignore[misc]
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        _remove_proxies()
        gc.freeze()  # or every full collection would walk the million objects of these modules
        if collecting:
            gc.enable()


def _can_defer(name: str) -> bool:
    """A library that is missing must still raise `ImportError`, which its importer expects."""
    library = name.partition(".")[0]
    if library in _IMPORTERS:
        return name not in sys.modules
    return library not in sys.modules and bool(importlib.machinery.PathFinder.find_spec(library))


def _remove_proxies() -> None:
    while _proxied:
        sys.modules.pop(_proxied.pop(), None)
