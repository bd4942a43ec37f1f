"""Builds a task from the JSON that manifests store, and ties it to a Keras model."""

from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_models.base.errors import check_choice
from keras_models.tasks.base import Task
from keras_models.tasks.classification import Classification
from keras_models.tasks.losses import Loss
from keras_models.tasks.multilabel import MultiLabel
from keras_models.tasks.next_token import NextToken
from keras_models.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {
    one.kind: one for one in (Classification, Regression, MultiLabel, NextToken)
}


def build_task(stored: Mapping[str, Any] | None, outputs: int) -> Task:
    """Whatever was stored without a task is classification."""
    kind = check_choice("task", (stored or {}).get("kind", Classification.kind), TASKS)
    return TASKS[kind](outputs, stored)


def for_task(
    model_fn: Callable[[], keras.Model], task: str | None, loss: Loss | None
) -> Callable[[], keras.Model]:
    """Applies the `task` and `loss` arguments of a `build_*` function to its `model_fn`."""

    def build() -> keras.Model:
        model = model_fn()
        own = task_of(model)
        settings = own.settings if task in (None, own.kind) else {}
        settings = {**settings, "kind": task or own.kind, **({"loss": loss} if loss else {})}
        if settings["kind"] == NextToken.kind:
            settings["length"] = model.inputs[0].shape[1]
        return with_task(model, build_task(settings, own.outputs))

    return build if task or loss else model_fn


def with_task(model: keras.Model, task: Task) -> keras.Model:
    """Makes `task` that of every `Network` on this model, as `compile` gives a model its loss."""
    model.fedweave_task = task
    return model


def task_of(model: keras.Model) -> Task:
    return getattr(model, "fedweave_task", None) or Classification(model.outputs[0].shape[-1])
