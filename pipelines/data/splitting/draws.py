"""Draws random numbers that depend only on the seed, a client's id and a row's place in it.

One shared generator would let a row of one client change the draws of all the others, which
would break the guarantee of differential privacy.
"""

import enum
import hashlib
import json
from collections.abc import Sequence

import numpy as np

from pipelines.data.splitting import schemes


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


class Draws:
    """Draws for rows that come in groups. `groups[row]` is an index into `names`.

    A group is a client, named by its id, or an input without clients, named by a number.
    """

    def __init__(self, seed: int, names: Sequence[str | int], groups: np.ndarray) -> None:
        digests = (hashlib.sha256(json.dumps([seed, name]).encode()).digest() for name in names)
        self._keys = np.frombuffer(b"".join(digest[:8] for digest in digests), "<u8")
        self._positions = schemes.rank_within(groups)
        self.groups = groups

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """Counts the `rows` of each group."""
        return np.bincount(self.groups[rows], minlength=len(self._keys))

    def per_group(self, stream: Stream, draw: int = 0) -> np.ndarray:
        """Returns a uniform number in [0, 1) for each group."""
        return _uniform(_mix(_mix(self._keys, stream), -1 - draw))

    def per_row(self, stream: Stream, rows: np.ndarray) -> np.ndarray:
        """Returns a uniform number in [0, 1) for each of `rows`."""
        return _uniform(_mix(_mix(self._keys, stream)[self.groups[rows]], self._positions[rows]))

    def stratified(
        self, stream: Stream, rows: np.ndarray, order: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Returns a mask over `rows` that picks `counts[g]` of each group g.

        The picks are evenly spaced along `order`, so they have the group's mix of labels. A
        count that is not whole is rounded at random, so that small groups give their part too.
        """
        groups, sizes = self.groups[rows], np.maximum(self.sizes(rows), 1)
        counts = np.floor(counts + self.per_group(stream)).astype(int)[groups]
        offsets = (self.per_group(stream, 1) * sizes).astype(int)[groups]
        ranks = schemes.rank_within(groups, order[rows], self.per_row(stream, rows))
        positions = ranks * counts + offsets
        return (positions + counts) // sizes[groups] > positions // sizes[groups]


def _mix(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Returns output number `counters` of SplitMix64 (Steele, Lea and Flood 2014) for each key."""
    steps = np.array(counters + 1, ndmin=1).astype(np.uint64)
    bits = keys + steps * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _uniform(bits: np.ndarray) -> np.ndarray:
    return (bits >> np.uint64(11)) * 2.0**-53
