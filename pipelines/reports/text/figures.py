"""Figures and intervals in words."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_models.tasks.metrics import METRICS, Metric, main_metric, task_kind

PROTOCOLS = {
    "unseen_clients": "on clients that never trained",
    "own_test": "on the training clients' own test rows",
    "global_test": "on the test rows, pooled",
}


class Answer(NamedTuple):
    """One of the few things that a reader wants to know first."""

    question: str
    value: str
    detail: str

    def __str__(self) -> str:
        return f"{self.question}: {self.value}. {self.detail}"


def metric_of(summary: Mapping[str, Any]) -> str:
    """Returns a run's `--metric`, or the main one if it has no other, as a private run."""
    return summary["metric"] if summary["metric"] in summary else main_metric(task_kind(summary))


def full_title(metric: str) -> str:
    return "balanced accuracy" if metric == "balanced_accuracy" else METRICS[metric].title


def capital(words: str) -> str:
    return words[:1].upper() + words[1:]


def number(value: float, metric: Metric, sign: str = "") -> str:
    """Formats a score without its unit. A `sign` of "+" marks it as a difference."""
    if metric.unit == "%":
        return f"{100 * value:{sign}.1f}"
    return sign * (value >= 0) + metric.format(value)


def span(ends: Sequence[float] | None, metric: Metric, sign: str = "") -> str:
    return " to ".join(number(end, metric, sign) for end in ends or ()) or "n/a"


def gap(difference: Mapping[str, Any], metric: Metric) -> str:
    """Formats the size of a difference, as in "1.1 points (-2.4 to 4.7)"."""
    side = -1 if difference["mean"] < 0 else 1
    ends = sorted(side * end for end in difference["interval"] or ())
    size = number(side * difference["mean"], metric) + " points" * (metric.unit == "%")
    return f"{size} ({span(ends, metric)})" if ends else size
