"""Shows a dataset under the task and the metric that a run's options ask for."""

import json
from collections.abc import Mapping
from typing import Any

import cachetools
import numpy as np

from keras_models.base.errors import InputError
from keras_models.preprocessing.encoders import model_targets
from keras_models.tasks.registry import task_class
from pipelines.data.dataset import Dataset
from pipelines.runs.carried import CarriedDataset

_TARGET_FLAGS = ("has_labels", "has_classes", "has_masks", "reads_series")
_ROWS_TO_TRY = 64


def with_own_task(dataset: Dataset, options: Mapping[str, Any]) -> Dataset:
    """Returns the dataset itself, unless `task` or `metric_function` change its task."""
    settings, function = dataset.manifest["task"], options.get("metric_function")
    kind = task_class(options.get("task") or settings["kind"]).kind
    if (kind, function) == (settings["kind"], settings.get("metric_function")):
        return dataset
    if dataset.sites or options.get("epsilon") or options.get("noise_multiplier"):
        if function:
            raise InputError(
                "A metric of your own could show any row, so real sites and private runs take "
                "none. Leave it out."
            )
        raise InputError(
            f"These rows are read for {settings['kind']}. Read them with --task {kind}."
        )
    if kind != settings["kind"]:
        settings = _fitted(dataset, kind)
    settings = {**settings, "metric_function": function}
    is_view = isinstance(dataset, CarriedDataset)
    stored, carried = (dataset.stored, dataset.carried) if is_view else (dataset, {})  # type: ignore[attr-defined]
    view = CarriedDataset(stored, {**carried, "features": dataset.features, "task": settings})
    if function and view.task.has_labels:
        inputs, labels, *_ = view.read(view.numbers("anchor", "train")[0])
        view.task.check_metric(model_targets(view.features, inputs, labels)[:_ROWS_TO_TRY])
    return view


def _key(dataset: Dataset, kind: str) -> tuple[Any, ...]:
    return dataset.manifest["fingerprint"], json.dumps(dataset.manifest["task"]), task_class(kind)


@cachetools.cached(cachetools.LRUCache(16), _key)  # each run of a comparison asks
def _fitted(dataset: Dataset, kind: str) -> dict[str, Any]:
    old, new = dataset.task, task_class(kind)
    if any(getattr(old, flag) != getattr(new, flag) for flag in _TARGET_FLAGS):
        raise InputError(
            f"{dataset.path} holds targets for {old.kind}, which {kind} can't take. Pass the task "
            "to `partition` too."
        )
    numbers = dataset.numbers("anchor", "train") if old.target_columns else []
    values = [dataset.read(number).labels for number in numbers]
    return new.fit(old.target_names, np.concatenate(values or [np.zeros(0)]))
