"""What a model is to predict: chooses the task, and reads each row's target from its label cells.

A task is stored as a dict with its `kind`, the `names` of the model's outputs, and what `fitted`
adds. docs/formats.md describes it.
"""

from typing import Any

import numpy as np

Task = dict[str, Any]
CLASSIFICATION, REGRESSION = "classification", "regression"
MULTILABEL, NEXT_TOKEN = "multilabel", "next_token"
FLOAT_TASKS = (REGRESSION, MULTILABEL)  # their labels are float32 [rows, targets], NaN if missing


def fitted(task: Task, labels: np.ndarray) -> Task:
    """Returns `task` with the statistics of `labels`, leaving missing ones out.

    A target that never varies gets the scale 1, and one that is never known the mean 0.
    """
    if task["kind"] not in FLOAT_TASKS:
        return task
    known = np.maximum((~np.isnan(labels)).sum(axis=0), 1)
    mean = np.nansum(labels, axis=0, dtype=np.float64) / known
    if task["kind"] == MULTILABEL:
        return {**task, "frequencies": mean.tolist()}
    scale = np.sqrt(np.nansum((labels - mean) ** 2, axis=0) / known)
    scale[scale <= 1e-12 * np.abs(mean)] = 1
    return {**task, "mean": mean.tolist(), "scale": scale.tolist()}


def pooled(task: Task, moments: np.ndarray) -> Task:
    """Does what `fitted` does, from counts, means and variances: [groups, targets, 3]."""
    counts, means, variances = np.moveaxis(moments, 2, 0)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    mean = (shares * means).sum(axis=0)
    deviation = np.sqrt((shares * (variances + (means - mean) ** 2)).sum(axis=0))
    return fitted(task, np.stack([mean - deviation, mean + deviation]))  # the same two moments
