"""Turns what federated evaluation returns into the figures of a summary."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_models.predictors.scoring import JACKKNIFE_GROUPS
from keras_models.predictors.site_scores import WITHHELD
from keras_models.tasks import ranking
from keras_models.tasks.base import RANKED, Task
from keras_models.tasks.registry import (
    BY_CLASS,
    ENOUGH_OF_A_CLASS,
    METRICS,
    counted_clients,
    main_metric,
    worst_tenth,
)

Scores = dict[str, Any]
_COUNTS = ("examples", "confusion")
Z = 1.959964  # for a 95% interval


def pooled(task: Task, result: Mapping[str, Any], names: Sequence[str]) -> Scores:
    """Scores the rows of all clients together, or returns no scores if no client answered.

    `result` is that of `build_pooled_evaluation`, and `names` are those of the task's outputs.
    """
    if not (ranked := [part for part in result["ranked"] if part is not None]):
        return {}

    def finish(who: str) -> Scores:
        state = {**result["states"][who], **result["binned"][who]}
        rows = np.concatenate([part[who] for part in ranked])
        return _plain(task.scores(state | ({RANKED: rows} if rows.ndim > 1 else {})), names)

    scores = _with_counts(finish("model"), finish("trivial"), result["states"]["model"])
    if task.has_classes and task.outputs == 2:
        outcomes, probabilities = np.concatenate([part["model"] for part in ranked])[:, 0].T
        scores |= by_areas(ranking.exact_areas(outcomes, probabilities), names)
    return scores


def by_areas(areas: np.ndarray, names: Sequence[str]) -> Scores:
    """Names the figures of `ranking.areas`."""
    return _plain({"auc": areas[0], "average_precision_by_class": areas[1:]}, names)


def pooled_at_sites(task: Task, states: Mapping[str, Any], names: Sequence[str]) -> Scores:
    """Scores the rows of all sites together, from the sum of their `site_scores.Party.pooled`.

    What describes single rows stays at the sites, so a metric that needs it is None.
    """
    targets = np.zeros([0, *task.target_spec.shape[1:]], task.target_spec.dtype.name)
    of_no_rows = task.measure(targets, task.guess(targets, np.ones(task.outputs)))
    like = {name: of_no_rows[name] * np.nan for name in task.row_level if name in of_no_rows}

    def finish(part: str) -> Scores:
        with np.errstate(invalid="ignore"):
            return _plain(task.scores({**states[part], **like}), names)

    complete, by_output = finish("model"), finish("by_output")
    scores = finish("overall") | {
        name: complete[name] for name in task.by_output if name in complete
    }
    scores |= {name: values for name, values in by_output.items() if "_by_" in name}
    trivial = finish("trivial")
    if states["trivial"]["examples"] < states["overall"]["examples"]:  # it would be of other rows
        trivial = dict.fromkeys(trivial)
    counts = {**states["by_output"], "examples": states["overall"]["examples"]}
    return _with_counts(scores, trivial, counts)


def by_client(
    task: Task,
    result: Mapping[str, Any],
    ids: Sequence[Any],
    names: Sequence[str],
    people: Mapping[Any, int] | None = None,
) -> Scores:
    """Returns the unweighted mean over the clients that answered, and the figures of each.

    `result` is that of `build_evaluation` for the clients with these `ids`, and `names` are those
    of the task's outputs. If no simulated client answered, there are no scores. Real sites' means
    come from their sums, since a site may be in those without showing its own scores.
    `people` counts those behind a client's rows, where some have several.
    """
    answers = {id: answer for id, answer in zip(ids, result["scores"], strict=True) if answer}
    if not answers and "means" not in result.get("sums", ()):
        return {}
    first, sums = next(iter(answers.values()), dict[str, Any]()), result["sums"]
    counts = _plain_rows([answer["counts"] for answer in answers.values()])

    def of_clients(who: str) -> dict[Any, Scores]:
        rows = _plain_rows([answer[who] for answer in answers.values()])
        return dict(zip(answers, map(_with_own_counts, rows, counts), strict=True))

    clients, guessed = of_clients("model"), of_clients("trivial")
    if "means" in sums:
        means, trivial = (_ratios(sums["means"][who]) for who in ("model", "trivial"))
    else:
        means, trivial = (
            {metric: _mean(counted_clients(figures, metric).values()) for metric in first["model"]}
            for figures in (clients, guessed)
        )
    by_output = _ratios({name: pair for name, pair in sums.items() if "_by_" in name}, names)
    scores = _with_counts({**means, **by_output}, trivial, sums)
    scores.update(_client_figures(task, clients))
    for id, client in clients.items() if "errors" in first else ():
        client |= {"people": people[id]} if people and id in people else {}
        client["trivial"] = {name: score for name, score in guessed[id].items() if name in METRICS}
        errors = _plain(answers[id]["errors"]).items()
        client["intervals"] = {name: client_interval(name, client, error) for name, error in errors}
    if calibration := result.get("calibration"):
        losses = calibration["log_loss_by_temperature"] / max(calibration["histogram"].sum(), 1)
        listed = {name: values.tolist() for name, values in calibration.items()}
        scores["calibration"] = {**listed, "log_loss_by_temperature": losses.tolist()}
    if "rows_by_expert" in first:
        rows = {id: answer["rows_by_expert"].tolist() for id, answer in answers.items()}
        scores["rows_by_expert"] = {id: rows[id] for id in rows if WITHHELD not in rows[id]}
    if "shared_weight" in first:
        weights = {id: float(answer["shared_weight"]) for id, answer in answers.items()}
        scores.update(shared_weight=_mean(weights.values()), shared_weight_by_client=weights)
    if "shared_weight" in sums.get("means", ()):
        scores |= _ratios({"shared_weight": sums["means"]["shared_weight"]})
    return scores


def coverage(
    parties: Sequence[Mapping[str, Any]], result: Mapping[str, Any], missing: Collection[int]
) -> Scores:
    """Says which of the sites' `parties` are in the figures. docs/formats.md has the keys.

    `result` is that of either evaluation, and `missing` has the positions that are not in its sums.
    """
    ids = [party["id"] for party in parties]
    scored = [position for position in range(len(ids)) if position not in missing]
    answers, sums = result.get("scores"), result.get("sums") or result["states"]
    shown = [position for position in scored if answers and answers[position]]
    partial = [ids[position] for position in shown if result["scores"][position]["is_partial"]]
    return {
        "clients": sum(parties[position]["clients"] for position in scored),
        "scored": [ids[position] for position in scored],
        "left_out": [ids[position] for position in sorted(missing)],
        "unshown": [ids[position] for position in scored if answers and position not in shown],
        "partial": partial,
        "unnamed_partial": int(sums["is_partial"]) - len(partial),
    }


def over_prototypes(task: Task, by_prototype: dict[Any, Scores], *, by_client: bool) -> Scores:
    """Averages the prototypes' scores, and lists each one's under `prototypes`.

    With `by_client`, each was scored on its own clients, and counts once for each of them.
    """
    if not (by_prototype := {name: scores for name, scores in by_prototype.items() if scores}):
        return {}
    parts, metric = [*by_prototype.values()], main_metric(task.kind)
    not_averaged = (*_COUNTS, "clients", "coverage", f"{metric}_by_client")
    figures = [
        {name: value for name, value in scores.items() if name not in not_averaged}
        for scores in parts
        for _ in range(_scored_clients(scores) if by_client else 1)
    ]
    examples = sum(scores["examples"] for scores in (parts if by_client else parts[:1]))
    total = {**mean(figures), "examples": examples}
    if "clients" in parts[0]:
        groups = [scores["clients"] for scores in parts]
        clients = {id: group[id] for group in groups for id in group} if by_client else mean(groups)
        total.update(_client_figures(task, clients))
    if "coverage" in parts[0]:
        first, *others = (scores["coverage"] for scores in (parts if by_client else parts[:1]))
        total["coverage"] = {key: sum((c[key] for c in others), first[key]) for key in first}
    main = {name: scores[metric] for name, scores in by_prototype.items()}
    return {**total, f"{metric}_by_prototype": main, "prototypes": by_prototype}


def _scored_clients(scores: Scores) -> int:
    """Scores that cover nobody count once, which keeps their keys and changes no mean."""
    return max(scores["coverage"]["clients"], 1) if "coverage" in scores else len(scores["clients"])


def mean(values: Sequence[Any]) -> Any:
    """Averages structures of scores, entry by entry, over those in which the entry is defined."""
    first, *others = [value for value in values if value is not None] or [None]
    if all(other == first for other in others):  # such as counts and flags
        return first
    if isinstance(first, dict):
        return {name: mean([scores.get(name) for scores in (first, *others)]) for name in first}
    if isinstance(first, list):
        return [mean(entries) for entries in zip(first, *others, strict=True)]
    return _mean([first, *others])


def client_interval(metric: str, client: Scores, error: float | None) -> list[float] | None:
    """Returns a 95% interval for one client's score, given its standard error.

    The interval lies within the metric's range. It is None if the rows are too few. A person's
    rows may all be right or wrong together, so they count as one.
    """
    from scipy.special import stdtrit  # here, so that the first round does not wait for it

    score, rows = client[metric], client["examples"]
    if score is None or error is None or rows < 2:
        return None
    low, high = METRICS[metric].bounds
    independent = min(client.get("people", rows) / rows, 1)
    half = float(stdtrit(min(rows, JACKKNIFE_GROUPS) - 1, 0.975)) * error / math.sqrt(independent)
    if (low, high) == (0, 1):
        if metric == "accuracy" and "rarest_class" in client:  # a plain share of the rows
            return wilson(score, rows * independent)
        if error > 1e-9 and 0 < score < 1:  # as many rows as would give a share this error
            return wilson(score, score * (1 - score) * (Z / half) ** 2)
        deciding_rows: Any = client.get("rarest_class", rows) if metric in BY_CLASS else rows
        return wilson(score, max(deciding_rows * independent, 1))
    if low == -high:
        return [score - half, score + half]
    # An error is skewed away from its bound, so the interval is symmetric in its logarithm.
    bound = low if math.isfinite(low) else high
    if score == bound or error < 1e-9 * abs(score - bound):  # equal errors show no spread
        return None
    factor = math.exp(min(half / abs(score - bound), 10))
    return sorted(bound + (score - bound) * scale for scale in (1 / factor, factor))


def wilson(share: float, rows: float) -> list[float]:
    """Returns Wilson's 95% interval for a share of so many independent rows."""
    weight = Z**2 / rows
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = ((share + weight / 2 + side * half) / (1 + weight) for side in (-1, 1))
    return [low if share > 0 else 0.0, high if share < 1 else 1.0]  # exactly, despite rounding


