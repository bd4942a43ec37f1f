"""Fits a column so that an export shows no value that fewer than five people have.

`statistics` counts rows. Beside its pieces, this keeps a few of the people who hold each value.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.people import MIN_PEOPLE
from pipelines.data.schema import statistics
from pipelines.data.schema.statistics import Feature

_FIRST_LOOK = 64  # rows, which settle most columns of numbers
Holders = dict[Any, set[int]]  # by value


class Piece(NamedTuple):
    statistics: Any
    holders: Holders | None  # None if the statistics may be used as they are


def measure(rows: pa.Table, feature: Feature, people: np.ndarray, has_group: bool) -> Piece:
    """Measures one column in one piece of the rows. `people` has each row's person."""
    measured, cells = statistics.measure(rows, feature), rows[feature["input"]]
    if feature["type"] == "number":
        return Piece(measured, _number_holders(cells.to_numpy(), people))
    if feature["type"] == "text" or not has_group:  # then a count of rows is one of people
        return Piece(measured, None)
    values = list(measured[2])
    codes = pc.index_in(pc.ascii_lower(cells), pa.array(values, pa.string())).fill_null(-1)
    codes = codes.to_numpy()
    found = _by_value(*_a_few_each(*_pairs(codes[codes >= 0], people[codes >= 0]), MIN_PEOPLE))
    return Piece(measured, {values[code]: holders for code, holders in found.items()})


def measure_numbers(values: np.ndarray, people: np.ndarray) -> Piece:
    return Piece(statistics.measure_numbers(values), _number_holders(values, people))


def fitted(feature: Feature, pieces: list[Piece], tail_rows: int) -> Feature:
    """Returns what `statistics.fitted` does, without what is too rare.

    Args:
        feature: The column.
        pieces: What `measure` returned for it.
        tail_rows: What `rows_of_enough_people` returns for all its rows.
    """
    measured, holders = [piece.statistics for piece in pieces], _merged(pieces)
    if holders is not None and feature["type"] == "category":
        measured = [
            (filled, missing, {v: n for v, n in counts.items() if len(holders[v]) >= MIN_PEOPLE})
            for filled, missing, counts in measured
        ]
    fit = statistics.fitted(feature, measured, tail_rows=tail_rows)
    return fit | statistics.UNUSED_NUMBER if is_too_rare(fit, pieces) else fit


def is_too_rare(feature: Feature, pieces: list[Piece]) -> bool:
    """Tests for numbers whose mean and scale would give away the cells of a few people."""
    holders = _merged(pieces) if feature["type"] == "number" else None
    return holders is not None and len(holders) > 1 and not _hides_everyone(holders)


def shows_few(pieces: list[Piece]) -> bool:
    """Tests for numbers that are too rare, or that are one value which few people have."""
    holders = _merged(pieces)
    if holders and len(holders) == 1:
        return len(*holders.values()) < MIN_PEOPLE
    return is_too_rare({"type": "number"}, pieces)


def rows_of_enough_people(people: np.ndarray) -> int:
    """Returns the fewest rows that always belong to MIN_PEOPLE people or more."""
    sizes = np.sort(np.bincount(people))
    return max(int(sizes[1 - MIN_PEOPLE :].sum()) + 1, MIN_PEOPLE)


def _merged(pieces: list[Piece]) -> Holders | None:
    merged: Holders = {}
    for piece in pieces:
        if piece.holders is None:
            return None
        for value, people in piece.holders.items():
            merged.setdefault(value, set()).update(people)
    return merged


def _hides_everyone(holders: Holders) -> bool:
    """Tests that enough people differ from any one value. The mean of a flag is only a count."""
    if holders.keys() <= {0, 1}:
        return len(set().union(*holders.values())) >= MIN_PEOPLE
    return _varies_widely(holders)


def _varies_widely(holders: Holders) -> bool:
    everyone = set().union(*holders.values())
    values_held = dict.fromkeys(everyone, 0)
    for people in holders.values():
        for person in people:
            values_held[person] += 1
    alike = (sum(values_held[person] == 1 for person in people) for people in holders.values())
    return len(everyone) - max(alike, default=0) >= MIN_PEOPLE


def _number_holders(values: np.ndarray, people: np.ndarray) -> Holders | None:
    """Returns None if this piece alone shows that the column's mean and scale are safe."""
    present = np.flatnonzero(~np.isnan(values))
    rows = present[:: len(present) // _FIRST_LOOK + 1]
    if _varies_widely(_by_value(values[rows], people[rows])):
        return None
    distinct, codes = np.unique(values[present], return_inverse=True)
    owners, codes = _a_few_each(*_pairs(people[present], codes), 2)  # two show that a person varies
    codes, owners = _a_few_each(*_pairs(codes, owners), MIN_PEOPLE)
    holders = _by_value(distinct[codes], owners)
    return None if _varies_widely(holders) else holders


def _pairs(keys: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct pairs, sorted by key."""
    pairs = np.sort(pc.unique((keys.astype(np.int64) << 32) + others).to_numpy())
    return pairs >> 32, pairs & 0xFFFFFFFF


def _a_few_each(keys: np.ndarray, others: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    is_kept = np.ones(len(keys), bool)
    is_kept[most:] = keys[most:] != keys[:-most]
    return keys[is_kept], others[is_kept]


def _by_value(values: np.ndarray, people: np.ndarray) -> Holders:
    holders: Holders = {}
    for value, person in zip(values.tolist(), people.tolist(), strict=True):
        holders.setdefault(value, set()).add(person)
    return holders
