"""Formats scores, intervals and options, and tabulates each client's scores."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keras_models.base.options import option_value
from keras_models.tasks.base import Metric, Task
from keras_models.tasks.registry import (
    ENOUGH_OF_A_CLASS,
    METRICS,
    averaging_of,
    counted_clients,
    main_metric,
    worst_tenth,
)
from pipelines.reports.documents import Answer, Table

PROTOCOLS = {
    "unseen_clients": "on clients that never trained",
    "own_test": "on each training client's own test rows",
    "global_test": "on all test rows",
}
Clients = Mapping[str, Mapping[str, Any]]  # each client's scores, by its id
CLIENTS_IN_A_TERMINAL, CLIENTS_ON_A_PAGE = 8, 200
_FEW_ROWS = 10
_COUNTS = {"examples": "rows", "rarest_class": "rows of rarest class"}


def metric_of(summary: Mapping[str, Any]) -> str:
    """Returns a run's `--metric`. A private run may only have its task's main metric."""
    return summary["metric"] if summary["metric"] in summary else main_metric(summary["task"])


def metrics_in(task: type[Task], summary: Mapping[str, Any]) -> list[str]:
    """Lists the metrics that a summary has: its task's, and the user's own."""
    return [name for name in dict.fromkeys([*task.metrics, summary["metric"]]) if name in summary]


def baselines_of(metric: str) -> dict[str, str]:
    """Returns the metrics that score simple rules beside `metric`, each with its rule's name."""
    baselines = ((name, known.baseline) for name, known in METRICS.items())
    return {name: baseline[1] for name, baseline in baselines if baseline and baseline[0] == metric}


def describe_baselines(scores: Mapping[str, Any], metric: str) -> str:
    """Returns a sentence, after a space, for each of `baselines_of` that `scores` has."""
    return "".join(
        f" {rule} gets {METRICS[metric].format(scores[name])}."
        for name, rule in baselines_of(metric).items()
        if scores.get(name) is not None
    )


def scored_how(protocol: str) -> str:
    return f"{PROTOCOLS[protocol]} ({averaging_of(protocol)})"


def worst_tenth_of(scores: Mapping[str, Any], metric: str) -> float | None:
    """Averages the worst tenth of the clients. A private run has only its own estimate."""
    if "clients" not in scores:
        return scores.get("worst_tenth")
    return worst_tenth(counted_clients(scores["clients"], metric).values(), metric)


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


def worst_first(clients: Clients, metric: str) -> list[str]:
    """Sorts the clients' ids by their score. Those without a score come last."""

    def rank(client: str) -> tuple[bool, float]:
        score = clients[client].get(metric)
        return score is None, METRICS[metric].sign * (score or 0)

    return sorted(clients, key=rank)


def score_cell(scores: Mapping[str, Any], metric: str) -> str:
    """Formats a client's score, with a star if it is flagged and its interval on a second line."""
    shown = METRICS[metric]
    score = shown.format(scores.get(metric)) + "*" * (metric in scores.get("flagged", ()))
    if not (interval := scores.get("intervals", {}).get(metric)):
        return score
    ends = (
        f"{100 * end:.0f}" if shown.unit == "%" else f"{float(f'{end:.3g}'):g}" for end in interval
    )
    return f"{score}\n({' to '.join(ends)})"


def client_table(clients: Clients, metric: str, max_clients: int) -> Table:
    """Tabulates every metric of the worst clients, with `metric` first."""
    keys = next(iter(clients.values())).keys()
    others = (name for name, known in METRICS.items() if name in keys and not known.baseline)
    metrics = list(dict.fromkeys([metric, *baselines_of(metric), *others]))
    counts = {key: title for key, title in _COUNTS.items() if key in keys}
    rows = [
        [
            client,
            *(_count(clients[client][key]) for key in counts),
            *(score_cell(clients[client], name) for name in metrics),
        ]
        for client in worst_first(clients, metric)[:max_clients]
    ]
    return Table(["client", *counts.values(), *(METRICS[name].title for name in metrics)], rows)


def _count(rows: float | None) -> str:
    return "n/a" if rows is None else f"{rows:,.0f}"


def client_notes(clients: Clients, max_clients: int, file: str) -> Iterator[str]:
    """Explains what a table of clients leaves out, and what its stars mean."""
    if len(clients) > max_clients:
        yield f"These are the worst {max_clients} of {len(clients):,} clients. {file} has them all."
    if flagged := sum("flagged" in scores for scores in clients.values()):
        effect = "so the means leave them out"
        if 2 * flagged > len(clients):
            effect = "which is most of them, so the means include them"
        yield (
            f"A * marks a score that is unreliable, because a class has under {ENOUGH_OF_A_CLASS} "
            f"rows. That affects {flagged:,} of {len(clients):,} clients, {effect}."
        )


def worst_client(clients: Clients, metric: str) -> Iterator[Answer]:
    """Names the worst of the clients that count towards the mean, and any flagged one below it."""
    if not (reliable := counted_clients(clients, metric)):
        return
    ranking = worst_first(clients, metric)
    sizable = {c for c in reliable if clients[c].get("examples", _FEW_ROWS) >= _FEW_ROWS}
    worst = next(client for client in ranking if client in (sizable or reliable))
    scores, shown = clients[worst], METRICS[metric]
    detail = f"Its {full_title(metric)} is {shown.format(scores[metric])}"
    if interval := scores.get("intervals", {}).get(metric):
        detail += f" (95% interval {span(interval, shown)})"
    detail += f", on {scores['examples']:,.0f} rows." if "examples" in scores else "."
    if ranking[0] != worst:
        lowest = shown.format(clients[ranking[0]][metric])
        of_what = " of a class" * (ranking[0] not in reliable)
        detail += f" {ranking[0]} has {lowest}, but too few rows{of_what} for that to be reliable."
    yield Answer("Worst client", worst, detail)
