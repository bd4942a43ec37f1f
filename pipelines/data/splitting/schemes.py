"""Assigns rows to generated clients. Every function ends in bounded time."""

from collections.abc import Iterator

import numpy as np

Random = np.random.Generator
_TRIES = 20


def label_sets(held_out: int, training: int, classes: int, size: int, random: Random) -> np.ndarray:
    """Which labels each client holds, [training + held_out, classes], training clients first.

    Labels are used equally often. Where there are sets enough, no training client has the set of
    a held-out one.
    """

    def draw(count: int, avoided: set[bytes]) -> np.ndarray:
        sets = np.zeros([count, classes], bool)
        uses = np.zeros(classes)
        for own in sets:
            for slack in (*range(1, _TRIES), 1):  # the last try stands, avoided or not
                own[:] = False
                own[np.argsort(uses + slack * random.random(classes))[:size]] = True
                if own.tobytes() not in avoided:
                    break
            uses += own
        return sets

    novel = draw(held_out, set())
    return np.concatenate([draw(training, {own.tobytes() for own in novel}), novel])


def disjoint_sets(anchors: int, classes: int, random: Random) -> np.ndarray:
    """The labels shared out among anchors, and repeated only if anchors outnumber them."""
    sets = np.zeros([anchors, classes], bool)
    turns = np.arange(max(anchors, classes) if anchors else 0)
    sets[turns % max(anchors, 1), random.permutation(classes)[turns % classes]] = True
    return sets


def shards(class_sizes: np.ndarray, clients: int, each: int, random: Random) -> np.ndarray:
    """Each client's share of each class, when rows in label order are cut into equal shards."""
    cuts = np.linspace(0, class_sizes.sum(), clients * each + 1)
    ends = np.cumsum(class_sizes)
    edges = np.union1d(cuts, ends)  # between two lies one shard's piece of one class
    owners = random.permutation(clients * each) // each
    middles = (edges[:-1] + edges[1:]) / 2
    rows = np.zeros([clients, len(class_sizes)])
    cells = owners[np.searchsorted(cuts, middles) - 1], np.searchsorted(ends, middles)
    np.add.at(rows, cells, np.diff(edges))
    return rows / class_sizes


def deal(labels: np.ndarray, demand: np.ndarray, random: Random) -> np.ndarray:
    """Each row's client. A class is divided in proportion to its column of `demand`.

    Rows of a class that nobody wants get -1.
    """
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


def top_up(owners: np.ndarray, labels: np.ndarray, clients: int, least: int, random: Random) -> int:
    """Moves spare rows to clients with under `least`, in place. Returns how many got some."""
    lacking = np.maximum(least - np.bincount(owners[owners >= 0], minlength=clients), 0)
    spare = np.flatnonzero(
        (owners < 0) | (rank_within(owners, random.random(len(owners))) >= least)
    )
    moved = random.choice(spare, lacking.sum(), replace=False)
    # In label order, so that a topped-up client is still skewed.
    needy = random.permutation(clients)
    owners[moved[np.argsort(labels[moved], kind="stable")]] = np.repeat(needy, lacking[needy])
    return int(np.count_nonzero(lacking))


def grouped(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each key, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, starts)[1:], strict=True)


def rank_within(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each row's rank in its group, by `keys`, the first of them deciding most."""
    order = np.lexsort((*reversed(keys), groups))
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def latest(groups: np.ndarray, times: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A mask with the last `counts[g]` rows of each group g. Ties go by position."""
    sizes = np.bincount(groups, minlength=len(counts))
    return rank_within(groups, times) >= (sizes - counts)[groups]


def most_different(label_counts: np.ndarray, count: int) -> list[int]:
    """Clients whose label mixes lie far apart, from among the larger half, the largest first."""
    sizes = label_counts.sum(axis=1)
    candidates = np.argsort(-sizes, kind="stable")[: max(count, len(sizes) // 2)]
    mixes = label_counts[candidates] / sizes[candidates, None]
    distances = np.full(len(candidates), np.inf)
    chosen = []
    for _ in range(count):
        at = int(distances.argmax())
        chosen.append(int(candidates[at]))
        distances = np.minimum(distances, np.abs(mixes - mixes[at]).sum(axis=1))
        distances[at] = -1
    return chosen
