"""Outlines one client's columns coarsely, so that they can be compared with other clients'."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
import pyarrow.compute as pc

from pipelines.data.schema.parsers import Cells

MIN_ROWS = 12
_BANDS = ((0.1, 0.35), (0.375, 0.625), (0.65, 0.9))  # of the sorted cells. The tails have no part
_LARGEST_CODE, MOST_VALUES = 9, 12
_MOSTLY = 0.8  # a site may have replaced a few rare codes by their mean
ENOUGH_ROWS = 500  # more add nothing to an outline


class Outline(TypedDict):
    """Each entry is by column, and lacks the columns that it does not suit."""

    sizes: dict[str, list[float]]  # the low, middle and high size of the numbers other than zero
    values: dict[str, list[str]]  # the categories, or the codes in a column of small whole numbers
    missing: dict[str, float]  # the share of missing cells, in tenths


def outline_of(
    names: Sequence[str], numbers: np.ndarray, categories: Mapping[str, Cells], least: int
) -> Outline:
    """Outlines one client's rows.

    Args:
        names: The columns of `numbers`.
        numbers: [rows, columns], with NaN for a missing cell.
        categories: The cells of other columns in lower case, with "" for a missing one.
        least: The fewest rows that may be behind any value or figure.
    """
    values, gaps = {}, dict(zip(names, np.isnan(numbers).sum(axis=0).tolist(), strict=True))
    is_code, is_missing = numbers == np.floor(numbers), np.isnan(numbers)
    has_codes = ((numbers >= 0) & (numbers <= _LARGEST_CODE) | is_missing).all(axis=0)
    has_codes &= is_code.sum(axis=0) >= _MOSTLY * (~is_missing).sum(axis=0)
    for column in np.flatnonzero(has_codes).tolist():
        counts = np.bincount(numbers[is_code[:, column], column].astype(int))
        values[names[column]] = list(map(str, np.flatnonzero(counts >= least)))
    for name, cells in categories.items():
        found, sizes = pc.value_counts(cells).flatten()
        listed = sorted({*found.filter(pc.greater_equal(sizes, least)).to_pylist()} - {""})
        gaps[name] = np.count_nonzero(pc.equal(cells, ""))
        values[name] = listed if len(listed) <= MOST_VALUES else []
    bands, filled = _bands(numbers)
    is_sized = filled >= max(MIN_ROWS, 4 * least)  # a band has a quarter
    sized = dict(itertools.compress(zip(names, bands.tolist(), strict=True), is_sized & ~has_codes))
    return {
        "sizes": sized,
        "values": {name: found for name, found in values.items() if found},
        "missing": {name: _share(n, len(numbers), least) for name, n in gaps.items() if n >= least},
    }


def _share(count: int, rows: int, least: int) -> float:
    return 1.0 if rows - count < least else min(max(round(count / rows, 1), 0.1), 0.9)


def _bands(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's mean size in each band, to two digits, and its count of sizes."""
    sizes = np.abs(np.ascontiguousarray(numbers.T))
    sizes[sizes == 0] = np.nan
    sizes.sort()
    counts = np.count_nonzero(~np.isnan(sizes), axis=1)
    sums = np.cumsum(np.pad(sizes, [(0, 0), (1, 0)]), axis=1, dtype=float)
    starts, ends = np.floor(counts[:, None] * np.transpose(_BANDS)[:, None]).astype(int)
    totals = np.take_along_axis(sums, ends, 1) - np.take_along_axis(sums, starts, 1)
    means = np.where(totals > 0, totals, 1) / np.maximum(ends - starts, 1)
    digits = 10 ** (1 - np.floor(np.log10(means)))
    return np.round(means * digits) / digits, counts
