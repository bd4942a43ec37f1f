"""Shapley values of a row's columns, from a model's answers on coalitions of those columns.

A coalition keeps the row's cells in its columns, and has a reference row's cells in the others
(Sundararajan and Najmi 2020, arXiv:1908.08474). An estimator numbers the coalitions that it needs.
The first is empty and the last is full, and a row's Shapley values add up to the last one's answer
minus the first one's.
"""

import math
from typing import Protocol

import numpy as np

DEFAULT_ORDERS = 32
_ALWAYS_EXACT = 10  # columns


class Estimator(Protocol):
    coalitions: int

    def members(self, numbers: np.ndarray) -> np.ndarray:
        """Says which columns are in each of these coalitions, as bool [columns, numbers]."""

    def shapley_values(self, answers: np.ndarray) -> np.ndarray:
        """Turns answers, [rows, coalitions], into Shapley values, [rows, columns]."""


def estimator_for(columns: int, orders: int = DEFAULT_ORDERS) -> Estimator:
    """Returns the exact calculation if there are few columns, or if sampling would cost as much."""
    if columns <= _ALWAYS_EXACT or 2**columns <= orders * columns:
        return AllCoalitions(columns)
    return SampledOrders(columns, orders)


class AllCoalitions:
    """Computes the exact values. The bits of a coalition's number are its columns."""

    def __init__(self, columns: int) -> None:
        self.coalitions, self._columns = 2**columns, columns
        members = self.members(np.arange(self.coalitions))
        sizes = members.sum(axis=0)
        # The share of all orders in which a column comes right after a given set of each size.
        shares = [1 / (columns * math.comb(columns - 1, size)) for size in range(columns)]
        padded = np.array([0, *shares, 0])
        self._weights = np.where(members, padded[sizes], -padded[sizes + 1]).T

    def members(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers >> np.arange(self._columns)[:, None]) & 1 == 1

    def shapley_values(self, answers: np.ndarray) -> np.ndarray:
        return answers @ self._weights


class SampledOrders:
    """Adds the columns one by one in random orders, and averages the change that each one makes.

    Each order is also walked backwards, which is exact if columns interact only in pairs (Mitchell
    et al. 2022, arXiv:2104.12199). All rows get the same orders, so no row affects another.
    """

    def __init__(self, columns: int, orders: int) -> None:
        random = np.random.default_rng(0)
        forwards = np.array([random.permutation(columns) for _ in range(math.ceil(orders / 2))])
        # Each column's place in each order, as [orders, columns].
        self._places = np.vstack([forwards, columns - 1 - forwards], dtype=np.int32)
        self._columns = columns
        self.coalitions = len(self._places) * (columns - 1) + 2  # the orders share both ends

    def members(self, numbers: np.ndarray) -> np.ndarray:
        order, last_place = np.divmod(numbers - 1, self._columns - 1)
        last_place[numbers == 0] = -1
        last_place[numbers == self.coalitions - 1] = self._columns
        return self._places.T.take(order, axis=1, mode="clip") <= last_place

    def shapley_values(self, answers: np.ndarray) -> np.ndarray:
        rows, orders = len(answers), len(self._places)
        empty, full = (np.repeat(answers[:, end, None, None], orders, axis=1) for end in (0, -1))
        changes = np.diff(answers[:, 1:-1].reshape(rows, orders, -1), prepend=empty, append=full)
        return np.take_along_axis(changes, self._places[None], axis=2).mean(axis=1)
