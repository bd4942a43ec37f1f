"""The stages of the pipeline. Each is a command, and a function of the same name here."""

import importlib
from typing import Any

from keras_models.base.errors import InputError

# Imported on first use: partitioning needs no TFF, and predicting needs no Beam.
_STAGES = {
    "audit": "pipelines.sites.audit",
    "bless": "pipelines.deployment.bless",
    "compare": "pipelines.experiments.compare",
    "coordinator": "pipelines.sites.coordinator",
    "demo": "pipelines.orchestration.demo",
    "doctor": "pipelines.reports.doctor",
    "evaluate": "pipelines.deployment.evaluate",
    "export": "pipelines.deployment.export",
    "generate": "pipelines.deployment.predict",
    "inspect": "pipelines.orchestration.inspection",
    "job": "pipelines.sites.job",
    "join": "pipelines.deployment.join",
    "lineage": "pipelines.deployment.release",
    "merge": "pipelines.deployment.merge",
    "models": "pipelines.loading.models",
    "partition": "pipelines.data.job.stage",
    "predict": "pipelines.deployment.predict",
    "provision": "pipelines.sites.provision",
    "push": "pipelines.deployment.release",
    "report": "pipelines.reports.report",
    "revoke": "pipelines.sites.withdrawal",
    "rollback": "pipelines.deployment.release",
    "run": "pipelines.orchestration.pipeline",
    "serve": "tfx_artifacts.server.listening",
    "site": "pipelines.sites.site",
    "status": "pipelines.sites.status",
    "sweep": "pipelines.experiments.sweep",
    "train": "pipelines.choosing.stage",
}
__all__ = ["InputError"]
__all__ += _STAGES


def __getattr__(name: str) -> Any:
    if name not in _STAGES:
        raise AttributeError(f"module 'pipelines' has no attribute {name!r}")
    return getattr(importlib.import_module(_STAGES[name]), name)
