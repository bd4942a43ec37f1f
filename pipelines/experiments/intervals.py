"""Means with 95% intervals that cover the split, the seed and the clients."""

import collections
import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from scipy.special import stdtrit

Figures = Sequence[Mapping[Hashable, float]]  # for each repeat, each client's score
Estimate = dict[str, Any]  # the `mean`, its standard `error`, and its `interval`


def over_clients(
    figures: Figures,
    bounds: tuple[float, float] = (-math.inf, math.inf),
    overlap: float | None = None,
) -> Estimate:
    """Averages over clients, and then over repeats.

    The variance is the sum of that between repeats and that between clients, so that more repeats
    on the same clients can't shrink it to nothing. One repeat gives an `error` but no `interval`.

    Args:
        figures: Each client's score in each repeat.
        bounds: The range of the metric, to which the interval is cut.
        overlap: The ratio of scored rows to training rows, if the repeats split the same clients'
            rows anew. Nadeau and Bengio's (2003) correction for splits that share rows then
            replaces the variance between clients.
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


def paired(first: Figures, second: Figures) -> Figures:
    """Returns the first's scores minus the second's, for the clients that both have."""
    repeats = zip(first, second, strict=True)
    differences = ({name: a[name] - b[name] for name in a if name in b} for a, b in repeats)
    return [*filter(None, differences)]


def _between_clients(figures: Figures, means: Sequence[float]) -> tuple[float, int]:
    """Returns the cluster-robust variance, in which a client of several repeats counts once."""
    deviations: dict[Hashable, float] = collections.defaultdict(float)
    for scores, mean in zip(figures, means, strict=True):
        scale = math.sqrt(len(scores) * (len(scores) - 1)) * len(figures)
        for client, score in scores.items() if scale else ():
            deviations[client] += (score - mean) / scale
    freedom = min(len(deviations) - 1, sum(len(scores) - 1 for scores in figures))
    return sum(deviation**2 for deviation in deviations.values()), freedom
