"""Makes the random choices of a plan person by person, so that nobody is on two sides.

A person's draw depends only on the seed and on their id. So most people keep their side when rows
are added, removed or put in another order.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.people import MIN_PEOPLE
from pipelines.data.splitting import roles
from pipelines.data.splitting.schemes import Draws, Stream, rank_within


class People:
    """Says whose each row is. A row whose id is null is a person of its own."""

    def __init__(self, ids: pa.ChunkedArray, seed: int) -> None:
        rows = np.arange(len(ids))
        if ids.null_count:  # an id holds no space
            ids = pc.coalesce(ids, pc.binary_join_element_wise("", pa.array(rows).cast("str"), " "))
        names = pc.unique(ids)
        self.index = pc.index_in(ids, names).to_numpy()  # into the people, for each row
        self.count = len(names)
        # A person's number is that of their first row, which says nothing of their id.
        self.numbers = np.unique(self.index, return_index=True)[1][self.index]
        self._draws = Draws(seed, names.to_pylist(), np.zeros(0, int))

    def draws(self, stream: Stream, rows: np.ndarray) -> np.ndarray:
        """Returns the number in [0, 1) that the person of each of `rows` draws."""
        return self._draws.per_group(stream)[self.index[rows]]

    def together(self, rows: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
        """Extends a mask over `rows` to all rows of the people that it marks."""
        people = self.index[rows]
        return np.bincount(people[is_marked], minlength=self.count)[people] > 0

    def in_groups(self, rows: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Finds each pair of a group and a person. Returns the position in `rows` of each pair's
        first row, and each row's pair."""
        pairs = groups.astype(np.int64) * self.count + self.index[rows]
        return np.unique(pairs, return_index=True, return_inverse=True)[1:]

    def commonest(self, rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each person's commonest label, and each row's index into those. The people are
        in the order of their draws, not of the file."""
        people = np.unique(self.draws(Stream.ROLE, rows), return_inverse=True)[1]
        firsts, pairs = self.in_groups(rows, labels)
        best = firsts[rank_within(people[firsts], -np.bincount(pairs)) == 0]
        return labels[best[np.argsort(people[best])]], people

    def share(
        self,
        stream: Stream,
        rows: np.ndarray,
        clients: np.ndarray,
        fraction: float,
        times: np.ndarray | None,
    ) -> np.ndarray:
        """Marks the `rows` of about a `fraction` of each client's people: with `times`, of those
        who came last.

        Chance never leaves either side with fewer than MIN_PEOPLE, if its fair part is that many.
        A person whom several clients have is on the same side in all of them.
        """
        firsts, pairs = self.in_groups(rows, clients)
        owners, draws = clients[firsts], self.draws(stream, rows[firsts])
        sizes = np.bincount(owners)[owners]
        fair = roles.share_sizes(sizes, fraction, stream == Stream.TEST)
        if times is None:
            ranks = rank_within(owners, draws)
            is_drawn = (draws < fraction) | (ranks < np.minimum(fair, MIN_PEOPLE))
        else:
            arrivals = np.full(len(firsts), np.inf)
            np.minimum.at(arrivals, pairs, times[rows])
            ranks = rank_within(owners, -arrivals, draws)
            is_drawn = ranks < fair
        is_kept = ranks >= sizes - np.minimum(sizes - fair, MIN_PEOPLE)
        return self.together(rows, is_drawn[pairs]) & ~self.together(rows, is_kept[pairs])


class PersonDraws(Draws):
    """Gives all rows of a person the same draw."""

    def __init__(
        self, seed: int, names: Sequence[str | int], groups: np.ndarray, people: People
    ) -> None:
        super().__init__(seed, names, groups)
        self._people = people

    def per_row(self, stream: Stream, rows: np.ndarray) -> np.ndarray:
        return self._people.draws(stream, rows)

    def together(self, rows: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
        return self._people.together(rows, is_marked)

    def stratified(
        self, stream: Stream, rows: np.ndarray, order: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Picks whole people, with `counts[g]` rows of each group g on average."""
        chances = counts / np.maximum(self.sizes(rows), 1)
        return ~self.together(rows, self.per_row(stream, rows) >= chances[self.groups[rows]])
