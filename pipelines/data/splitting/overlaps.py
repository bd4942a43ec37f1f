"""Keeps what a model trains on out of the rows that it is scored on."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from pipelines.data.splitting.people import People
from pipelines.data.splitting.windows import Stretches

_MIN_SHARING_CLIENTS = 3


class Likeness(NamedTuple):
    """What makes two rows too alike to lie on two sides. Each has a value for every row."""

    people: np.ndarray | None
    contents: np.ndarray | None  # None if equal rows are so by chance
    stretches: Stretches | None


def seen_rows(
    likeness: Likeness, is_trained: np.ndarray, is_scored: np.ndarray, in_test_split: np.ndarray
) -> dict[str, np.ndarray]:
    """Marks the rows to leave out, under the words that say why.

    The input's own test split must differ from all other rows, wherever those went.
    """
    found, (people, contents, stretches) = {}, likeness
    if stretches:
        is_whole = stretches.first == stretches.last
        tested = _are_in(np.array(stretches), stretches.first[is_scored & is_whole])
        # A window that spans two stretches gives way, unless both are on its own side.
        is_torn = ~is_whole & (is_trained | is_scored) & (tested != is_scored).any(axis=0)
        is_trained = is_trained & ~is_torn
        trained = _are_in(np.array(stretches), np.array(stretches)[:, is_trained].ravel())
        found["overlap text on the other side of the split"] = is_torn | (
            is_scored & trained.any(axis=0)
        )
    for what, keys in (("are of people who also train", people), ("copy training rows", contents)):
        if keys is not None:
            is_left = is_scored & ~np.any([np.zeros_like(is_scored), *found.values()], axis=0)
            is_seen = _are_in(keys, keys[is_trained])
            if in_test_split.any():
                is_seen |= in_test_split & _are_in(keys, keys[is_scored & ~in_test_split])
            found[what] = is_left & is_seen
    return {what: marks for what, marks in found.items() if marks.any()}


def _are_in(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.array(pc.is_in(keys.ravel(), pc.unique(others))).reshape(keys.shape)


def families_of(people: People, rows: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Links each client to an earlier one that has most of its people, as one person's watch is
    linked to their phone. Returns the number of the first client in each client's family."""
    homes = np.full(people.count, owners.max())
    np.minimum.at(homes, people.index[rows], owners)
    pairs, counts = np.unique(owners << 32 | homes[people.index[rows]], return_counts=True)
    clients, others = pairs >> 32, pairs & 0xFFFFFFFF
    families, is_most = np.arange(owners.max() + 1), 2 * counts > np.bincount(owners)[clients]
    families[clients[is_most]] = others[is_most]
    while (families != families[families]).any():
        families = families[families]
    return families


def ids_restart(families: np.ndarray) -> bool:
    """Tests whether most clients have the same ids, which each then gives to people of its own."""
    largest = np.bincount(families).max()
    return bool(largest >= _MIN_SHARING_CLIENTS and 2 * largest > len(families))
