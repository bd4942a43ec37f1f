"""95% intervals for one client's scores, from their standard errors."""

import math
from typing import Any

from keras_models.tasks.metrics import BY_CLASS, METRICS
from tff_algos.analytics import jackknife

_Z = 1.959964


def client_interval(metric: str, client: dict[str, Any], error: float | None) -> list[float] | None:
    """Returns an interval within the metric's range, or None if the rows are too few for one."""
    from scipy.special import stdtrit  # here, so that the first round does not wait for it

    score, rows = client[metric], client["examples"]
    if score is None or error is None or rows < 2:
        return None
    low, high = METRICS[metric].bounds
    half = float(stdtrit(min(rows, jackknife.GROUPS) - 1, 0.975)) * error
    if (low, high) == (0, 1):
        if metric == "accuracy" and "rarest_class" in client:  # a plain share of the rows
            return _wilson(score, rows)
        if error > 1e-9 and 0 < score < 1:  # as many rows as would give a share this error
            return _wilson(score, score * (1 - score) * (_Z / half) ** 2)
        return _wilson(
            score, max(client.get("rarest_class", rows), 1) if metric in BY_CLASS else rows
        )
    # An error is skewed away from its bound, so the interval is even in its logarithm.
    bound = low if math.isfinite(low) else high
    factor = math.exp(min(half / abs(score - bound), 10)) if score != bound else 1
    return sorted(bound + (score - bound) * one for one in (1 / factor, factor))


def _wilson(share: float, rows: float) -> list[float]:
    weight = _Z**2 / rows
    half = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = ((share + weight / 2 + side * half) / (1 + weight) for side in (-1, 1))
    return [low if share > 0 else 0.0, high if share < 1 else 1.0]  # exactly, despite rounding
