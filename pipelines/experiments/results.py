"""Turns the summaries of a comparison's runs into rankings, with 95% intervals."""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from scipy.special import stdtrit

from keras_models.tasks.registry import METRICS, counted_clients, worst_tenth
from pipelines.evaluation.scores import mean as mean_scores
from pipelines.options.registry import POOLED

Summary = dict[str, Any]
Row = dict[str, Any]
VALIDATION = "validation"  # accepted wherever the name of a protocol is
_COSTS = ("rounds", "bytes_down", "bytes_up", "seconds")
Figures = Sequence[Mapping[Hashable, float]]  # for each repeat, each client's score
Estimate = dict[str, Any]  # the `mean`, its standard `error`, and its `interval`


@dataclasses.dataclass
class Results:
    """The runs of a comparison so far."""

    summaries: dict[str, list[list[Summary]]]  # by variant, repeat and seed
    metric: str
    overlaps: dict[str, float] = dataclasses.field(default_factory=dict)  # see `over_clients`
    same_clients: bool = True  # whether an id means the same client in every repeat

    def runs(self, name: str) -> list[Summary]:
        return [run for repeat in self.summaries[name] for run in repeat]

    def first(self, name: str) -> Summary:
        return self.summaries[name][0][0]

    def ranked(self, protocol: str) -> list[str]:
        """Lists the variants that have the metric under this protocol, the best first."""
        names = [name for name in self.summaries if any(self.figures(name, protocol))]
        sign = METRICS[self.metric].sign
        return sorted(names, key=lambda name: -sign * self.estimate(name, protocol)["mean"])

    def figures(self, name: str, protocol: str) -> Figures:
        """Returns each repeat's scores by client, with None as the key of a pooled score.

        A repeat is empty if it lacks the metric, such as AUC where its only client has one class.
        """

        def by_client(scores: Row) -> dict[Any, float]:
            if "clients" in scores and _lists_everyone(scores):
                return counted_clients(scores["clients"], self.metric)
            return {} if scores.get(self.metric) is None else {None: scores[self.metric]}

        return [
            mean_scores([by_client(scores_of(run, protocol)) for run in repeat])
            for repeat in self.summaries[name]
        ]

    def estimate(self, name: str, protocol: str) -> Estimate:
        """Returns a variant's mean score with its interval, and each repeat's as `values`."""
        figures = [*filter(None, self.figures(name, protocol))]
        overlap = self.overlaps.get(protocol) if None in figures[0] else None
        values = [statistics.fmean(scores.values()) for scores in figures]
        return {**over_clients(figures, METRICS[self.metric].bounds, overlap), "values": values}

    def difference(self, ahead: str, behind: str, protocol: str) -> Estimate:
        """Returns `ahead` minus `behind`. The difference is `clear` if its interval excludes 0."""
        low, high = METRICS[self.metric].bounds
        repeats = zip(self.figures(ahead, protocol), self.figures(behind, protocol), strict=True)
        paired = (
            {client: a[client] - b[client] for client in a if client in b} for a, b in repeats
        )
        bounds = low - high, high - low
        estimate = over_clients([*filter(None, paired)], bounds, self.overlaps.get(protocol))
        interval = estimate["interval"]
        return {**estimate, "clear": bool(interval and interval[0] * interval[1] > 0)}

    def standings(self) -> dict[str, Any]:
        """Returns, for each protocol, the ranked variants and the difference of every pair."""
        standings = {}
        for protocol in ("unseen_clients", "own_test", "global_test"):
            if not (names := self.ranked(protocol)):
                continue
            rows = [self._row(name, protocol) for name in names]
            differences = [
                {"ahead": ahead, "behind": behind, **self.difference(ahead, behind, protocol)}
                for ahead, behind in itertools.combinations(names, 2)
            ]
            winner = _winner(rows, differences)
            standings[protocol] = {"methods": rows, "differences": differences, "winner": winner}
        return standings

    def _row(self, name: str, protocol: str) -> Row:
        runs, figures = self.runs(name), [*filter(None, self.figures(name, protocol))]
        if all(len(scores) == 1 for scores in figures):  # as where each repeat leaves a client out
            clients = {client for scores in figures for client in scores}
            figures = [
                {
                    client: mean_scores([scores.get(client) for scores in figures])
                    for client in clients
                }
            ]
        worst = [
            worst_tenth(scores.values(), self.metric) for scores in figures if None not in scores
        ]
        return {
            "name": name,
            "method": runs[0]["method"],
            **self.estimate(name, protocol),
            "worst_tenth": mean_scores(worst),
            **{cost: statistics.fmean(run[cost] for run in runs) for cost in _COSTS},
            "clients": _by_client(runs if self.same_clients else runs[:1], protocol),
        }


