"""Lists the tasks and their metrics, builds a task from its JSON, and ties it to a Keras model.

It also sums up a metric's scores over clients.
"""

from __future__ import annotations

import pkgutil
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from keras_models.base import live
from keras_models.base.errors import InputError, check_choice
from keras_models.base.lazy import keras
from keras_models.base.trust import require_trusted
from keras_models.tasks import own_metric
from keras_models.tasks.base import Metric, Task
from keras_models.tasks.losses import Loss


class _Metrics(dict[str, Metric]):
    def __missing__(self, name: str) -> Metric:
        return own_metric.metric_named(name)  # of a stored run


TASKS: dict[str, type[Task]] = {}
METRICS = _Metrics()  # of all tasks. A name means the same in each
FULL_WEIGHT_ROWS = 50  # in a verdict, a client with fewer scored rows counts for less
ENOUGH_OF_A_CLASS = 5


def register(task: type[Task] | str) -> type[Task]:
    """Makes a task and its metrics known to every command.

    Args:
        task: A subclass of `Task`, or its name as `module:Class`.

    Returns:
        The class, so that this may also serve as a decorator.
    """
    cls: type[Task] = pkgutil.resolve_name(task) if isinstance(task, str) else task
    TASKS[cls.kind] = cls
    METRICS.update(cls.metrics)
    return cls


def register_live(task: Any) -> str:
    """Registers a class that a Python caller has passed, and returns a `live` name for its kind."""
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise InputError(f"task must be a name, or a subclass of keras_models.Task, not {task!r}.")
    lacking = [name for name in ("kind", "metrics") if not hasattr(task, name)]
    if lacking := [*lacking, *sorted(task.__abstractmethods__)]:
        raise InputError(f"{task.__name__} lacks {', '.join(lacking)}, which every task needs.")
    if task.kind in _BUILT_IN and TASKS[task.kind] is not task:
        raise InputError(f"{task.__name__} would replace {task.kind}. Give it a `kind` of its own.")
    register(task)
    return f"{task.kind}@{live.digest_of(task)}"


# It is the task of a model that names none, and of labels that no other task claims.
DEFAULT_TASK = register("keras_models.tasks.classification:Classification")
register("keras_models.tasks.regression:Regression")
register("keras_models.tasks.multilabel:MultiLabel")
register("keras_models.tasks.next_token:NextToken")
register("keras_models.tasks.survival:Survival")
register("keras_models.tasks.forecast:Forecast")
register("keras_models.tasks.segmentation:Segmentation")
_BUILT_IN = {*TASKS}
# Each class counts alike in these, so a few rows of a rare one can decide a client's score.
BY_CLASS = DEFAULT_TASK.by_output


def task_class(kind: str | None) -> type[Task]:
    """Returns the task of this name, or the default task for None."""
    if not kind:
        return DEFAULT_TASK
    if (kind := kind.partition("@")[0]) not in TASKS:
        from importlib.metadata import entry_points  # slow to import, and to search

        for point in entry_points(group="fedweave.tasks", name=kind):
            register(point.value)
    try:
        return TASKS[check_choice("task", kind, TASKS)]
    except InputError as error:
        raise InputError(f"{error} A task of your own must be installed or registered.") from None


def task_kind(stored: Mapping[str, Any]) -> str:
    """Returns the name of the task of a manifest, a summary or a comparison."""
    task = stored.get("task") or DEFAULT_TASK.kind
    return task if isinstance(task, str) else task["kind"]


def stored_task(manifest: Mapping[str, Any]) -> Task:
    """Returns the task of a dataset, a run or an export, with the names of its outputs."""
    names, of_input = manifest["classes"], task_class(task_kind(manifest)).input_settings
    settings = {**(manifest.get("task") or {}), **of_input(manifest["features"][0])}
    return build_task({**settings, "names": names}, len(names))


def build_task(settings: Mapping[str, Any] | None, outputs: int) -> Task:
    """Builds a task from its JSON, for a head of this width."""
    task = task_class((settings or {}).get("kind"))
    if function := (settings or {}).get("metric_function"):
        require_trusted(function)
        if (name := own_metric.metric_name(function)) in METRICS and METRICS[name].unit != "own":
            raise InputError(
                f"{name} is a built-in metric. Pass its name, or rename your function."
            )
        task = own_metric.with_own_metric(task, function)
        METRICS.update(task.metrics)
    return task(outputs, settings)


def for_task(
    model_fn: Callable[[], keras.Model], task: str | None, loss: Loss | None
) -> Callable[[], keras.Model]:
    """Applies the `task` and `loss` arguments of a `build_*` function to its `model_fn`."""

    def build() -> keras.Model:
        model = model_fn()
        current = task_of(model)
        settings = current.settings if task in (None, current.kind) else {}
        settings = {**settings, "kind": task or current.kind, **({"loss": loss} if loss else {})}
        if task_class(settings["kind"]).reads_windows:
            settings["length"] = model.inputs[0].shape[1]
        settings |= task_class(settings["kind"]).input_settings(
            {"input": "inputs", "shape": list(model.inputs[0].shape[1:])}
        )
        return with_task(model, build_task(settings, current.outputs))

    return build if task or loss else model_fn


def with_task(model: keras.Model, task: Task) -> keras.Model:
    """Makes `task` that of every `Network` on this model, as `compile` gives a model its loss."""
    model.fedweave_task = task
    return model


def task_of(model: keras.Model) -> Task:
    """Returns the task that `with_task` gave the model, or else the default one."""
    return getattr(model, "fedweave_task", None) or DEFAULT_TASK(model.outputs[0].shape[-1])


def main_metric(kind: str) -> str:
    """Returns the default metric of the task of this name, which a summary leads with."""
    return next(iter(task_class(kind).metrics))


def averaging_of(protocol: str) -> str:
    """Says how a protocol's figures are made from the rows of several clients."""
    return "pooled over rows" if protocol == "global_test" else "mean over clients"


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
