"""Has a task read the targets of an input, for a new dataset or for a trained model."""

import logging
from typing import NamedTuple

import numpy as np

from keras_models.base.errors import InputError
from keras_models.tasks.base import Task
from keras_models.tasks.registry import DEFAULT_TASK, TASKS
from pipelines.data.targets.values import LabelCells

_log = logging.getLogger("fedweave")


class Targets(NamedTuple):
    """What planning a partition needs to know of the targets."""

    names: list[str]
    strata: list[str]  # the groups that schemes deal by: classes, ranges or sets of labels
    codes: np.ndarray  # each row's stratum
    values: np.ndarray | None  # float32 [rows, targets], unless the codes are the labels
    notes: list[str]


def choose_task(labels: LabelCells) -> tuple[type[Task], list[str]]:
    """Returns the first task that claims the labels, or else the default one, and its notes."""
    for task in TASKS.values():
        if task is not DEFAULT_TASK and (notes := task.detect(labels)) is not None:
            return task, notes
    return DEFAULT_TASK, DEFAULT_TASK.detect(labels) or []


def read_known_targets(task: Task, labels: LabelCells) -> np.ndarray:
    """Reads the targets of a trained model's task. The first row that does not fit is an error."""
    targets = task.read_targets(labels)
    if targets.faults:
        raise InputError(labels.locate(*min(targets.faults.items())))
    for note in targets.notes:
        _log.info("%s", note)
    return targets.values
