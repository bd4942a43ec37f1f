"""Compares a table's rows with what an export's manifest says of its training rows."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_models.base.lazy import special
from keras_models.preprocessing.encoders import normal_category

Feature = Mapping[str, Any]
# The keys of a feature that describe its usual values. None means that nothing was recorded.
KEYS = ("vocabulary", "missing_share", "unknown_share", "low", "high", "magnitude")
_SIGNIFICANCE = 0.001
_MIN_SHIFTED_SHARE = 0.2  # of the cells, outside the usual range
_FAR = 5  # widths of the usual range, beyond which one cell is enough
_OTHER_UNIT = 8  # times smaller, in the median of at least _MIN_CELLS
_MIN_CELLS = 20


class DriftCounter:
    """Counts the cells of each input that are missing, unknown or out of range."""

    def __init__(self, features: Sequence[Feature]) -> None:
        numbers = [feature for feature in features if feature["type"] == "number"]
        self._numbers = [feature["input"] for feature in numbers]
        bounds = [[feature["low"], feature["high"]] for feature in numbers]
        self._low, self._high = np.array(bounds, float).reshape(-1, 2).T[..., None]  # None is NaN
        self._strings = {
            feature["input"]: _known(feature)
            for feature in features
            if feature["type"] in ("category", "text")
        }

    def count(self, inputs: Mapping[str, np.ndarray]) -> dict[tuple[str, str], int]:
        """Returns the counts that are not zero, by input and kind."""
        counts: dict[tuple[str, str], int] = {}
        if self._numbers:
            cells = np.array([inputs[name] for name in self._numbers])
            outside = (cells < self._low) | (cells > self._high)
            for kind, mask in (("missing", np.isnan(cells)), ("out_of_range", outside)):
                sums = mask.sum(axis=1)
                counts |= {
                    (self._numbers[index], kind): int(sums[index]) for index in np.flatnonzero(sums)
                }
        for name, known in self._strings.items():
            missing, unknown = _missing_and_unknown(inputs[name], known)
            counts |= {(name, "missing"): missing, (name, "unknown"): unknown.total()}
        return {key: count for key, count in counts.items() if count}


def differences(feature: Feature, cells: np.ndarray) -> Iterator[str]:
    """Yields a sentence for each way in which a column differs from training beyond chance."""
    if "shape" in feature or feature.get("vocabulary") == []:  # which the model ignores
        return
    name, rows = repr(feature["column"]), len(cells)
    if feature["type"] == "number":
        missing, unknown = int(np.isnan(cells).sum()), collections.Counter[str]()
    else:
        missing, unknown = _missing_and_unknown(cells, _known(feature))
    if _is_often_missing(missing, rows, usual := feature.get("missing_share")):
        trained = "" if usual is None else f", against {usual:.1%} in training".replace(".0%", "%")
        yield f"{name} is missing in {missing:,} of {rows:,} rows{trained}."
    # Any unknown category is news if training saw none. Rare ones vary more than by chance.
    usual = 0.02 if feature.get("unknown_share") is None else feature["unknown_share"]
    if _is_unlikely(unknown.total(), rows, min(2 * usual, (1 + usual) / 2)):
        known = _some([value for value in feature["vocabulary"] if value]) or "none"
        yield (
            f"{name} has an unknown category in {unknown.total():,} of {rows:,} rows: "
            f"{_some([value for value, _ in unknown.most_common()])}. "
            f"The model knows {known}."
        )
    if feature.get("low") is not None and missing < rows:
        yield from _range_differences(feature, cells[~np.isnan(cells)].astype(float))


def _range_differences(feature: Feature, values: np.ndarray) -> Iterator[str]:
    def shown(value: float) -> str:
        is_date = "date_order" in feature and abs(value) < 1e7
        return str(np.datetime64(int(value), "D")) if is_date else f"{value:.6g}"

    name, low, high = repr(feature["column"]), feature["low"], feature["high"]
    usual = f"its usual range in training, {shown(low)} to {shown(high)}"
    beyond = np.maximum(low - values, values - high) / (high - low)
    outside, far, count = values[beyond > 0], values[beyond > _FAR], len(values)
    sizes = np.abs(values[values != 0])
    if len(outside) >= _MIN_SHIFTED_SHARE * count and _is_unlikely(len(outside), count, 0.05):
        yield (
            f"{name} has {len(outside):,} of {count:,} values outside {usual}, such as "
            f"{shown(np.sort(outside)[len(outside) // 2])}. Check its unit."
        )
    elif len(far):
        yield (
            f"{name} has {len(far):,} of {count:,} values far outside {usual}, such as "
            f"{shown(values[beyond.argmax()])}."
        )
    # Fractions in place of percentages stay inside a range that starts at 0.
    elif len(sizes) >= _MIN_CELLS and np.median(sizes) * _OTHER_UNIT < (feature["magnitude"] or 0):
        yield (
            f"{name} has values of about {np.median(sizes):.2g}, against "
            f"{feature['magnitude']:.2g} in training. Check its unit."
        )


def _is_often_missing(missing: int, rows: int, usual: float | None) -> bool:
    if usual is None:
        return missing == rows > 1
    # Clients differ in what they record, so a modest rise is expected.
    enough = min(usual + 0.25, 1) if usual else 0.05
    return missing >= enough * rows and _is_unlikely(missing, rows, usual)


def _is_unlikely(count: int, rows: int, rate: float) -> bool:
    """Tells whether `count` or more events in `rows` trials would be rare at this rate."""
    return count > 0 and bool(special.bdtrc(count - 1, rows, rate) < _SIGNIFICANCE)


def _known(feature: Feature) -> set[str]:
    return set(map(normal_category, feature.get("vocabulary") or ()))


def _missing_and_unknown(
    cells: np.ndarray, known: set[str]
) -> tuple[int, collections.Counter[str]]:
    """Counts the empty cells, and each unknown category. Without a vocabulary none is unknown."""
    missing, unknown = 0, collections.Counter[str]()
    for cell, count in collections.Counter(cells.tolist()).items():
        text = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
        if not text.strip():
            missing += count
        elif known and normal_category(text) not in known:
            unknown[text] += count
    return missing, unknown


def _some(values: list[str]) -> str:
    return ", ".join(repr(value[:40]) for value in values[:5]) + ", …" * (len(values) > 5)
