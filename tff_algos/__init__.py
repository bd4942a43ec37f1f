"""Federated methods as TFF computations. This package touches no files and parses no flags."""

import importlib
from typing import Any

import keras_models  # noqa: F401  (sets TensorFlow's environment before anything imports it)

# Each is imported on first use, so that importing this package does not load TensorFlow.
_PUBLIC = {
    "AveragingMethod": "tff_algos.templates.averaging",
    "ClientOutput": "tff_algos.rounds.round",
    "ClientResult": "tff_algos.core.types",
    "DdomeOptions": "tff_algos.methods.ddome.options",
    "ExpertUpdates": "tff_algos.aggregators.top_k",
    "LocalOptions": "tff_algos.options.local",
    "LssOptions": "tff_algos.methods.lss",
    "MergeRule": "keras_models.merging.rules",
    "Mean": "tff_algos.rounds.uploads",
    "Options": "keras_models.base.options",
    "PerClient": "tff_algos.rounds.uploads",
    "PfedmoeOptions": "tff_algos.methods.pfedmoe",
    "RoundMethod": "tff_algos.templates.method",
    "Sum": "tff_algos.rounds.uploads",
    "TakflOptions": "tff_algos.methods.takfl",
    "TaskVectorFactory": "tff_algos.aggregators.task_vector",
    "TopKMeanFactory": "tff_algos.aggregators.top_k",
    "build_ddome": "tff_algos.methods.ddome.process",
    "build_fedavg": "tff_algos.baselines.fedavg",
    "build_lss": "tff_algos.methods.lss",
    "build_lss_client_work": "tff_algos.methods.lss",
    "build_pfedmoe": "tff_algos.methods.pfedmoe",
    "build_takfl": "tff_algos.methods.takfl",
    "option": "keras_models.base.options",
    "use_local_runtime": "tff_algos.runtime",
}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tff_algos' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
