"""Finds and replaces the numbers that would stand out in a sum over many people's rows.

All functions take `cells` as float32 [columns, rows], with NaN for missing.
"""

from collections.abc import Sequence

import numpy as np

from keras_models.base.people import MIN_PEOPLE
from keras_models.base.screening import count_people

# A value stands out if it is this many times as far from the median as the fifth farthest person.
# The distances of under ten people vary more by chance, so they get the second factor.
_FACTOR, _FACTOR_FOR_FEW = 5, 25
_SAMPLED_PEOPLE = 2048


class Group:
    """Some of a share's rows, sorted by person."""

    def __init__(self, rows: np.ndarray, people: np.ndarray) -> None:
        self.rows = rows[np.argsort(people[rows], kind="stable")]
        self.starts = np.flatnonzero(np.diff(people[self.rows], prepend=-1))

    def sorted_peaks(self, cells: np.ndarray) -> np.ndarray:
        """Returns each person's largest cell, in ascending order and with NaN last."""
        has_repeats = len(self.starts) < len(self.rows)
        return np.sort(np.fmax.reduceat(cells, self.starts, axis=1) if has_repeats else cells)


def screen_numbers(cells: np.ndarray, people: np.ndarray, groups: Sequence[Group]) -> int:
    """Changes `cells` in place, so that none stands out among all rows, or within one of `groups`.
    Returns how many it changed.

    Such a cell becomes the mean of the others in its group, or missing if no other is left. A
    column that only a few people lack is filled with its mean.
    """
    changed = np.zeros(cells.shape, bool)
    everyone = Group(np.arange(len(people)), people)
    for group in (everyone, *groups):
        for column, marked in _standing_out(cells.take(group.rows, axis=1), group).items():
            rows = group.rows[marked]
            if group is not everyone:  # a flag that is rare in one class is still no one's own
                rows = rows[_are_rare(cells[column, rows], cells[column], people)]
            cells[column, rows], changed[column, rows] = np.nan, True
    # Stand-ins come last, or they would count as people who hide the others.
    for column in np.flatnonzero(np.isnan(cells).any(axis=1)).tolist():
        values, is_changed = cells[column], changed[column]
        for group in groups or [everyone]:
            if len(rows := group.rows[is_changed[group.rows]]):
                values[rows] = _mean(values[group.rows])
        if count_people(people[missing := np.isnan(values)]) < MIN_PEOPLE:
            values[missing], is_changed[missing] = _mean(values), True
    return int(np.count_nonzero(changed))


def _standing_out(cells: np.ndarray, group: Group) -> dict[int, np.ndarray]:
    """Marks cells, by column: extreme ones, the few in a column that is otherwise constant, and
    all those of a column that few people have. It repeats, since one may hide behind another."""
    columns = np.flatnonzero(~_are_plainly_spread(cells, group))
    left, marked = cells[columns], dict[int, np.ndarray]()
    while len(columns):
        peaks = group.sorted_peaks(left)
        holders = np.count_nonzero(~np.isnan(peaks), axis=1, keepdims=True)
        distances = np.abs(left - np.take_along_axis(peaks, (holders - 1) // 2, axis=1))
        rank = np.clip((holders + 1) // 2, 1, MIN_PEOPLE)
        usual = np.take_along_axis(group.sorted_peaks(distances), holders - rank, axis=1)
        factor = np.where(holders < 2 * MIN_PEOPLE, _FACTOR_FOR_FEW, _FACTOR)
        found = distances > np.where(holders < MIN_PEOPLE, -1, factor * usual)
        left[found], going = np.nan, found.any(axis=1)
        columns, left = columns[going], left[going]
        for column, new in zip(columns.tolist(), found[going], strict=True):
            marked[column] = marked.get(column, False) | new
    return marked


def _are_plainly_spread(cells: np.ndarray, group: Group) -> np.ndarray:
    """Marks columns in which a sample of people proves that nothing stands out. It saves sorting.

    Five people lie at or beyond each end of `spread`. So wherever the median is, the fifth
    farthest person is at least half of that away from it.
    """
    sample = np.sort(cells[:, group.starts[:: len(group.starts) // _SAMPLED_PEOPLE + 1]])
    holders = np.count_nonzero(~np.isnan(sample), axis=1)
    if sample.shape[1] < 2 * MIN_PEOPLE:
        return np.zeros(len(cells), bool)
    spread = sample[np.arange(len(sample)), holders - MIN_PEOPLE] - sample[:, MIN_PEOPLE - 1]
    whole_range = np.fmax.reduce(cells, axis=1) - np.fmin.reduce(cells, axis=1)
    return (holders >= 2 * MIN_PEOPLE) & (whole_range <= _FACTOR * spread / 2)


def _are_rare(asked: np.ndarray, values: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Says, for each of the `asked` values, whether few people have it in this column."""
    distinct, places = np.unique(asked, return_inverse=True)
    holders = np.array([count_people(people[values == value]) for value in distinct])
    return holders[places] < MIN_PEOPLE


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean(dtype=np.float64)) if len(known) else np.nan
