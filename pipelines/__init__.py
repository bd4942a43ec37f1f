"""The stages of the pipeline. Each is a command, and a function of the same name here."""

import importlib
from typing import Any

from keras_models.options import InputError

# Imported on first use: partitioning needs no TFF, and predicting needs no Beam.
_STAGES = {
    "bless": "pipelines.workflow.bless",
    "compare": "pipelines.workflow.compare",
    "demo": "pipelines.workflow.demo",
    "doctor": "pipelines.reports.doctor",
    "evaluate": "pipelines.training.stages",
    "export": "pipelines.workflow.export",
    "inspect": "pipelines.reports.inspect",
    "join": "pipelines.workflow.join",
    "lineage": "pipelines.workflow.lineage",
    "merge": "pipelines.workflow.merge",
    "models": "pipelines.workflow.models",
    "partition": "pipelines.data.partition",
    "predict": "pipelines.workflow.predict",
    "push": "pipelines.workflow.push",
    "report": "pipelines.reports.page.report",
    "rollback": "pipelines.workflow.push",
    "run": "pipelines.workflow.pipeline",
    "serve": "pipelines.workflow.serve",
    "sweep": "pipelines.workflow.sweep",
    "train": "pipelines.training.stages",
}
__all__ = ["InputError"]
__all__ += _STAGES


def __getattr__(name: str) -> Any:
    if name not in _STAGES:
        raise AttributeError(f"module 'pipelines' has no attribute {name!r}")
    return getattr(importlib.import_module(_STAGES[name]), name)
