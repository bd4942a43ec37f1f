"""Parses the cells of `--label`, in the way that a task of `keras_models.tasks` asks for."""

# All below goes when public_view.py has switched.
from typing import Any

from keras_models.tasks.registry import task_class

CLASSIFICATION, FLOAT_TASKS = "classification", ("regression", "multilabel")


def fitted(task: dict[str, Any], labels: Any) -> dict[str, Any]:
    return task_class(task["kind"]).fit(task["names"], labels)
