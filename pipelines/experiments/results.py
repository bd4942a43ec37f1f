"""Turns the summaries of a comparison's runs into means, paired differences and rankings."""

import collections
import dataclasses
import itertools
import statistics
from typing import Any

from keras_models.tasks.metrics import counted_clients, worst_tenth
from keras_models.tasks.registry import METRICS
from pipelines.evaluation.scores import Scores, mean
from pipelines.experiments.intervals import Estimate, Figures, over_clients, paired
from pipelines.options.registry import POOLED

Summary = dict[str, Any]
Row = dict[str, Any]
VALIDATION = "validation"  # accepted wherever the name of a protocol is
_COSTS = ("rounds", "bytes_down", "bytes_up", "seconds")


@dataclasses.dataclass
class Results:
    """The runs of a comparison so far.

    Attributes:
        summaries: The runs' summaries, by variant, repeat and seed.
        metric: The metric that ranks the variants.
        overlaps: By protocol, the `overlap` of `over_clients`.
        same_clients: Whether an id means the same client in every repeat.
    """

    summaries: dict[str, list[list[Summary]]]
    metric: str
    overlaps: dict[str, float] = dataclasses.field(default_factory=dict)
    same_clients: bool = True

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

        def by_client(scores: Scores) -> dict[Any, float]:
            if "clients" in scores:
                return counted_clients(scores["clients"], self.metric)
            return {} if scores.get(self.metric) is None else {None: scores[self.metric]}

        return [
            mean([by_client(scores_of(run, protocol)) for run in repeat])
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
        differences = paired(self.figures(ahead, protocol), self.figures(behind, protocol))
        estimate = over_clients(differences, (low - high, high - low), self.overlaps.get(protocol))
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
                {client: mean([scores.get(client) for scores in figures]) for client in clients}
            ]
        worst = [
            worst_tenth(scores.values(), self.metric) for scores in figures if None not in scores
        ]
        return {
            "name": name,
            "method": runs[0]["method"],
            **self.estimate(name, protocol),
            "worst_tenth": mean(worst),
            **{cost: statistics.fmean(run[cost] for run in runs) for cost in _COSTS},
            "clients": _by_client(runs if self.same_clients else runs[:1], protocol),
        }


def scores_of(run: Summary, protocol: str) -> Scores:
    return (run.get(VALIDATION) if protocol == VALIDATION else run["protocols"].get(protocol)) or {}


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
            **{key: mean([row.get(key) for row in rows]) for key in keys if key in rows[0]},
            **({"flagged": flags[0]} if 2 * len(flags) >= len(rows) else {}),
            "runs": len(rows),
        }

    return {client: averaged(rows) for client, rows in rows_of_client.items()}


def _winner(rows: list[Row], differences: list[Row]) -> str | None:
    """Returns the best variant that pools no rows, if it is clearly ahead of every other."""
    names = [row["name"] for row in rows if row["method"] != POOLED]
    leads = [pair for pair in differences if pair["ahead"] in names[:1] and pair["behind"] in names]
    return names[0] if leads and all(pair["clear"] for pair in leads) else None
