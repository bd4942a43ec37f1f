"""Finds the mean and the scale of columns of numbers from noisy histograms, with no known range.

The first histogram counts on the powers of two. Each later one zooms in on where the one before
found values. Only counts that stand clear of the noise are believed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Given grids [columns or 1, points] and how many such calls share the budget, it returns the noisy
# counts [columns, points + 1], whose last are the missing cells.
Count = Callable[[np.ndarray, int], np.ndarray]
_POWERS = 2.0 ** np.arange(-40, 41)
_FIRST_GRID = np.concatenate([-_POWERS[::-1], [0], _POWERS])
_ZERO = len(_POWERS)  # its place in that grid
# A count is believed from this many deviations of the noise: more where values seldom lie, and
# fewer beside a count that is believed.
_IS_ORDINARY = (_FIRST_GRID == 0) | ((abs(_FIRST_GRID) >= 2**-3) & (abs(_FIRST_GRID) <= 2**10))
_FIRST_CLEAR, _CLEAR, _BESIDE = np.where(_IS_ORDINARY, 3.3, 5.0), 3.0, 1.3
_LEAST_SHARE = 0.01  # rarer values far from the others are outliers
_ZOOMS_FROM = (14, 70)  # members, in deviations of the noise, for a second and a third histogram
_POINTS = (9, 65)
_MAX_WIDENING = 2
_MANY_COLUMNS, _ALIKE, _MAX_RAISING = 50, 4, 16


class Scales(NamedTuple):
    mean: np.ndarray
    scale: np.ndarray
    has_missing: np.ndarray
    is_drowned: np.ndarray  # such a column is left as it is, with a mean of 0 and a scale of 1


def unscaled(columns: int) -> Scales:
    zeros = np.zeros(columns)
    return Scales(zeros, zeros + 1, zeros > 0, zeros == 0)


def fit_scales(count: Count, members: float, deviation: float) -> Scales:
    """`deviation` is the noise that a count would have if one histogram took the whole budget."""
    stages = 1 + sum(members / deviation >= least for least in _ZOOMS_FROM)
    deviation *= math.sqrt(stages)
    first = count(_FIRST_GRID[None], stages)
    first[:, [_ZERO - 1, _ZERO + 1]] = 0  # many zeros are no sign of tiny values beside them
    has_missing = first[:, -1] > max(_CLEAR * deviation, _LEAST_SHARE * members)
    counts = _believed(first[:, :-1], _FIRST_CLEAR, deviation, members)
    if (lost := ~counts.any(axis=1)).any():  # the columns of a wide table are often alike
        pooled, noise = first[lost, :-1].mean(axis=0), deviation / math.sqrt(lost.sum())
        counts[lost] = _believed(pooled[None], _FIRST_CLEAR, noise, members)
    is_drowned = counts.sum(axis=1) == 0
    counts[is_drowned, _ZERO] = 1  # as if all were 0
    present = np.where(is_drowned, 1, members - has_missing * first[:, -1])
    grids = np.broadcast_to(_FIRST_GRID, counts.shape)
    mean, scale, low, high = _describe(grids, counts, present, deviation)
    points = int(np.clip(members / deviation / 5, *_POINTS)) | 1  # so that one is in the middle
    for _ in range(stages - 1):
        grids = np.linspace(low, high, points, axis=1)
        counts = _believed(count(grids, stages)[:, :-1], _CLEAR, deviation, members)
        found = counts.any(axis=1) & ~is_drowned
        described = _describe(grids[found], counts[found], present[found], deviation)
        mean[found], scale[found], low[found], high[found] = described
    return Scales(mean, np.where(is_drowned, scale, _raised(scale)), has_missing, is_drowned)


def _raised(scale: np.ndarray) -> np.ndarray:
    """Gives no column of a wide table less than the usual scale, if its columns are alike.

    The noise hides a peak's tails, and a column with too small a scale uses up a gradient's clip.
    """
    lower, usual, upper = np.percentile(scale, [25, 50, 75])
    are_alike = len(scale) >= _MANY_COLUMNS and upper < _ALIKE * lower
    return np.clip(usual, scale, _MAX_RAISING * scale) if are_alike else scale


def _believed(
    counts: np.ndarray, clear: np.ndarray | float, deviation: float, members: float
) -> np.ndarray:
    """Keeps the counts that stand clear of the noise, and runs of lower ones beside them."""
    from scipy import ndimage  # here, so that a run without privacy does not wait for it

    is_clear = counts > np.maximum(np.multiply(clear, deviation), _LEAST_SHARE * members)
    is_raised = counts > max(_BESIDE * deviation, _LEAST_SHARE * members / 4)
    along_rows = np.ones((1, 3), bool)
    return np.where(ndimage.binary_propagation(is_clear, along_rows, is_raised), counts, 0.0)


def _describe(
    grids: np.ndarray, counts: np.ndarray, present: np.ndarray, deviation: float
) -> tuple[np.ndarray, ...]:
    """Returns each column's mean and scale, and the ends of the next grid. `present` says about
    how many cells each column has."""
    shares, widths = counts / counts.sum(axis=1, keepdims=True), np.gradient(grids, axis=1)
    mean = (shares * grids).sum(axis=1)
    scale = np.sqrt((shares * ((grids - mean[:, None]) ** 2 + widths**2 / 12)).sum(axis=1))
    scale *= np.clip(present / counts.sum(axis=1), 1, _MAX_WIDENING)  # for the cells not found
    # A column that looks constant may be a flag whose other value the noise hides. Too small a
    # scale would blow that value up, and too large a one only mutes the column.
    places = np.arange(counts.shape[1])
    is_near = abs(places - shares.argmax(axis=1)[:, None]) <= 1
    looks_constant = (shares.max(axis=1) > 0.8) & (counts * ~is_near < _CLEAR * deviation).all(
        axis=1
    )
    is_zero = abs(mean) < widths.min(axis=1) / 2
    scale = np.where(looks_constant, np.where(is_zero, 1, abs(mean) / 2), scale)
    widths[looks_constant & is_zero] = 2
    low = np.where(counts > 0, grids - widths, np.inf).min(axis=1)
    high = np.where(counts > 0, grids + widths, -np.inf).max(axis=1)
    return mean, scale, low, high
