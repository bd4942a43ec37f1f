"""Measures what a table's encoder needs to know, in pieces that are merged in a fixed order.

A column of numbers is summarised by the count, mean and variance of its cells in each bin of a
fixed grid. Since the grid does not depend on the data, clients could sum their summaries.
"""

import collections
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.people import MIN_PEOPLE

_MAX_CATEGORIES = 200
_MIN_COVERED = 0.05
BIN_SHIFT = 21  # a bin is a float32's sign, exponent and next two bits: four for each doubling
BIN = np.dtype([("key", "u2"), ("count", "i8"), ("mean", "f8"), ("variance", "f8")])
_MAX_OUTLIER_SHARE = 0.05
_MIN_OUTLIER_GAP = 5  # times the distance from the median to the farthest other cell
_MIN_OUTLIER_DEVIATIONS = 15
_MIN_CELLS_FOR_RANGE = 20  # the range of fewer cells would describe single rows
Feature = dict[str, Any]
_NO_RANGE = dict.fromkeys(("low", "high", "magnitude"))
UNUSED_NUMBER = {"mean": 0.0, "scale": 0.0, "outliers": 0, **_NO_RANGE}


def measure(rows: pa.Table, feature: Feature) -> Any:
    """Returns the statistics of one column in one piece of the rows."""
    cells = rows[feature["input"]]
    if feature["type"] == "text":
        return int(np.count_nonzero(pc.binary_length(cells)))
    if feature["type"] == "category":
        counts = pc.value_counts(pc.ascii_lower(cells)).to_pylist()
        by_value = {c["values"]: c["counts"] for c in counts}
        missing = by_value.get("", 0)
        return len(cells) - missing, missing, dict(_commonest(by_value, 10 * _MAX_CATEGORIES))
    return measure_numbers(cells.to_numpy().astype(np.float32))


def measure_numbers(values: np.ndarray) -> tuple[np.ndarray, int]:
    present = values[~np.isnan(values)] + np.float32(0)  # which turns -0.0 into 0.0
    return binned(keys_of(present), np.ones(len(present)), present, 0), values.size - present.size


def fitted(
    feature: Feature, pieces: list[Any], min_rows: int = MIN_PEOPLE, tail_rows: int = MIN_PEOPLE
) -> Feature:
    """Returns `feature` with the merged statistics of `pieces`, as docs/formats.md lists them.

    A category needs `min_rows`. At each end of a column of numbers, `tail_rows` have no part in its
    usual range.
    """
    if feature["type"] == "text":
        return {**feature, "filled": any(pieces)}
    if feature["type"] == "category":
        return {**feature, **_fit_category(pieces, min_rows)}
    return {**feature, **_fit_number(pieces, tail_rows)}


def is_informative(feature: Feature) -> bool:
    """Tests whether a fitted feature can tell two training rows apart."""
    return any(
        feature.get(key) for key in ("shape", "vocabulary", "scale", "flag_missing", "filled")
    )


def outlier_notes(features: list[Feature]) -> list[str]:
    """Returns a warning that counts the cells that were left out of the scaling, if any were."""
    named = [f"{f['column']!r} has {f['outliers']:,}" for f in features if f.get("outliers")]
    more = f"; and so do {len(named) - 5} more columns" if len(named) > 5 else ""
    return [
        f"Warning: some cells lie far from the rest of their column: {'; '.join(named[:5])}{more}. "
        "They are clipped, and left out of the scaling. Name any codes in --missing_values."
    ] * bool(named)


def farthest_outlier(pieces: list[Any]) -> float:
    """Takes a column that has outliers. The result may be one person's cell."""
    return float(split_outliers(_merged(pieces))[1]["mean"][-1])


def usual_moments(pieces: list[Any]) -> tuple[float, float]:
    """Returns the mean and the standard deviation of a column of numbers, without its outliers."""
    return mean_and_deviation(split_outliers(_merged(pieces))[0])


def _fit_category(pieces: list[Any], min_rows: int) -> Feature:
    counts: collections.Counter[str] = collections.Counter()
    for *_, piece in pieces:
        counts.update(piece)
    filled, missing = sum(piece[0] for piece in pieces), sum(piece[1] for piece in pieces)
    # A rare value teaches little, and may identify a person.
    repeated = [value for value, count in _commonest(counts, _MAX_CATEGORIES) if count >= min_rows]
    covered = sum(counts[value] for value in repeated if value)
    is_free_text = covered < _MIN_COVERED * filled
    return {
        "vocabulary": [] if is_free_text else repeated,
        "missing_share": _share(missing, filled + missing),
        "unknown_share": _share(filled - covered, filled + missing),
    }


def _merged(pieces: list[Any]) -> np.ndarray:
    """Returns the bins of all pieces of a column of numbers, sorted."""
    joined = np.concatenate([bins for bins, _ in pieces])
    bins = binned(*(joined[field] for field in ("key", "count", "mean", "variance")))
    return np.sort(bins, order="mean")


