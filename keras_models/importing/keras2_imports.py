"""Finds the function of a run before version 3, for which `import keras` meant Keras 2."""

import builtins
import functools
import importlib.util
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from keras_models.base.tff_compat import tensorflow_with_keras_2


def resolve_name(name: str) -> Any:
    module, _, function = name.partition(":")
    return getattr(_private_copy(module), function)


@functools.cache
def _private_copy(name: str) -> ModuleType:
    """Runs a module once more, with `tf_keras` for its `keras`. Nobody else sees this copy."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.loader):
        raise ModuleNotFoundError(f"No module named {name!r}")
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
    spec.loader.exec_module(module)
    return module


def _import(
    name: str, globals_: Any = None, locals_: Any = None, parts: Sequence[str] = (), level: int = 0
) -> ModuleType:
    renamed = name if level else re.sub(r"^(tensorflow\.)?keras\b", "tf_keras", name)
    found = builtins.__import__(renamed, globals_, locals_, parts, level)
    binds_tensorflow = name == "tensorflow" or (name.startswith("tensorflow.") and not parts)
    return tensorflow_with_keras_2() if binds_tensorflow else found
