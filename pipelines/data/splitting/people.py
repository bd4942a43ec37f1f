"""Makes the random choices of a plan person by person, so that nobody is on two sides.

A person's draw depends only on the seed and on their key. So they keep their side when rows are
added, removed or put in another order.
"""

import numpy as np
import pyarrow.compute as pc

from pipelines.data.splitting import roles
from pipelines.data.splitting.schemes import Stream, draws_of, rank_within


class People:
    """Says whose each row is. Rows with the same key are one person's."""

    def __init__(self, keys: np.ndarray, seed: int) -> None:
        encoded = pc.dictionary_encode(keys)
        self.keys, self._seed = keys, seed
        self.index = encoded.indices.to_numpy()  # for each row. People count in order of arrival
        self.count = len(encoded.dictionary)

    @property
    def numbers(self) -> np.ndarray:
        """Numbers each row's person by their first row, which says nothing of their id."""
        return np.flatnonzero(np.diff(np.maximum.accumulate(self.index), prepend=-1))[self.index]

    def draws(self, stream: Stream, rows: np.ndarray) -> np.ndarray:
        """Returns the number in [0, 1) that the person of each of `rows` draws."""
        return draws_of(self.keys[rows], self._seed, stream)

    def together(self, rows: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
        """Extends a mask over `rows` to all rows of the people that it marks."""
        people = self.index[rows]
        return np.bincount(people[is_marked], minlength=self.count)[people] > 0

    def in_groups(self, rows: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Finds each pair of a group and a person. Returns the position in `rows` of each pair's
        first row, and each row's pair."""
        if self.count == len(self.index):
            return np.arange(len(rows)), np.arange(len(rows))
        pairs = groups.astype(np.int64) * self.count + self.index[rows]
        return np.unique(pairs, return_index=True, return_inverse=True)[1:]

    def commonest(self, rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Finds a row of each person that has their commonest label. Returns its position in
        `rows`, and each row's index into those. They are in the order of their keys."""
        keys, people = np.unique(self.keys[rows], return_inverse=True)
        best = np.arange(len(rows))
        if len(keys) < len(rows):
            firsts, pairs = self.in_groups(rows, labels)
            best = firsts[rank_within(people[firsts], -np.bincount(pairs)) == 0]
        in_order = np.empty(len(keys), int)
        in_order[people[best]] = best
        return in_order, people

    def last_in(self, stream: Stream, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Marks the `rows` of the person with the highest draw in each group."""
        return self.together(rows, _is_highest(self.draws(stream, rows), groups))

    def drawn(
        self, stream: Stream, rows: np.ndarray, clients: np.ndarray, fraction: float
    ) -> np.ndarray:
        """Marks the `rows` of the people who draw under `fraction`.

        Each client keeps one person unmarked. It marks one for testing if it has another: the one
        with the lowest draw, whom more rows can only replace by a new person.
        """
        draws = self.draws(stream, rows)
        is_drawn = draws < fraction
        if stream == Stream.TEST:
            is_drawn = self.together(rows, is_drawn | _is_highest(-draws, clients))
        return is_drawn & ~self.last_in(stream, rows, clients)

    def latest(
        self,
        stream: Stream,
        rows: np.ndarray,
        clients: np.ndarray,
        fraction: float,
        times: np.ndarray,
    ) -> np.ndarray:
        """Marks the `rows` of the `fraction` of each client's people who came last."""
        firsts, pairs = self.in_groups(rows, clients)
        owners, arrivals = clients[firsts], np.full(len(firsts), np.inf)
        np.minimum.at(arrivals, pairs, times[rows])
        sizes = np.bincount(owners)[owners]
        ranks = rank_within(owners, -arrivals, self.draws(stream, rows[firsts]))
        is_drawn = ranks < roles.share_sizes(sizes, fraction, stream == Stream.TEST)
        is_kept = ranks == sizes - 1
        return self.together(rows, is_drawn[pairs]) & ~self.together(rows, is_kept[pairs])


def _is_highest(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    highest = np.full(groups.max(initial=0) + 1, -np.inf)
    np.maximum.at(highest, groups, values)
    return values == highest[groups]
