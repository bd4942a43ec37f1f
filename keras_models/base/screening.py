"""Finds the parts of a site's scores and statistics that stand on too few people.

`people` always has a person's number for each row, and `cells` is bool[rows, cells]: which rows
feed each cell.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from keras_models.base.lazy import np
from keras_models.base.people import MIN_PEOPLE

_DOMINANCE = 20  # a value drowns those that are this many times nearer to the median
ROWS_PER_UNIT = 10


def count_people(people: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(people)))


def people_behind(cells: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Counts the people who feed each cell."""
    order = np.argsort(people, kind="stable")
    _, starts = np.unique(people[order], return_index=True)
    return np.logical_or.reduceat(cells[order], starts, axis=0).sum(axis=0)


def are_few(counts: np.ndarray) -> np.ndarray:
    """Marks the counts of people that are too low, but not zero."""
    return (counts > 0) & (counts < MIN_PEOPLE)


def with_cover(rare: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Adds the smallest cell that has enough people to the `rare` ones, if there are any.

    A total less the cells that are shown then stands on enough people too.
    """
    candidates = np.flatnonzero(~rare & (counts >= MIN_PEOPLE))
    covered = rare.copy()
    if rare.any() and candidates.size:
        covered[candidates[np.argmin(counts[candidates])]] = True
    return covered


def standing_out(values: np.ndarray) -> np.ndarray:
    """Marks the rows that decide how far a sum over each column is from what its median gives.

    `values` is [rows, columns], with NaN where unknown. In a column of zeros and a few other
    values, or with a few far out, those few are marked.
    """
    marked = np.zeros(values.shape, bool)
    for column in np.flatnonzero(~np.isnan(values).all(axis=0)):
        median = np.nanquantile(values[:, column], 0.5, method="lower")
        distances = np.abs(values[:, column] - median)
        marked[:, column] = _DOMINANCE * distances > np.nanmax(distances)
    return marked


def runs_of_people(values: np.ndarray, people: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cuts the sorted rows into runs of five people or more. Returns each run's mean, in which
    each person counts once, and its number of rows."""
    order = np.argsort(values, kind="stable")
    values, people = values[order], np.unique(people, return_inverse=True)[1][order]
    # The ends decide the average precision, so the rows that are left over join a middle run.
    rows = len(people)
    starts = [0, *(end for end in _ends_of_runs(people) if end <= rows / 2)]
    from_top = _ends_of_runs(people[starts[-1] :][::-1])
    starts = (
        [*starts, *(rows - end for end in reversed(from_top[:-1]))] if from_top else starts[:-1]
    )
    sizes = np.diff(starts, append=rows)
    runs = np.repeat(np.arange(len(sizes)), sizes)
    _, pairs, repeats = np.unique(runs * rows + people, return_inverse=True, return_counts=True)
    weights = 1 / repeats[pairs]
    means = np.bincount(runs, weights * values) / np.bincount(runs, weights)
    return np.maximum.accumulate(means), sizes


def _ends_of_runs(people: np.ndarray) -> list[int]:
    ends, seen = [], set[int]()
    for end, person in enumerate(people.tolist(), 1):
        seen.add(person)
        if len(seen) == MIN_PEOPLE:
            ends.append(end)
            seen.clear()
    return ends


def few_clients_show(exposed: Sequence[np.ndarray], people: Sequence[np.ndarray]) -> np.ndarray:
    """Tells for each cell whether sums over a site's clients could be solved for a few of them.

    For each client, `exposed` marks its rows in the cells that it could not show alone. Sums that
    weigh the clients in two ways single out a few such clients, but not many.
    """
    clients = np.sum([rows.any(axis=0) for rows in exposed], axis=0)
    return are_few(clients) | are_few(people_behind(np.vstack(exposed), np.concatenate(people)))


def shown_units(features: np.ndarray, people: np.ndarray, inputs: float = math.inf) -> np.ndarray:
    """Marks the hidden units whose means and products may leave, given each row's `features`.

    A unit that one person activates has that person's whole feature vector in its row of the
    products. And each product is an equation in the rows, which have `inputs` numbers each. With
    enough equations a search finds the rows, so a small site shows only the first units.
    """
    rows = _different_rows(features, people)
    most = min(rows / ROWS_PER_UNIT, math.sqrt(rows * inputs) / 2) if rows else 0
    is_within_reach = np.arange(1, features.shape[1] + 1) <= most
    return is_within_reach & (people_behind(features != 0, people) >= MIN_PEOPLE)


def _different_rows(features: np.ndarray, people: np.ndarray) -> float:
    """Counts a person's further rows only as far as they vary, since visits may be near copies."""
    _, person, rows = np.unique(people, return_inverse=True, return_counts=True)
    if len(rows) == len(people):
        return len(people)
    values, sums = features.astype(float), np.zeros([len(rows), features.shape[1]])
    np.add.at(sums, person, values)
    within = np.sum(np.square(values - (sums / rows[:, None])[person]))
    share = within / max(np.sum(np.square(values - values.mean(axis=0))), 1e-12)
    return len(rows) + float(share) * (len(people) - len(rows))


def only_units(moment: np.ndarray, shown: np.ndarray, axes: Sequence[int] = (-1,)) -> np.ndarray:
    """Zeroes the units that are not `shown`, along these axes of a mean or of a matrix."""
    for axis in axes:
        moment = np.moveaxis(np.moveaxis(moment, axis, -1) * shown, -1, axis)
    return moment
