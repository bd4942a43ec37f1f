"""Turns what federated evaluation returns into the figures of a summary."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_models.tasks.base import RANKED, Task
from keras_models.tasks.metrics import (
    BY_CLASS,
    ENOUGH_OF_A_CLASS,
    METRICS,
    TASK_METRICS,
    counted_clients,
    main_metric,
    worst_tenth,
)
from pipelines.evaluation.client_intervals import client_interval

Scores = dict[str, Any]
_COUNTS = ("examples", "confusion")


def pooled(task: Task, ranked: Sequence[Any], states: Any, names: Sequence[str]) -> Scores:
    """Scores all rows together. `names` are those of the task's outputs.

    A client that did not answer has None in `ranked`. Where clients withhold their rows from it,
    the AUC is None.
    """
    if not (ranked := [part for part in ranked if part is not None]):
        return _no_scores(task)

    def finish(who: str) -> Scores:
        rows = np.concatenate([part[who] for part in ranked])
        return plain(
            task.scores({**states[who], **({RANKED: rows} if rows.ndim > 1 else {})}), names
        )

    return _with_counts(finish("model"), finish("trivial"), states["model"])


def by_client(task: Task, clients: Mapping[str, Any], sums: Any, names: Sequence[str]) -> Scores:
    """Returns the unweighted mean over the clients that answered, and the figures of each."""
    if not (clients := {name: own for name, own in clients.items() if own is not None}):
        return {**_no_scores(task), **_client_figures(task, {})}
    first = next(iter(clients.values()))
    each, guessed = (
        {name: _of_client(own[who], own["counts"]) for name, own in clients.items()}
        for who in ("model", "trivial")
    )
    means, trivial = (
        {metric: _mean(counted_clients(own, metric).values()) for metric in first["model"]}
        for own in (each, guessed)
    )
    with np.errstate(invalid="ignore"):  # where no client has the class
        by_output = {name: np.divide(*own) for name, own in sums.items() if "_by_" in name}
    found = _with_counts({**means, **plain(by_output, names)}, trivial, sums)
    found.update(_client_figures(task, each))
    for name, own in each.items() if "errors" in first else ():
        errors = plain(clients[name]["errors"])
        own["intervals"] = {key: client_interval(key, own, error) for key, error in errors.items()}
    if "calibration" in sums:
        found["calibration"] = _calibration(sums)
    if "rows_by_expert" in first:
        found["rows_by_expert"] = {n: own["rows_by_expert"].tolist() for n, own in clients.items()}
    if "shared_weight" in first:
        weights = {name: float(own["shared_weight"]) for name, own in clients.items()}
        found.update(shared_weight=_mean(weights.values()), shared_weight_by_client=weights)
    return found


def _of_client(scores: Mapping[str, Any], counts: Mapping[str, Any]) -> Scores:
    few = counts.get("rarest_class", ENOUGH_OF_A_CLASS) < ENOUGH_OF_A_CLASS
    flagged = {"flagged": [name for name in BY_CLASS if name in scores]} if few else {}
    return {**plain(scores), **plain(counts), **flagged}


def _calibration(sums: Mapping[str, Any]) -> Scores:
    losses = sums["calibration"]["log_loss_by_temperature"] / max(sums["examples"], 1)
    counts = sums["calibration"]["histogram"]
    return {"histogram": counts.tolist(), "log_loss_by_temperature": losses.tolist()}


def plain(scores: Mapping[str, Any], names: Sequence[str] = ()) -> Scores:
    """Converts tensors for JSON: NaN becomes None, and a vector a mapping from `names`."""

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return dict(zip(names, map(convert, value), strict=False))
        return None if math.isnan(value) else value

    return {name: convert(np.asarray(value).tolist()) for name, value in scores.items()}


def _no_scores(task: Task) -> Scores:
    return {**dict.fromkeys(TASK_METRICS[task.kind]), "examples": 0}


def _with_counts(scores: Scores, trivial: Scores, sums: Any) -> Scores:
    counts = {name: sums[name].tolist() for name in _COUNTS if name in sums}
    majority = {"majority_accuracy": trivial["accuracy"]} if "recall_by_class" in scores else {}
    trivial = {name: score for name, score in trivial.items() if name in METRICS}
    return {**scores, **majority, "trivial": trivial, **counts}


def _client_figures(task: Task, clients: dict[str, Scores]) -> Scores:
    metric = main_metric(task.kind)
    main = {name: own[metric] for name, own in clients.items()}
    worst = worst_tenth(main.values(), metric)
    return {"worst_tenth": worst, f"{metric}_by_client": main, "clients": clients}


def mean(values: Sequence[Any]) -> Any:
    """Averages structures of scores, entry by entry, over those for which it is defined."""
    first, *others = [value for value in values if value is not None] or [None]
    if all(other == first for other in others):  # such as counts and flags
        return first
    if isinstance(first, dict):
        return {name: mean([own.get(name) for own in (first, *others)]) for name in first}
    if isinstance(first, list):
        return [mean(own) for own in zip(first, *others, strict=True)]
    return _mean([first, *others])


def over_prototypes(task: Task, each: dict[str, Scores], *, by_client: bool) -> Scores:
    """Averages the prototypes' scores. With `by_client`, each was scored on its own clients, and
    counts once for each of them."""
    if not (each := {name: own for name, own in each.items() if own}):  # all clients were missing
        return {}
    scores, metric = [*each.values()], main_metric(task.kind)
    figures = [
        {k: v for k, v in own.items() if k not in (*_COUNTS, "clients", f"{metric}_by_client")}
        for own in scores
        for _ in range(len(own["clients"]) if by_client else 1)
    ]
    examples = sum(own["examples"] for own in (scores if by_client else scores[:1]))
    total = {**mean(figures), "examples": examples}
    if "clients" in scores[0]:
        groups = [own["clients"] for own in scores]
        clients = {k: v for own in groups for k, v in own.items()} if by_client else mean(groups)
        total.update(_client_figures(task, clients))
    by_prototype = {name: own[metric] for name, own in each.items()}
    return {**total, f"{metric}_by_prototype": by_prototype, "prototypes": each}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
