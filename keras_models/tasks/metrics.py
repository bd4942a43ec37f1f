"""Names a task's main metric, and sums up a metric's scores over clients."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from keras_models.tasks.registry import (
    METRICS,
    task_class,
)

# Each class counts alike in these, so a few rows of a rare one can decide a client's score.
BY_CLASS = ("balanced_accuracy", "macro_f1", "auc")
ENOUGH_OF_A_CLASS = 5


def main_metric(kind: str) -> str:
    """Returns the default metric of the task of this name, which a summary leads with."""
    return next(iter(task_class(kind).metrics))


def counted_clients(clients: Mapping[str, Mapping[str, Any]], metric: str) -> dict[str, float]:
    """Returns the scores that make up the mean over `clients`. Those that are flagged for too few
    rows of a class are left out, unless they are the majority."""
    known = {name: row[metric] for name, row in clients.items() if row.get(metric) is not None}
    sound = {n: score for n, score in known.items() if metric not in clients[n].get("flagged", ())}
    return sound if 2 * len(sound) >= len(known) else known


def worst_tenth(scores: Iterable[float | None], metric: str) -> float | None:
    """Averages the worst tenth of the clients that have a score, and at least one of them."""
    known = (score for score in scores if score is not None)
    ordered = sorted(known, reverse=not METRICS[metric].higher_is_better)
    return statistics.fmean(ordered[: -(-len(ordered) // 10)]) if ordered else None
