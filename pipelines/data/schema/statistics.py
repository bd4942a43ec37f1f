"""The statistics that a table's encoder needs, gathered in pieces and merged in a fixed order."""

import collections
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MAX_CATEGORIES = 200
_MIN_COVERED = 0.05
Feature = dict[str, Any]


def measure(rows: pa.Table, feature: Feature) -> Any:
    """One piece's statistics, as JSON."""
    cells = rows[feature["input"]]
    if feature["type"] == "text":
        return int(np.count_nonzero(pc.binary_length(cells)))
    if feature["type"] == "category":
        counts = pc.value_counts(pc.ascii_lower(cells)).to_pylist()
        by_value = {c["values"]: c["counts"] for c in counts}
        return [len(cells) - by_value.get("", 0), dict(_commonest(by_value, 10 * _MAX_CATEGORIES))]
    values = cells.to_numpy().astype(np.float64)
    present = values[~np.isnan(values)]
    moments = [present.mean(), present.var()] if present.size else [0.0, 0.0]
    return [present.size, *moments, values.size - present.size]


def fitted(feature: Feature, pieces: list[Any]) -> Feature:
    if feature["type"] == "text":
        return {**feature, "filled": any(pieces)}
    if feature["type"] == "category":
        counts: collections.Counter[str] = collections.Counter()
        for _, piece in pieces:
            counts.update(piece)
        # A value seen once teaches nothing, and may identify a person.
        repeated = [value for value, count in _commonest(counts, _MAX_CATEGORIES) if count > 1]
        covered = sum(counts[value] for value in repeated if value)
        free_text = covered < _MIN_COVERED * sum(filled for filled, _ in pieces)
        return {**feature, "vocabulary": [] if free_text else repeated}
    sizes, means, variances, missing = np.array(pieces).T
    shares = sizes / max(sizes.sum(), 1)
    mean = shares @ means
    scale = np.sqrt(shares @ (variances + (means - mean) ** 2))
    varies = scale > 1e-12 * abs(mean)
    return {
        **feature,
        "mean": float(mean),
        "scale": float(scale) if varies else 0.0,
        "flag_missing": bool(missing.sum() and sizes.sum()),
    }


def is_informative(feature: Feature) -> bool:
    return any(
        feature.get(key) for key in ("shape", "vocabulary", "scale", "flag_missing", "filled")
    )


def _commonest(counts: dict[str, int], limit: int) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:limit]
