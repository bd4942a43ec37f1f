"""Turns the summaries of a comparison's runs into rankings, with 95% intervals."""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from keras_models.tasks.registry import FULL_WEIGHT_ROWS, METRICS, counted_clients, worst_tenth
from pipelines.evaluation.scores import mean as mean_scores
from pipelines.experiments import intervals
from pipelines.experiments.intervals import Estimate, Figures
from pipelines.options.registry import POOLED
from pipelines.reports.text.figures import baselines_of

Summary = dict[str, Any]
Row = dict[str, Any]
VALIDATION = "validation"  # accepted wherever the name of a protocol is
_COSTS = ("rounds", "bytes_down", "bytes_up", "seconds")
_INDEPENDENT_SPLITS = 2  # however many splits are drawn, they score the same people again


@dataclasses.dataclass
class Results:
    """The runs of a comparison so far."""

    summaries: dict[str, list[list[Summary]]]  # by variant, repeat and seed
    metric: str
    overlaps: dict[str, float] = dataclasses.field(default_factory=dict)  # see `over_clients`
    same_clients: bool = True  # whether an id means the same client in every repeat
    discounts_tiny: bool = False  # whether a client under FULL_WEIGHT_ROWS counts by its rows

    def runs(self, name: str) -> list[Summary]:
        return [run for repeat in self.summaries[name] for run in repeat]

    def first(self, name: str) -> Summary:
        return self.summaries[name][0][0]

    def ranked(self, protocol: str) -> list[str]:
        """Lists the variants that have the metric under this protocol, the best first."""
        names = [name for name in self.summaries if any(self.figures(name, protocol))]
        sign = METRICS[self.metric].sign
        return sorted(names, key=lambda name: -sign * self.estimate(name, protocol)["mean"])

    def figures(self, name: str, protocol: str, *, of_constant: bool = False) -> Figures:
        """Returns each repeat's scores by client, with None as the key of a pooled score. With
        `of_constant`, they are those of a constant guess on the same rows.

        A repeat is empty if it lacks the metric, such as AUC where its only client has one class.
        """

        def by_client(scores: Row) -> dict[Any, float]:
            rows: dict[Any, Row] = {None: scores}
            if "clients" in scores and _lists_everyone(scores):
                rows = {
                    id: scores["clients"][id]
                    for id in counted_clients(scores["clients"], self.metric)
                }
            if of_constant:  # very many clients' own are not recorded, and their mean stands in
                rows = {
                    id: row.get("trivial") or scores.get("trivial", {}) for id, row in rows.items()
                }
            return {
                id: row[self.metric] for id, row in rows.items() if row.get(self.metric) is not None
            }

        return [
            mean_scores([by_client(scores_of(run, protocol)) for run in repeat])
            for repeat in self.summaries[name]
        ]

    def estimate(self, name: str, protocol: str, *, of_constant: bool = False) -> Estimate:
        """Returns a variant's mean score with its interval, and each repeat's as `values`."""
        metric = METRICS[self.metric]
        figures = self.figures(name, protocol, of_constant=of_constant)
        overlap = self.overlaps.get(protocol) if None in next(filter(None, figures)) else None
        estimate, people = self._averaged(figures, name, protocol, metric.bounds, overlap)
        if people:
            least = intervals.least_interval(metric, estimate["mean"], people)
            estimate = intervals.widened(estimate, least, metric.bounds)
        return {**estimate, "values": [statistics.fmean(s.values()) for s in figures if s]}

    def difference(self, ahead: str, behind: str, protocol: str) -> Estimate:
        """Returns `ahead` minus `behind`. The difference is `clear` if its interval excludes 0."""
        estimate = self._gap(ahead, self.figures(behind, protocol), protocol)[0]
        interval = estimate["interval"]
        return {**estimate, "clear": bool(interval and interval[0] * interval[1] > 0)}

    def against_constant(self, name: str, protocol: str) -> Estimate | None:
        """Returns a variant's lead over the `constant` guess, if that was scored.

        The lead is `clear` if it is over two standard errors, and more than luck with so few rows.
        """
        if not any(figures := self.figures(name, protocol, of_constant=True)):
            return None
        metric, constant = METRICS[self.metric], self.estimate(name, protocol, of_constant=True)
        gap, people = self._gap(name, figures, protocol)
        luck = intervals.least_interval(metric, constant["mean"], people or math.inf)
        least = max(2 * gap["error"], (luck[1] - luck[0]) / 2)
        classes = scores_of(self.first(name), protocol).get("recall_by_class")
        if self.metric == "accuracy" and classes:  # an unlucky constant may do worse than a die
            least += max(1 / len(classes) - constant["mean"], 0)
        return {**gap, "constant": constant["mean"], "clear": metric.sign * gap["mean"] > least}

    def _gap(self, name: str, others: Figures, protocol: str) -> tuple[Estimate, float | None]:
        metric, (low, high) = METRICS[self.metric], METRICS[self.metric].bounds
        repeats = zip(self.figures(name, protocol), others, strict=True)
        paired = [
            {client: a[client] - b[client] for client in a if client in b} for a, b in repeats
        ]
        bounds, overlap = (low - high, high - low), self.overlaps.get(protocol)
        estimate, people = self._averaged(paired, name, protocol, bounds, overlap)
        if people:
            level = self.estimate(name, protocol)["mean"]
            least = intervals.least_gap_interval(metric, estimate["mean"], level, people)
            estimate = intervals.widened(estimate, least, bounds)
        return estimate, people

    def _averaged(
        self,
        figures: Figures,
        name: str,
        protocol: str,
        bounds: tuple[float, float],
        overlap: float | None,
    ) -> tuple[Estimate, float | None]:
        """Also returns how many people one pooled score would need to be as precise, if known."""
        kept = [
            (s, repeat[0]) for s, repeat in zip(figures, self.summaries[name], strict=True) if s
        ]
        figures, sizes = [scores for scores, _ in kept], [_sizes(run, protocol) for _, run in kept]
        weights = [{c: min(rows, FULL_WEIGHT_ROWS) for c, (rows, _) in s.items()} for s in sizes]
        weights = weights if self.discounts_tiny else []
        estimate = intervals.over_clients(figures, bounds, overlap, weights)
        if not all(s.keys() >= scores.keys() for s, scores in zip(sizes, figures, strict=True)):
            return estimate, None
        variances = [
            sum(share**2 / size[client][1] for client, share in shares.items())
            for shares, size in zip(intervals.shares_of(figures, weights), sizes, strict=True)
        ]
        splits = len({tuple(size.items()) for size in sizes})
        return estimate, min(splits, _INDEPENDENT_SPLITS) / statistics.fmean(variances)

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
            constant = None
            if any(self.figures(names[0], protocol, of_constant=True)):
                constant = self.estimate(names[0], protocol, of_constant=True)["mean"]
            standings[protocol] = {
                "methods": rows,
                "differences": differences,
                "winner": winner,
                "constant": constant,
                "baselines": {
                    name: dataclasses.replace(self, metric=name).estimate(names[0], protocol)[
                        "mean"
                    ]
                    for name in baselines_of(self.metric)
                    if name in self.first(names[0])
                },
            }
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


def _sizes(run: Summary, protocol: str) -> Mapping[Hashable, tuple[float, float]]:
    """Returns the scored rows and people of each client, and under None of all together."""
    scores = scores_of(run, protocol)
    sizes: dict[Hashable, tuple[float, float]] = {
        id: (row["examples"], row.get("people", row["examples"]))
        for id, row in scores.get("clients", {}).items()
        if row.get("examples")
    }
    if rows := scores.get("examples"):
        shown = sizes or (_sizes(run, "own_test") if protocol == "global_test" else {})
        people_a_row = (
            sum(p for _, p in shown.values()) / sum(r for r, _ in shown.values()) if shown else 1
        )
        sizes[None] = rows, rows * people_a_row
    return sizes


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
