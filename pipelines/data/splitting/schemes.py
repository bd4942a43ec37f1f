"""Makes the random choices of a plan: which labels and rows each client gets.

Every function ends in bounded time.
"""

import enum
import json
from collections.abc import Iterator, Sequence

import numpy as np

from pipelines.data.splitting import keys

Random = np.random.Generator
_TRIES = 20


class Stream(enum.IntEnum):
    """Names what a draw decides. Different streams give independent numbers."""

    ROLE = 1
    KEPT_ROW = 2
    SERVER = 3
    PRETRAIN = 4
    SERVER_VALIDATION = 5
    TEST = 6
    VALIDATION = 7
    DOMAIN = 8
    CLIENT = 9


def draws_of(of: np.ndarray, seed: int, stream: Stream) -> np.ndarray:
    """Returns a uniform number in [0, 1) for each key, which depends on no other key."""
    return _uniform(keys.mix(of ^ keys.mix(keys.of_names([str(seed)]), stream), 0))


class Draws:
    """Draws a number for each group: a client, named by its id, or an input without clients, named
    by a number. One shared generator would let one client change the draws of all the others,
    which would break the guarantee of differential privacy."""

    def __init__(self, seed: int, names: Sequence[str | int]) -> None:
        self._keys = keys.of_names(json.dumps([seed, name]) for name in names)

    def per_group(self, stream: Stream, draw: int = 0) -> np.ndarray:
        """Returns a uniform number in [0, 1) for each group."""
        return _uniform(keys.mix(keys.mix(self._keys, stream), -1 - draw))

    def stratified(
        self, stream: Stream, groups: np.ndarray, order: Sequence[np.ndarray], share: float
    ) -> np.ndarray:
        """Marks a `share` of the members of each group. `groups` has each member's group.

        The picks are evenly spaced along the keys in `order`, so they have the group's mix of
        labels. A count is rounded at random, so that small groups give their part too.
        """
        sizes = np.maximum(np.bincount(groups, minlength=len(self._keys)), 1)
        counts = np.floor(share * sizes + self.per_group(stream)).astype(int)[groups]
        offsets = (self.per_group(stream, 1) * sizes).astype(int)[groups]
        positions = rank_within(groups, *order) * counts + offsets
        return (positions + counts) // sizes[groups] > positions // sizes[groups]


def _uniform(bits: np.ndarray) -> np.ndarray:
    return (bits >> np.uint64(11)) * 2.0**-53


def label_sets(held_out: int, training: int, classes: int, size: int, random: Random) -> np.ndarray:
    """Marks the labels that each client holds: [training + held_out, classes].

    Labels are used equally often. If there are enough different sets, no training client has the
    same set as a held-out client.
    """

    def draw(count: int, avoided: set[bytes]) -> np.ndarray:
        sets = np.zeros([count, classes], bool)
        uses = np.zeros(classes)
        for label_set in sets:
            for slack in (*range(1, _TRIES), 1):  # the last try stands, avoided or not
                label_set[:] = False
                label_set[np.argsort(uses + slack * random.random(classes))[:size]] = True
                if label_set.tobytes() not in avoided:
                    break
            uses += label_set
        return sets

    novel = draw(held_out, set())
    return np.concatenate([draw(training, {label_set.tobytes() for label_set in novel}), novel])


def disjoint_sets(anchors: int, classes: int, random: Random) -> np.ndarray:
    """Shares the labels out among the anchors. They repeat only if anchors outnumber them."""
    sets = np.zeros([anchors, classes], bool)
    turns = np.arange(max(anchors, classes) if anchors else 0)
    sets[turns % max(anchors, 1), random.permutation(classes)[turns % classes]] = True
    return sets


def shards(class_sizes: np.ndarray, clients: int, per_client: int, random: Random) -> np.ndarray:
    """Returns each client's share of each class, if sorted rows are cut into equal shards."""
    cuts = np.linspace(0, class_sizes.sum(), clients * per_client + 1)
    ends = np.cumsum(class_sizes)
    edges = np.union1d(cuts, ends)  # between two lies one shard's piece of one class
    owners = random.permutation(clients * per_client) // per_client
    middles = (edges[:-1] + edges[1:]) / 2
    rows = np.zeros([clients, len(class_sizes)])
    cells = owners[np.searchsorted(cuts, middles) - 1], np.searchsorted(ends, middles)
    np.add.at(rows, cells, np.diff(edges))
    return rows / class_sizes


