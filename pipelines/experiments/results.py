"""The summaries of a comparison's runs, as paired figures."""

import dataclasses
import statistics
from collections.abc import Hashable
from typing import Any

from keras_models.tasks.metrics import METRICS, counted_clients
from pipelines.evaluation import scores
from pipelines.experiments.intervals import Estimate, Figures, over_clients, paired

Summary = dict[str, Any]
VALIDATION = "validation"  # it stands where a protocol would


@dataclasses.dataclass
class Results:
    """`overlaps` has, for the rows that each repeat draws anew from the same clients, their ratio
    to the training rows."""

    summaries: dict[str, list[list[Summary]]]  # by variant, repeat and seed
    metric: str
    overlaps: dict[str, float] = dataclasses.field(default_factory=dict)

    def runs(self, name: str) -> list[Summary]:
        return [run for repeat in self.summaries[name] for run in repeat]

    def first(self, name: str) -> Summary:
        return self.summaries[name][0][0]

    def scored(self, protocol: str) -> list[str]:
        """Lists the variants that have the metric under this protocol, the best first."""
        names = [name for name in self.summaries if any(self.figures(name, protocol))]
        sign = METRICS[self.metric].sign
        return sorted(names, key=lambda name: -sign * self.level(name, protocol)["mean"])

    def figures(self, name: str, protocol: str) -> Figures:
        """A repeat without the metric, as where its one client has one class, is empty."""
        return [
            scores.mean([self._by_client(scores_of(run, protocol)) for run in repeat])
            for repeat in self.summaries[name]
        ]

    def level(self, name: str, protocol: str) -> Estimate:
        figures = [own for own in self.figures(name, protocol) if own]
        overlap = self.overlaps.get(protocol) if None in figures[0] else None
        found = over_clients(figures, METRICS[self.metric].bounds, overlap)
        return {**found, "values": [statistics.fmean(own.values()) for own in figures]}

    def difference(self, ahead: str, behind: str, protocol: str) -> Estimate:
        """Returns the first's score less the second's. It is `clear` if its interval excludes 0."""
        low, high = METRICS[self.metric].bounds
        gaps = paired(self.figures(ahead, protocol), self.figures(behind, protocol))
        found = over_clients(gaps, (low - high, high - low), self.overlaps.get(protocol))
        ends = found["interval"]
        return {**found, "clear": bool(ends and ends[0] * ends[1] > 0)}

    def _by_client(self, found: scores.Scores) -> dict[Hashable, float]:
        if "clients" in found:
            return {**counted_clients(found["clients"], self.metric)}  # type: ignore[dict-item]
        return {} if found.get(self.metric) is None else {None: found[self.metric]}


def scores_of(run: Summary, protocol: str) -> scores.Scores:
    return (run.get(VALIDATION) if protocol == VALIDATION else run["protocols"].get(protocol)) or {}
