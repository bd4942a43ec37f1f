"""From users' files to a federated dataset, through Beam. Never imports TFF."""

import importlib
from typing import Any

__all__ = ["ReadDataset", "ReadExamples", "WriteDataset"]


def __getattr__(name: str) -> Any:
    if name not in __all__:  # imported on first use: training and predicting need no Beam
        raise AttributeError(f"module 'pipelines.data' has no attribute {name!r}")
    return getattr(importlib.import_module("pipelines.data.transforms"), name)