def _fit_number(pieces: list[Any], tail_rows: int) -> Feature:
    bins = _merged(pieces)
    filled, missing = int(bins["count"].sum()), sum(count for _, count in pieces)
    usual, outliers = split_outliers(bins)
    mean, scale = mean_and_deviation(usual)
    varies = scale > 1e-12 * abs(mean)
    described = varies and filled >= _MIN_CELLS_FOR_RANGE
    return {
        "mean": mean if varies else 0.0,  # or it would be the value of perhaps one row
        "scale": scale if varies else 0.0,
        "flag_missing": bool(missing and filled),
        "missing_share": _share(missing, filled + missing),
        "outliers": int(outliers["count"].sum()),
        **(_usual_range(usual, tail_rows) if described else _NO_RANGE),
    }


def binned(
    keys: np.ndarray, counts: np.ndarray, means: np.ndarray, variances: np.ndarray | float
) -> np.ndarray:
    """Pools the groups of cells that have the same key. Returns the bins that are not empty."""
    keys = keys.astype(np.intp)
    count = np.bincount(keys, counts)
    mean = np.bincount(keys, counts * means) / np.maximum(count, 1)
    squares = np.bincount(keys, counts * (variances + (means - mean[keys]) ** 2))
    used = np.flatnonzero(count)
    bins = np.empty(len(used), BIN)
    bins["key"], bins["count"], bins["mean"] = used, count[used], mean[used]
    bins["variance"] = squares[used] / count[used]
    return bins


def keys_of(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).view(np.uint32) >> BIN_SHIFT


def split_outliers(bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Splits sorted bins into the usual ones, still sorted, and the outliers, farthest last.

    Outliers are a few cells beyond a wide gap. A long tail has no such gap, and so it is kept.
    """
    if not len(bins):
        return bins, bins
    distances = np.abs(bins["mean"] - _quantile(bins, 0.5)["mean"])
    order = np.argsort(distances, kind="stable")
    outward, distances = bins[order], distances[order]
    total = bins["count"].sum()
    beyond = total - np.cumsum(outward["count"])[:-1]
    is_gap = distances[1:] > _MIN_OUTLIER_GAP * distances[:-1]
    for last in np.flatnonzero(is_gap & (beyond <= max(_MAX_OUTLIER_SHARE * total, 1))):
        usual = outward[: last + 1]
        # In a rare flag, or a column of mostly zeros, the few other cells are all that it says.
        varied = usual["count"].sum() - usual["count"][usual["variance"] == 0].max(initial=0)
        is_far = distances[last + 1] > _MIN_OUTLIER_DEVIATIONS * mean_and_deviation(usual)[1]
        if is_far and varied >= 4 * beyond[last]:
            return np.sort(usual, order="mean"), outward[last + 1 :]
    return bins, bins[:0]


def _usual_range(bins: np.ndarray, tail_rows: int) -> Feature:
    """Returns the range of usual cells, and the median size of those that are not zero.

    An export publishes these, so they are rounded moments or edges of bins, never a cell's value.
    """
    mean, scale = mean_and_deviation(bins)
    tail = min(max(0.01, tail_rows / bins["count"].sum()), 0.5)
    low, high = (_edges(_quantile(bins, share)) for share in (tail, 1 - tail))
    digits = 1 - math.floor(math.log10(scale))
    sized = bins[bins["key"] > 0]
    is_sized = sized["count"].sum() >= max(_MIN_CELLS_FOR_RANGE, tail_rows)
    median = _quantile(sized[np.argsort(np.abs(sized["mean"]))], 0.5) if is_sized else bins[0]
    return {
        "low": min(round(mean - 3 * scale, digits), max(low)),
        "high": max(round(mean + 3 * scale, digits), min(high)),
        "magnitude": abs(_edges(median)[0]) if is_sized else None,
    }


def mean_and_deviation(bins: np.ndarray) -> tuple[float, float]:
    shares = bins["count"] / max(bins["count"].sum(), 1)
    mean = shares @ bins["mean"]
    return float(mean), float(np.sqrt(shares @ (bins["variance"] + (bins["mean"] - mean) ** 2)))


def _quantile(bins: np.ndarray, share: float) -> np.ndarray:
    """Returns the bin in which the running count reaches this share of the cells."""
    counts = np.cumsum(bins["count"])
    return bins[np.searchsorted(counts, share * counts[-1])]


def _edges(summary: np.ndarray) -> list[float]:
    """Returns a bin's edge nearer to zero, and then its other one."""
    bits = np.array([summary["key"], summary["key"] + (summary["key"] > 0)], np.uint32) << BIN_SHIFT
    return bits.view(np.float32).tolist()


def _share(count: int, total: int) -> float:
    """Rounds up to a thousandth, so that 0 means none."""
    return math.ceil(1000 * count / max(total, 1)) / 1000


def _commonest(counts: dict[str, int], limit: int) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:limit]
