"""Means with 95% intervals that cover the split, the seed and the clients."""

import collections
import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from scipy.special import stdtrit

Figures = Sequence[Mapping[Hashable, float]]  # for each repeat, each client's score
Estimate = dict[str, Any]
Term = tuple[float, int]  # a part of the mean's variance, and its degrees of freedom
_ANY = (-math.inf, math.inf)


def estimate(values: Sequence[float]) -> Estimate:
    """Returns the mean and Student's 95% interval for it. One value gives no interval."""
    return over_clients([{None: value} for value in values])


def over_clients(
    figures: Figures, bounds: tuple[float, float] = _ANY, overlap: float | None = None
) -> Estimate:
    """Averages over clients, then over repeats. One repeat gives an `error` but no `interval`.

    The variance is that between repeats plus that between clients, so more repeats on the same
    clients can't shrink it to nothing. With an `overlap`, the ratio of scored rows to training
    rows, the clients are taken as given, and the second part is instead Nadeau and Bengio's (2003)
    correction for splits that share their rows.
    """
    values = [statistics.fmean(own.values()) for own in figures]
    mean, count = statistics.fmean(values), len(values)
    terms = [_between_clients(figures, values)] if overlap is None or count == 1 else []
    if count > 1:
        terms.append((statistics.variance(values) * (1 / count + (overlap or 0)), count - 1))
    variance = sum(part for part, _ in terms)
    found: Estimate = {"mean": mean, "error": math.sqrt(variance), "interval": None}
    if count > 1:
        # Welch and Satterthwaite's degrees of freedom
        freedom = 1 / (sum((part / variance) ** 2 / own for part, own in terms if part) or 1)
        half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
        found["interval"] = [max(mean - half, bounds[0]), min(mean + half, bounds[1])]
    return found


def paired(first: Figures, second: Figures) -> Figures:
    """Returns the first's scores less the second's, for the clients that both have."""
    each = ({n: a[n] - b[n] for n in a if n in b} for a, b in zip(first, second, strict=True))
    return [own for own in each if own]


def _between_clients(figures: Figures, means: Sequence[float]) -> Term:
    """The cluster-robust variance: a client that several repeats score counts as one."""
    pulls: dict[Hashable, float] = collections.defaultdict(float)
    for own, mean in zip(figures, means, strict=True):
        for client, score in own.items() if len(own) > 1 else ():
            pulls[client] += (score - mean) / math.sqrt(len(own) * (len(own) - 1)) / len(figures)
    freedom = min(len(pulls) - 1, sum(len(own) - 1 for own in figures))
    return sum(pull**2 for pull in pulls.values()), freedom