def deal(
    labels: np.ndarray, draws: np.ndarray, demand: np.ndarray, sides: np.ndarray, random: Random
) -> np.ndarray:
    """Returns each row's client. A class is divided in proportion to its column of `demand`.

    `sides` numbers each client's side: training, validation or unseen. A row's side follows from
    its own number in `draws`, so other rows can't move it. A class that nobody wants gets -1.
    """
    ends = np.cumsum([demand[sides == side].sum(axis=0) for side in range(sides[-1] + 1)], axis=0)
    side_of_row = (draws * ends[-1, labels] >= ends[:-1, labels]).sum(axis=0)
    owners = np.full(len(labels), -1)
    for side, rows in grouped(side_of_row):
        owners[rows] = _deal_evenly(labels[rows], demand * (sides == side)[:, None], random)
    return owners


def _deal_evenly(labels: np.ndarray, demand: np.ndarray, random: Random) -> np.ndarray:
    owners = np.full(len(labels), -1)
    order = np.lexsort((random.random(len(labels)), labels))
    ends = np.cumsum(np.bincount(labels, minlength=demand.shape[1]))
    for rows, wanted in zip(np.split(order, ends[:-1]), demand.T, strict=True):
        if wanted.sum() > 0:
            # Evenly spaced points on the shuffled, cumulative demand round every quota fairly.
            clients = random.permutation(np.flatnonzero(wanted))
            edges = np.cumsum(wanted[clients]) / wanted.sum() * len(rows)
            points = np.arange(len(rows)) + random.random()
            owners[rows] = clients[np.searchsorted(edges[:-1], points, side="right")]
    return owners


def top_up(
    owners: np.ndarray, labels: np.ndarray, sides: np.ndarray, min_rows: int, random: Random
) -> int:
    """Moves spare rows to clients with too few, in place. Returns how many clients got some.

    A row leaves its side only if another side has too few rows for its own clients.
    """
    sizes = np.bincount(owners[owners >= 0], minlength=len(sides))
    pools = [sides == side for side in np.unique(sides)]
    for is_member in (*pools, None) if (sizes < min_rows).any() else ():
        lacking = np.maximum(min_rows - np.bincount(owners[owners >= 0], minlength=len(sides)), 0)
        is_spare = (owners < 0) | (rank_within(owners, random.random(len(owners))) >= min_rows)
        if is_member is not None:
            lacking, is_spare = lacking * is_member, is_spare & (owners >= 0) & is_member[owners]
        needy = random.permutation(len(sides))
        takers = np.repeat(needy, lacking[needy])[: np.count_nonzero(is_spare)]
        moved = random.choice(np.flatnonzero(is_spare), len(takers), replace=False)
        # In label order, so that a topped-up client is still skewed.
        owners[moved[np.argsort(labels[moved], kind="stable")]] = takers
    return int(np.count_nonzero(sizes < min_rows))


def grouped(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each distinct key, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, starts)[1:], strict=True)


def rank_within(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Returns each row's rank in its group, sorted by the first of `keys`, then by the next."""
    order = np.lexsort((*reversed(keys), groups))
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def latest(groups: np.ndarray, times: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Marks the `counts[g]` latest rows of each group g. Equal times keep their order."""
    sizes = np.bincount(groups, minlength=len(counts))
    return rank_within(groups, times) >= (sizes - counts)[groups]


def most_different(label_counts: np.ndarray, count: int) -> list[int]:
    """Greedily picks clients whose label mixes lie far apart, from the larger half of them."""
    sizes = label_counts.sum(axis=1)
    candidates = np.argsort(-sizes, kind="stable")[: max(count, len(sizes) // 2)]
    mixes = label_counts[candidates] / sizes[candidates, None]
    distances = np.full(len(candidates), np.inf)
    chosen = []
    for _ in range(count):
        best = int(distances.argmax())
        chosen.append(int(candidates[best]))
        distances = np.minimum(distances, np.abs(mixes - mixes[best]).sum(axis=1))
        distances[best] = -1
    return chosen
