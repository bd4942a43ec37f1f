"""Formats scores, intervals and options for use in sentences and tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras_models.base.options import option_value
from keras_models.tasks.base import Metric
from keras_models.tasks.metrics import main_metric
from keras_models.tasks.registry import METRICS

PROTOCOLS = {
    "unseen_clients": "on clients that never trained",
    "own_test": "on each training client's own test rows",
    "global_test": "on all test rows together",
}


def metric_of(summary: Mapping[str, Any]) -> str:
    """Returns a run's `--metric`. A private run may only have its task's main metric."""
    return summary["metric"] if summary["metric"] in summary else main_metric(summary["task"])


def full_title(metric: str) -> str:
    return "balanced accuracy" if metric == "balanced_accuracy" else METRICS[metric].title


def capital(words: str) -> str:
    return words[:1].upper() + words[1:]


def counted(count: int, noun: str) -> str:
    """Returns "1 round" or "2 rounds"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def number(value: float, metric: Metric, sign: str = "") -> str:
    """Formats a score without its unit. A `sign` of "+" marks it as a difference."""
    if metric.unit == "%":
        return f"{100 * value:{sign}.1f}"
    return sign * (value >= 0) + metric.format(value)


def span(interval: Sequence[float] | None, metric: Metric, sign: str = "") -> str:
    """Formats an interval, as in "-2.4 to 4.7"."""
    return " to ".join(number(end, metric, sign) for end in interval or ()) or "n/a"


def gap(difference: Mapping[str, Any], metric: Metric) -> str:
    """Formats the size of a difference, as in "1.1 points (95% interval -2.4 to 4.7)"."""
    side = -1 if difference["mean"] < 0 else 1
    interval = sorted(side * end for end in difference["interval"] or ())
    size = number(side * difference["mean"], metric) + " points" * (metric.unit == "%")
    return f"{size} (95% interval {span(interval, metric)})" if interval else size


def describe_options(options: Mapping[str, Any]) -> str:
    """Lists the options that have a value, as in "rounds=5, model=mlp"."""
    texts = {name: option_value(value) for name, value in options.items() if value is not None}
    return ", ".join(f"{name}={text}" for name, text in texts.items() if text)
