"""Lets TensorFlow Federated 0.87, which was built for TensorFlow 2.14, run on TensorFlow 2.22.

It takes effect only while TFF itself is imported, and changes only what TFF's modules see.
"""

import contextlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from keras_models.base.import_hooks import around_import, deferring

_ENVIRONMENTS = "tensorflow_federated.python.core.environments"
# TFF always imports JAX and Vizier. Only `tff.jax` and its Vizier program use them, so we don't
# install them.
_OPTIONAL = (
    f"{_ENVIRONMENTS}.jax_frontend.jax_computation",
    f"{_ENVIRONMENTS}.xla_backend.xla_serialization",
    "vizier",
    "vizier.client",
)
_ENCODERS = ("tensorflow_model_optimization", "tensorflow_model_optimization.python.core.internal")


def install() -> None:
    around_import("tensorflow_federated", _importing_tff)


@contextlib.contextmanager
def _importing_tff() -> Iterator[None]:
    tensorflow = importlib.import_module("tensorflow")
    # TFF subclasses `tf.keras` and checks models against it, and means Keras 2. The usual switch,
    # TF_USE_LEGACY_KERAS, would change `tf.keras` for the user's own code too.
    sys.modules["tensorflow"] = tensorflow_with_keras_2()
    try:
        with (
            deferring(_OPTIONAL),
            deferring(_ENCODERS, find_encoder),
            deferring(["tensorflow_privacy"], find_query),
        ):
            yield
    finally:
        sys.modules["tensorflow"] = tensorflow


def tensorflow_with_keras_2() -> ModuleType:
    """Returns a copy of the module `tensorflow`, whose `keras` is `tf_keras`."""
    copy = ModuleType("tensorflow")
    vars(copy).update(vars(importlib.import_module("tensorflow")))
    vars(copy)["keras"] = importlib.import_module("tf_keras")
    return copy


def find_encoder(name: str) -> Any:
    """Finds a name in tensorflow-model-optimization, whose import sets TF_USE_LEGACY_KERAS."""
    pkgutil.resolve_name("tensorflow:keras.Model")  # the first use settles what `tf.keras` is
    was_set = "TF_USE_LEGACY_KERAS" in os.environ
    encoder = pkgutil.resolve_name(name)
    if not was_set:
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
    return encoder


def find_query(name: str) -> Any:
    """Finds one of tensorflow-privacy's queries. That library's `__init__` needs the Estimators
    that TensorFlow 2.16 removed, so we use its own switch to skip it, and look in its modules."""
    vars(sys)["skip_tf_privacy_import"] = True
    package, wanted = "tensorflow_privacy.privacy.dp_query", name.rpartition(".")[2]
    for file in Path(importlib.import_module(package).__path__[0]).glob("*_query.py"):
        if file.stem == wanted:
            return importlib.import_module(f"{package}.{wanted}")
        if f"\nclass {wanted}(" in file.read_text():  # importing them all takes seconds
            return getattr(importlib.import_module(f"{package}.{file.stem}"), wanted)
    raise AttributeError(f"tensorflow_privacy has no query {wanted!r}")
