"""Scores from the counts that federated evaluation returns."""

import typing
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pipelines.options.training import Metric

METRICS: tuple[str, ...] = typing.get_args(Metric)
Scores = dict[str, Any]


def of_tally(tally: Any, classes: Sequence[str], commonest: int) -> Scores:
    """As scikit-learn defines them. A class without rows has no recall."""
    actual, predicted, correct = tally.actual, tally.predicted, tally.correct
    recall = [
        int(hits) / int(rows) if rows else None for hits, rows in zip(correct, actual, strict=True)
    ]
    mentions = actual + predicted
    scores = {
        "accuracy": float(correct.sum() / actual.sum()),
        "balanced_accuracy": _mean(recall),
        "macro_f1": float(np.mean(2 * correct[mentions > 0] / mentions[mentions > 0])),
        "majority_accuracy": float(actual[commonest] / actual.sum()),
        "recall_by_class": dict(zip(classes, recall, strict=True)),
    }
    if len(classes) == 2:
        scores["auc"] = _auc(np.sort(tally.negatives), tally.positives)
    return scores


def by_client(
    tallies: dict[str, Any], confusion: np.ndarray, classes: Sequence[str], commonest: int
) -> Scores:
    """The unweighted mean over clients, and what is kept of each."""
    each = {name: of_tally(tally, classes, commonest) for name, tally in tallies.items()}
    accuracies = {name: own["accuracy"] for name, own in each.items()}
    found = {
        **mean(list(each.values())),
        "worst_tenth": worst_tenth(accuracies.values()),
        "examples": int(confusion.sum()),
        "confusion": confusion.tolist(),
        "accuracy_by_client": accuracies,
    }
    first = next(iter(tallies.values()))
    if len(first.experts):
        found["rows_by_expert"] = {name: own.experts.tolist() for name, own in tallies.items()}
    if len(first.shared_weight):
        weights = {name: float(own.shared_weight[0]) for name, own in tallies.items()}
        found.update(shared_weight=_mean(weights.values()), shared_weight_by_client=weights)
    return found


def worst_tenth(accuracies: Iterable[float]) -> float:
    """The mean of the lowest tenth, which is at least one client."""
    ordered = sorted(accuracies)
    return float(np.mean(ordered[: -(-len(ordered) // 10)]))


def pool(tallies: Sequence[Any]) -> Any:
    def merged(name: str) -> np.ndarray:
        parts = [getattr(tally, name) for tally in tallies]
        return (
            np.concatenate(parts) if name in ("negatives", "positives") else np.sum(parts, axis=0)
        )

    return tallies[0]._make(map(merged, tallies[0]._fields))


def mean(clients: Sequence[Scores]) -> Scores:
    """Unweighted, each score over the clients for which it exists."""
    return {
        name: mean([client[name] for client in clients])
        if isinstance(first, dict)
        else _mean(client[name] for client in clients)
        for name, first in clients[0].items()
    }


def over_prototypes(each: dict[str, Scores], *, by_client: bool) -> Scores:
    """Their mean. `by_client` is for prototypes that were scored on different clients."""
    apart = ("confusion", "examples", "accuracy_by_client")
    first = next(iter(each.values()))
    repeats = {
        name: len(own["accuracy_by_client"]) if by_client else 1 for name, own in each.items()
    }
    figures = [
        {k: v for k, v in own.items() if k not in apart}
        for name, own in each.items()
        for _ in range(repeats[name])
    ]
    total = {
        **mean(figures),
        "examples": sum(own["examples"] for own in each.values())
        if by_client
        else first["examples"],
    }
    if "accuracy_by_client" in first:
        accuracies = [own["accuracy_by_client"] for own in each.values()]
        total["accuracy_by_client"] = (
            {k: v for own in accuracies for k, v in own.items()} if by_client else mean(accuracies)
        )
        total["worst_tenth"] = worst_tenth(total["accuracy_by_client"].values())
    return {
        **total,
        "accuracy_by_prototype": {name: own["accuracy"] for name, own in each.items()},
        "prototypes": each,
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _auc(sorted_negatives: np.ndarray, positives: np.ndarray) -> float | None:
    if not sorted_negatives.size or not positives.size:
        return None
    below = sorted_negatives.searchsorted(positives, "left")
    not_above = sorted_negatives.searchsorted(positives, "right")
    return float((below + not_above).mean() / 2 / sorted_negatives.size)
