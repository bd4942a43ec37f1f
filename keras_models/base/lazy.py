"""Stand-ins for slow libraries, which import the library when one of its names is first used.

A task's file holds both TensorFlow code and what `--help`, `partition` and reports ask of the task.
It takes `tf`, `keras` and `np` from here, so that only the commands that compute wait for them.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["keras", "np", "special", "tf"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # pickle, pytest and `inspect` probe for such names
            raise AttributeError(attribute)
        value = getattr(importlib.import_module(self._module_name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import keras
    import numpy as np
    import tensorflow as tf
    from scipy import special
else:
    keras, np, tf = map(_LazyModule, ("keras", "numpy", "tensorflow"))
    special = _LazyModule("scipy.special")