def scores_of(run: Summary, protocol: str) -> Row:
    return (run.get(VALIDATION) if protocol == VALIDATION else run["protocols"].get(protocol)) or {}


def _lists_everyone(scores: Row) -> bool:
    """Tells whether `clients` has each client of the mean. Real sites may hide theirs in it."""
    return "coverage" not in scores or scores["coverage"]["clients"] == len(scores["clients"])


def scored_ids(scores: Row) -> Collection[str]:
    """Returns who is in the scores, whether or not their own are shown."""
    return scores["coverage"]["scored"] if "coverage" in scores else scores.get("clients", {})


def _by_client(runs: list[Summary], protocol: str) -> dict[str, Row]:
    """Averages each client's scores, counts and interval ends over the runs that scored it."""
    rows_of_client = collections.defaultdict(list)
    for run in runs:
        for client, row in scores_of(run, protocol).get("clients", {}).items():
            rows_of_client[client].append(row)

    def averaged(rows: list[Row]) -> Row:
        flags = [row["flagged"] for row in rows if "flagged" in row]
        keys = (*METRICS, "examples", "rarest_class", "intervals")
        return {
            **{key: mean_scores([row.get(key) for row in rows]) for key in keys if key in rows[0]},
            **({"flagged": flags[0]} if 2 * len(flags) >= len(rows) else {}),
            "runs": len(rows),
        }

    return {client: averaged(rows) for client, rows in rows_of_client.items()}


def _winner(rows: list[Row], differences: list[Row]) -> str | None:
    """Returns the best variant that pools no rows, if it is clearly ahead of every other."""
    names = [row["name"] for row in rows if row["method"] != POOLED]
    leads = [pair for pair in differences if pair["ahead"] in names[:1] and pair["behind"] in names]
    return names[0] if leads and all(pair["clear"] for pair in leads) else None


def over_clients(
    figures: Figures,
    bounds: tuple[float, float] = (-math.inf, math.inf),
    overlap: float | None = None,
) -> Estimate:
    """Averages over clients, and then over repeats.

    The variance is the sum of that between repeats and that between clients, so that more repeats
    on the same clients can't shrink it to nothing. One repeat gives an `error` but no `interval`.
    An `overlap` is the ratio of scored rows to training rows in splits that share rows. Nadeau
    and Bengio's (2003) correction for those then replaces the variance between clients.
    """
    means = [statistics.fmean(scores.values()) for scores in figures]
    mean, count = statistics.fmean(means), len(means)
    # Each term is a part of the mean's variance, with its degrees of freedom.
    terms = [_between_clients(figures, means)] if overlap is None or count == 1 else []
    if count > 1:
        terms.append((statistics.variance(means) * (1 / count + (overlap or 0)), count - 1))
    variance = sum(part for part, _ in terms)
    interval = None
    if count > 1:
        # Welch and Satterthwaite's degrees of freedom
        freedom = 1 / (sum((part / variance) ** 2 / df for part, df in terms if part) or 1)
        half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
        interval = [max(mean - half, bounds[0]), min(mean + half, bounds[1])]
    return {"mean": mean, "error": math.sqrt(variance), "interval": interval}


def _between_clients(figures: Figures, means: Sequence[float]) -> tuple[float, int]:
    """Returns the cluster-robust variance, in which a client of several repeats counts once."""
    deviations: dict[Hashable, float] = collections.defaultdict(float)
    for scores, mean in zip(figures, means, strict=True):
        scale = math.sqrt(len(scores) * (len(scores) - 1)) * len(figures)
        for client, score in scores.items() if scale else ():
            deviations[client] += (score - mean) / scale
    freedom = min(len(deviations) - 1, sum(len(scores) - 1 for scores in figures))
    return sum(deviation**2 for deviation in deviations.values()), freedom
