"""Sorts a site's column into the cells of a sum, so that none tells of fewer than five people.

A column of numbers has a cell for each bin of `statistics`' grid, and one for its missing values.
"""

from typing import NamedTuple

import numpy as np

from keras_models.base.people import MIN_PEOPLE
from pipelines.data.schema import statistics

KEY_BITS = 32 - statistics.BIN_SHIFT
_MIN_PEOPLE_FOR_VARIANCE = 20
_FARTHEST = 2**20  # times a bin's size. A value beyond that could overflow the sum.


class Cells(NamedTuple):
    """A site's rows in each cell of one column."""

    rows: np.ndarray
    people: np.ndarray  # at least so many
    moments: np.ndarray  # [cells, 2]: the means of `offsets` and of their squares

    def without(self, is_rare: np.ndarray, total: int) -> "Cells":
        """Empties the rare cells. Their rows, and any others of the column's `total`, are counted
        in the largest cell, or else the total minus the cells would tell of them."""
        rows = np.where(is_rare | (self.people < MIN_PEOPLE), 0, self.rows)
        if rows.any():
            rows[rows.argmax()] += total - rows.sum()
        return Cells(rows, np.where(rows, self.people, 0), self.moments)


def tally(codes: np.ndarray, people: np.ndarray, size: int) -> Cells:
    """Counts the rows and the people that have each code below `size`."""
    distinct = np.unique(codes.astype(np.int64) << 32 | people) >> 32
    rows, headcounts = (np.bincount(of, minlength=size) for of in (codes, distinct))
    return Cells(rows, headcounts, np.zeros((size, 2)))


def grouped(values: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Summarises numbers in `statistics`' bins, each of which has five people or more behind it.

    A value that five people have is in its own bin. The other values are pooled with their
    neighbours until a group has five people, and the group goes to the bin of its mean. If there
    are too few for one group they are left out: among zeros, count × mean would give them away.
    """
    is_present = ~np.isnan(values)
    values, people = values[is_present].astype(np.float32) + np.float32(0), people[is_present]
    distinct, codes = np.unique(values, return_inverse=True)
    by_value = tally(codes, people, len(distinct))
    is_common = by_value.people >= MIN_PEOPLE
    others = np.flatnonzero(~is_common[codes])
    others = others[np.argsort(values[others], kind="stable")]
    counts, means, variances = _pooled(values[others], people[others])
    means = np.concatenate([distinct[is_common], means])
    return statistics.binned(
        statistics.keys_of(means),
        np.concatenate([by_value.rows[is_common], counts]),
        means,
        np.concatenate([np.zeros(is_common.sum()), variances]),
    )


def in_bins(groups: np.ndarray, keys: np.ndarray) -> Cells:
    """Puts a site's `groups` into the bins with these sorted `keys`, which the sites share.

    A group that is in none of them joins the nearest, so that the column's mean and variance stay
    right. An outlier does not, and nothing joins the zeros, since either would stand out there.
    """
    edges, units = edges_and_units(keys)
    is_kept = np.isin(groups["key"], keys)
    places = np.searchsorted(keys, groups["key"])
    if not is_kept.all():
        distances = np.where(keys, np.abs(groups["mean"][:, None] - edges), np.inf)
        places = np.where(is_kept, places, distances.argmin(axis=1))
        usual, _ = statistics.split_outliers(np.sort(groups, order="mean"))
        is_kept |= np.isin(groups["key"], usual["key"])
    offsets = (groups["mean"] - edges[places]) / units[places]
    squares = offsets**2 + groups["variance"] / units[places] ** 2
    counts = groups["count"] * (is_kept & (squares < _FARTHEST**2))
    rows, *sums = (np.bincount(places, counts * x, len(keys)) for x in (1, offsets, squares))
    moments = np.stack(sums, axis=1) / np.maximum(rows, 1)[:, None]
    return Cells(rows.astype(np.int64), MIN_PEOPLE * (rows > 0), moments)


def from_sums(keys: np.ndarray, rows: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Returns `statistics`' bins, given the rows and the summed moments of all sites' `in_bins`."""
    edges, units = edges_and_units(keys)
    offsets, squares = sums.T / np.maximum(rows, 1)
    variances = squares - offsets**2
    variances[variances < 1e-14 * np.maximum(squares, 0.1)] = 0  # the rounding of equal values
    means = edges + units * offsets
    return statistics.binned(keys, rows, means, variances * units**2)


def edges_and_units(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each bin's edge nearer to zero, and its size. Values are summed as offsets from that
    edge in that unit, which keeps their precision whatever the column's scale."""
    edges = (keys.astype(np.uint32) << statistics.BIN_SHIFT).view(np.float32).astype(float)
    return edges, np.where(edges, np.abs(edges), 1)


def _pooled(values: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Cuts sorted values into groups of five people or more. Returns [count, mean, variance]."""
    ends = [*np.flatnonzero(np.diff(statistics.keys_of(values))) + 1, len(values)]
    starts, sizes, listed = [0], [], people.tolist()
    for end in ends:
        if (size := len(set(listed[starts[-1] : end]))) >= MIN_PEOPLE:
            starts.append(end)
            sizes.append(size)
    if not sizes:
        return np.zeros((3, 0))
    starts = starts[:-1]  # so the last group takes the values that are left
    counts = np.diff([*starts, len(values)])
    means = np.add.reduceat(values.astype(float), starts) / counts
    variances = np.add.reduceat((values - np.repeat(means, counts)) ** 2, starts) / counts
    # The exact mean and variance of a few whole numbers can tell what they are.
    rough = np.exp2(np.round(np.log2(np.maximum(variances, np.finfo(float).tiny))))
    is_exact = (np.array(sizes) >= _MIN_PEOPLE_FOR_VARIANCE) | (variances == 0)
    return np.stack([counts, means, np.where(is_exact, variances, rough)])