def _with_own_counts(scores: Scores, counts: Scores) -> Scores:
    """Adds a client's counts to its scores, and flags those that rest on too few rows."""
    scores |= counts
    if (rarest := counts.get("rarest_class", ENOUGH_OF_A_CLASS)) == WITHHELD:
        scores["rarest_class"] = None
    elif rarest < ENOUGH_OF_A_CLASS:
        scores["flagged"] = [name for name in BY_CLASS if name in scores]
    return scores


def _ratios(terms: Mapping[str, Any], names: Sequence[str] = ()) -> Scores:
    """Turns sums of `scoring.as_term` into means."""
    with np.errstate(invalid="ignore"):  # where no client has the score
        return _plain({name: np.divide(*term) for name, term in terms.items()}, names)


def _plain(scores: Mapping[str, Any], names: Sequence[str] = ()) -> Scores:
    """Converts tensors for JSON: NaN becomes None, and a vector a mapping from `names`."""

    def convert(value: Any) -> Any:
        is_vector = isinstance(value, list)
        return dict(zip(names, map(convert, value), strict=False)) if is_vector else value

    return {name: convert(_listed(value)) for name, value in scores.items()}


def _plain_rows(rows: Sequence[Mapping[str, Any]]) -> list[Scores]:
    """Converts many clients' scalars for JSON, a name at a time."""
    plain: list[Scores] = [{} for _ in rows]
    for name in rows[0] if rows else ():
        for scores, value in zip(plain, _listed([row[name] for row in rows]), strict=True):
            scores[name] = value
    return plain


def _listed(values: Any) -> Any:
    array = np.asarray(values)
    return np.where(np.isnan(array), None, array).tolist()  # type: ignore[call-overload]


def _with_counts(scores: Scores, trivial: Scores, sums: Any) -> Scores:
    counts = {name: sums[name].tolist() for name in _COUNTS if name in sums}
    trivial = {name: score for name, score in trivial.items() if name in METRICS}
    return {**scores, "trivial": trivial, **counts}


def _client_figures(task: Task, clients: dict[str, Scores]) -> Scores:
    metric = main_metric(task.kind)
    main = {id: client[metric] for id, client in clients.items()}
    worst = worst_tenth(main.values(), metric)
    return {"worst_tenth": worst, f"{metric}_by_client": main, "clients": clients}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
