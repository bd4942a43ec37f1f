"""Lists the tasks, builds one from the JSON that manifests store, and ties it to a Keras model."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from keras_models.base.errors import check_choice
from keras_models.base.lazy import keras
from keras_models.tasks.base import Metric, Task
from keras_models.tasks.losses import Loss

TASKS: dict[str, type[Task]] = {}
METRICS: dict[str, Metric] = {}  # of all tasks. A name means the same in each


def register(task: type[Task] | str) -> type[Task]:
    """Makes a task and its metrics known to every command.

    Args:
        task: A subclass of `Task`, or its name as `module:Class`.

    Returns:
        The class, so that this may also serve as a decorator.
    """
    cls: type[Task] = pkgutil.resolve_name(task) if isinstance(task, str) else task
    TASKS[cls.kind] = cls
    METRICS.update(cls.metrics)
    return cls


# It is the task of a model that names none, and of labels that no other task claims.
DEFAULT_TASK = register("keras_models.tasks.classification:Classification")
register("keras_models.tasks.regression:Regression")
register("keras_models.tasks.multilabel:MultiLabel")
register("keras_models.tasks.next_token:NextToken")


def task_class(kind: str | None) -> type[Task]:
    """Returns the task of this name, or the default task for None."""
    return TASKS[check_choice("task", kind, TASKS)] if kind else DEFAULT_TASK


def task_kind(stored: Mapping[str, Any]) -> str:
    """Returns the name of the task of a manifest, a summary or a comparison."""
    task = stored.get("task") or DEFAULT_TASK.kind
    return task if isinstance(task, str) else task["kind"]


def stored_task(manifest: Mapping[str, Any]) -> Task:
    """Returns the task of a dataset, a run or an export, with the names of its outputs."""
    names = manifest["classes"]
    return build_task({**(manifest.get("task") or {}), "names": names}, len(names))


def build_task(settings: Mapping[str, Any] | None, outputs: int) -> Task:
    """Builds a task from its JSON, for a head of this width."""
    return task_class((settings or {}).get("kind"))(outputs, settings)


def for_task(
    model_fn: Callable[[], keras.Model], task: str | None, loss: Loss | None
) -> Callable[[], keras.Model]:
    """Applies the `task` and `loss` arguments of a `build_*` function to its `model_fn`."""

    def build() -> keras.Model:
        model = model_fn()
        current = task_of(model)
        settings = current.settings if task in (None, current.kind) else {}
        settings = {**settings, "kind": task or current.kind, **({"loss": loss} if loss else {})}
        if task_class(settings["kind"]).reads_windows:
            settings["length"] = model.inputs[0].shape[1]
        return with_task(model, build_task(settings, current.outputs))

    return build if task or loss else model_fn


def with_task(model: keras.Model, task: Task) -> keras.Model:
    """Makes `task` that of every `Network` on this model, as `compile` gives a model its loss."""
    model.fedweave_task = task
    return model


def task_of(model: keras.Model) -> Task:
    """Returns the task that `with_task` gave the model, or else the default one."""
    return getattr(model, "fedweave_task", None) or DEFAULT_TASK(model.outputs[0].shape[-1])
