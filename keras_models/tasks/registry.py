"""Builds a task from the JSON that manifests store, and ties it to a Keras model."""

from typing import Any

import keras

from keras_models.base.errors import check_choice
from keras_models.tasks.base import Task
from keras_models.tasks.classification import Classification

TASKS: dict[str, type[Task]] = {task.kind: task for task in (Classification,)}


def build_task(stored: dict[str, Any] | None, outputs: int) -> Task:
    """Whatever was stored without a task is classification."""
    return TASKS[check_choice("task", (stored or {}).get("kind", "classification"), TASKS)](outputs)


def with_task(model: keras.Model, task: Task) -> keras.Model:
    """Makes `task` that of every `Network` on this model, as `compile` gives a model its loss."""
    model.fedweave_task = task
    return model


def task_of(model: keras.Model) -> Task:
    return getattr(model, "fedweave_task", None) or Classification(model.outputs[0].shape[-1])
