"""Stops a run that has diverged, and warns of updates that were left out."""

from typing import Any

import numpy as np
import tree

from keras_models.base.errors import InputError
from pipelines.runs.checkpoint import Row

_PATIENCE = 5  # rounds, since one that fails may only have drawn bad clients
_MAX_LOSS = 1e6


def require_finite(values: Any, number: int) -> None:
    """Raises if any array in `values`, which are those of round `number`, is not finite."""
    arrays = map(np.asarray, tree.flatten(values))
    if not all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f"):
        raise _diverged(number, "it reached NaN or infinity")


def require_progress(history: list[Row], *, last: bool) -> None:
    """Raises if several rounds in a row failed. Rounds in which nobody sent anything don't
    count."""
    tried = (row for row in reversed(history) if row.get("examples") or row.get("rejected_updates"))
    failed = 0
    for row in tried:
        if row["examples"] and row["loss"] < _MAX_LOSS:
            return
        if (failed := failed + 1) == _PATIENCE:
            break
    if failed == _PATIENCE or (failed and last):
        why = f"the loss passed {_MAX_LOSS:,.0f}, or every update held NaN or infinity"
        raise _diverged(len(history) - 1, f"in {failed} rounds in a row {why}")


def warnings(history: list[Row]) -> list[str]:
    if not any(row.get("rejected_updates") for row in history):
        return []
    return [
        "Updates with NaN or infinity are being left out: see rejected_updates in metrics.csv. "
        "If they are many, lower --learning_rate."
    ]


def _diverged(number: int, sign: str) -> InputError:
    return InputError(
        f"Training diverged by round {number}: {sign}. Start a new run with a lower "
        "--learning_rate (or any rate of the method's own), or with --update_clip. This one keeps "
        "its checkpoints."
    )
