"""Architectures, encoders and inference models, built from a JSON spec and weights."""

import importlib
import os
from typing import Any

from keras_models.base import import_hooks, tff_compat

# TensorFlow and Keras read these at import, and every fedweave package imports this one first.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # no CUDA warnings on machines without a GPU
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on AMD; convolutions need it
os.environ.setdefault("TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE", "0")  # or each step rebuilds its kernels
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or it takes all of a GPU's memory
os.environ.setdefault("KERAS_BACKEND", "tensorflow")  # whatever ~/.keras/keras.json says
if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
    import_hooks.around_import("tensorflow", import_hooks.without_tensorflow_banner)
tff_compat.install()

# What a task of one's own needs. Each is imported on first use.
_PUBLIC = {
    "Metric": "keras_models.tasks.base",
    "Task": "keras_models.tasks.base",
    "task_class": "keras_models.tasks.registry",
}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'keras_models' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
