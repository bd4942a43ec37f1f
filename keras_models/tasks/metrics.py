"""What is known of each metric without computing it. This module does not import TensorFlow."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from keras_models.base.errors import InputError

CLASSIFICATION, NEXT_TOKEN = "classification", "next_token"


class Metric(NamedTuple):
    title: str
    higher_is_better: bool = True
    unit: str = "%"  # "%" is for a share from 0 to 1, and "target" for the target's own unit

    @property
    def sign(self) -> int:
        """The factor that makes a higher score the better one."""
        return 1 if self.higher_is_better else -1

    @property
    def bounds(self) -> tuple[float, float]:
        if self.unit == "%":
            return 0.0, 1.0
        return (-math.inf, 1.0) if self.higher_is_better else (0.0, math.inf)

    def format(self, score: float | None) -> str:
        if score is None:
            return "n/a"
        if self.unit == "%":
            return f"{score:.1%}"
        return f"{score:,.0f}" if abs(score) >= 999.95 else f"{score:#.4g}"


METRICS = {
    "accuracy": Metric("accuracy"),
    "balanced_accuracy": Metric("balanced"),
    "micro_f1": Metric("micro F1"),
    "macro_f1": Metric("macro F1"),
    "auc": Metric("AUC"),
    "log_loss": Metric("log loss", False, "nats"),
    "brier": Metric("Brier", False, ""),
    "calibration_error": Metric("calibration error", False),
    "rmse": Metric("RMSE", False, "target"),
    "mae": Metric("MAE", False, "target"),
    "r2": Metric("R²", True, ""),
    "bits_per_byte": Metric("bits per byte", False, ""),
    "perplexity": Metric("perplexity", False, ""),
}
# The first of each task is its main metric: the default, and the one that a summary leads with.
TASK_METRICS = {
    CLASSIFICATION: (
        *("accuracy", "balanced_accuracy", "macro_f1", "auc"),
        *("log_loss", "brier", "calibration_error"),
    ),
    "regression": ("rmse", "mae", "r2"),
    "multilabel": ("micro_f1", "macro_f1", "auc", "log_loss"),
    NEXT_TOKEN: ("bits_per_byte", "perplexity", "accuracy"),
}
# Each class counts alike in these, so a few rows of a rare one can decide a client's score.
BY_CLASS = ("balanced_accuracy", "macro_f1", "auc")
ENOUGH_OF_A_CLASS = 5


def counted_clients(clients: Mapping[str, Mapping[str, Any]], metric: str) -> dict[str, float]:
    """Returns the scores that make up the mean over `clients`. Those that are flagged for too few
    rows of a class are left out, unless they are the majority."""
    known = {name: own[metric] for name, own in clients.items() if own.get(metric) is not None}
    sound = {n: score for n, score in known.items() if metric not in clients[n].get("flagged", ())}
    return sound if 2 * len(sound) >= len(known) else known


def worst_tenth(scores: Iterable[float | None], metric: str) -> float | None:
    """Averages the worst tenth of the clients that have a score, which is at least one."""
    known = (score for score in scores if score is not None)
    ordered = sorted(known, reverse=not METRICS[metric].higher_is_better)
    return statistics.fmean(ordered[: -(-len(ordered) // 10)]) if ordered else None


def task_kind(stored: Mapping[str, Any]) -> str:
    """Returns the kind of task of a manifest or a summary. Without one it is classification."""
    task = stored.get("task") or CLASSIFICATION
    return task if isinstance(task, str) else task["kind"]


def main_metric(kind: str) -> str:
    return TASK_METRICS[kind][0]


def resolve_metric(metric: str | None, kind: str, outputs: int) -> str:
    """Returns `metric`, or by default the task's main one. It refuses one that the task lacks."""
    if metric and metric not in TASK_METRICS[kind]:
        raise InputError(
            f"{metric} is no metric of {kind}. Pass one of {', '.join(TASK_METRICS[kind])}."
        )
    if metric == "auc" and kind == CLASSIFICATION and outputs != 2:
        raise InputError(f"--metric auc needs two classes, not {outputs}. Try macro_f1.")
    return metric or main_metric(kind)
