"""Makes the command start sooner. It changes the whole process, which a library must not do."""

import atexit
import contextlib
import gc
import importlib.machinery
import os
import sys
from collections.abc import Iterator

from keras_models.base.import_hooks import around_import, deferring

# TensorFlow, Keras and TFF import these, and few runs use them. Their importers only call them, or
# name them in annotations. Check that when a version changes.
_SELDOM_USED = (
    "boto3",
    "botocore",
    "botocore.exceptions",
    "dp_accounting",
    "fsspec",
    "h5py",
    "keras.src.wrappers",
    "keras.src.wrappers.sklearn_wrapper",
    "matplotlib",
    "matplotlib.pyplot",
    "pandas",
    "requests",
    "scipy",
    "scipy.io",
    "scipy.sparse",
)


def prepare_process() -> None:
    """Defers seldom-used imports, and keeps the garbage collector off TensorFlow's modules."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    for library in ("tensorflow", "keras", "tf_keras", "tensorflow_federated"):
        around_import(library, _importing_quickly)
    atexit.register(gc.freeze)  # or Python spends a second on collecting TensorFlow's modules


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        with deferring([*filter(_can_defer, _SELDOM_USED)]):
            yield
    finally:
        gc.freeze()  # or every full collection would walk the million objects of these modules
        if collecting:
            gc.enable()


def _can_defer(name: str) -> bool:
    """Tests whether a module is installed and not yet imported. A missing one must still fail."""
    library = name.partition(".")[0]
    if library == "keras":
        return True
    return library not in sys.modules and bool(importlib.machinery.PathFinder.find_spec(library))
