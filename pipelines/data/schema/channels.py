"""Fits the mean and the scale of each channel of an array. A row's last axis is its channels.

Each row gives two numbers for a channel: its own mean there, and its own standard deviation. These
are measured as a table's columns are, at real sites and under differential privacy too, and their
moments add up to those of the channel.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipelines.data.schema import statistics
from pipelines.data.schema.statistics import Feature

ARRAY = "array"  # the type of such a feature


def summary_names(feature: Feature) -> list[str]:
    """Names the columns that `summaries` returns. Any other type of feature has none."""
    channels = range(feature["shape"][-1]) if feature["type"] == ARRAY else ()
    return [f"_{what}{channel}" for what in ("mean", "deviation") for channel in channels]


def summaries(feature: Feature, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns float32 columns, with NaN where a row lacks all of a channel."""
    if feature["type"] != ARRAY:
        return {}
    *others, channels = feature["shape"]
    values = np.ma.masked_invalid(rows.reshape(len(rows), math.prod(others), channels), copy=False)
    moments = (part.filled(np.nan) for part in (values.mean(axis=1), values.std(axis=1)))
    columns = np.concatenate([part.T for part in moments]).astype(np.float32)
    return dict(zip(summary_names(feature), columns, strict=True))


def measure(feature: Feature, rows: np.ndarray) -> dict[str, Any]:
    """Returns what `statistics.measure` does, for each of the `summaries`."""
    return {n: statistics.measure_numbers(cells) for n, cells in summaries(feature, rows).items()}


def fitted(feature: Feature, pieces: Sequence[Mapping[str, Any]]) -> Feature:
    """Merges what `measure` returned. A few rows far from the others are left out."""
    names = summary_names(feature)
    moments = [statistics.usual_moments([piece[name] for piece in pieces]) for name in names]
    return with_moments(feature, *np.transpose(moments))


def with_moments(feature: Feature, means: np.ndarray, deviations: np.ndarray) -> Feature:
    """Takes the mean and the standard deviation of each of the `summaries`."""
    (mean, within), (between, spread) = np.split(means, 2), np.split(deviations, 2)
    scale = np.sqrt(between**2 + within**2 + spread**2)
    scale[scale <= 1e-6 * np.abs(mean)] = 0  # as for a column that never varies
    return {**feature, "mean": np.where(scale > 0, mean, 0).tolist(), "scale": scale.tolist()}
