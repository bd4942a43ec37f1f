"""Averages scores over clients and repeats, with 95% intervals."""

import collections
import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from scipy.special import stdtrit

from keras_models.tasks.base import Metric
from pipelines.evaluation.scores import Z, wilson

Figures = Sequence[Mapping[Hashable, float]]  # for each repeat, a number for each client
Estimate = dict[str, Any]  # the `mean`, its standard `error`, and its `interval`


def over_clients(
    figures: Figures,
    bounds: tuple[float, float] = (-math.inf, math.inf),
    overlap: float | None = None,
    weights: Figures | None = None,
) -> Estimate:
    """Averages over clients, by their `weights` if there are any, and then over repeats.

    The variance is the sum of that between repeats and that between clients, so that more repeats
    on the same clients can't shrink it to nothing. One repeat gives an `error` but no `interval`.
    An `overlap` is the ratio of scored rows to training rows in splits that share rows. Nadeau
    and Bengio's (2003) correction for those then replaces the variance between clients.
    """
    shares = shares_of(figures, weights)
    means = [
        math.fsum(share[client] * score for client, score in scores.items())
        for scores, share in zip(figures, shares, strict=True)
    ]
    mean, count = statistics.fmean(means), len(means)
    # Each term is a part of the mean's variance, with its degrees of freedom.
    terms = [_between_clients(figures, shares, means)] if overlap is None or count == 1 else []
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


def shares_of(figures: Figures, weights: Figures | None) -> Figures:
    """Returns each client's share in its repeat's mean."""
    shares = []
    for number, scores in enumerate(figures):
        own = {client: weights[number].get(client, 1) if weights else 1 for client in scores}
        total = sum(own.values())
        shares.append({client: weight / total for client, weight in own.items()})
    return shares


def _between_clients(
    figures: Figures, shares: Figures, means: Sequence[float]
) -> tuple[float, int]:
    """Returns the cluster-robust variance, in which a client of several repeats counts once."""
    deviations: dict[Hashable, float] = collections.defaultdict(float)
    for scores, share, mean in zip(figures, shares, means, strict=True):
        for client, score in scores.items() if len(scores) > 1 else ():
            scale = math.sqrt(len(scores) / (len(scores) - 1)) / len(figures)
            deviations[client] += scale * share[client] * (score - mean)
    freedom = min(len(deviations) - 1, sum(len(scores) - 1 for scores in figures))
    return sum(deviation**2 for deviation in deviations.values()), freedom


def least_interval(metric: Metric, score: float, people: float) -> list[float]:
    """Returns the interval that so few `people` leave around a score, even if all repeats agree."""
    if metric.bounds == (0, 1):
        return wilson(score, people)
    factor = math.exp(Z / math.sqrt(2 * people))  # as for the standard deviation of normal errors
    return sorted(
        metric.perfect + (score - metric.perfect) * scale for scale in (1 / factor, factor)
    )


def least_gap_interval(metric: Metric, gap: float, level: float, people: float) -> list[float]:
    """Returns that interval for the `gap` between two scores near `level`, on the same rows.

    Two shares differ on at least the rows that make up their gap, and may on two more people's.
    """
    if metric.bounds == (0, 1):
        half = Z * math.sqrt((abs(gap) + 2 / people) / people)
    else:
        error = abs(level - metric.perfect)
        half = Z * max(abs(gap) / math.sqrt(people), error / people)
    return [gap - half, gap + half]


def widened(estimate: Estimate, least: Sequence[float], bounds: Sequence[float]) -> Estimate:
    if not (interval := estimate["interval"]):
        return estimate
    ends = max(min(interval[0], least[0]), bounds[0]), min(max(interval[1], least[1]), bounds[1])
    return {**estimate, "interval": list(ends)}
