"""Finds the stretches without gaps in a table of series, from which a forecast's windows come."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.schema.times import Step, Times

SERIES = "series"  # the type of the feature that holds a window's history
SERIES_KEYS = ("season", "step", "time_column", "client_column", "group_column")  # of that feature
_JITTER = 0.1  # of a step. A day may have 23 or 25 hours
REPEATED_TIME = (
    "an earlier row of its series has the same time. If the table has several series, pass their "
    "column to --client_column, or to --group_column if a client has several."
)


class Series:
    """Sorts a table's rows by series and time, without those whose value is missing.

    Args:
        names: The columns of text that together say which series each row is of.
        times: Each row's time.
        values: Each row's value, or NaN.
        step: The time between neighbouring rows. By default it is the usual one.

    Attributes:
        rows: The number of each row that has a value, in that order. The next three follow it.
        numbers: Its series.
        values: Its value.
    """

    def __init__(
        self,
        names: Sequence[pa.ChunkedArray],
        times: Times,
        values: np.ndarray,
        step: Step | None = None,
    ) -> None:
        numbers = np.zeros(len(values), np.int64)
        for cells in names:
            numbers = numbers * len(cells) + pc.index_in(cells, pc.unique(cells)).to_numpy()
        order = np.lexsort([times.values, numbers])
        self.rows = order[~np.isnan(values[order])]
        self.numbers, self.values = numbers[self.rows], values[self.rows]
        self._times, self._step = times._replace(values=times.values[self.rows]), step
        self._continues = np.diff(self.numbers) == 0

    @functools.cached_property
    def step(self) -> Step:
        differences = np.diff(self._times.values)[self._continues]
        differences = differences[differences > 0] if differences.any() else np.ones(1)
        return self._step or Step.usual(differences, self._times.are_dates)

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """Each of the `rows`' times, in steps."""
        return self.step.positions(self._times.values)

    def repeated_rows(self) -> np.ndarray:
        """Returns the numbers of the rows whose time an earlier row of their series has."""
        return self.rows[1:][self._continues & (np.diff(self._times.values) == 0)]

    @functools.cached_property
    def _stretch_starts(self) -> np.ndarray:
        follows = self._continues & (np.abs(np.diff(self.positions) - 1) <= _JITTER)
        return np.flatnonzero(np.r_[True, ~follows])

    @property
    def stretch_lengths(self) -> np.ndarray:
        return np.diff(self._stretch_starts, append=len(self.rows))

    @property
    def gaps(self) -> int:
        return len(self._stretch_starts) - len(self.last_places)

    @functools.cached_property
    def last_places(self) -> np.ndarray:
        """The place, among the `rows`, at which each series ends."""
        return np.flatnonzero(np.r_[~self._continues, True])

    def fits_window(self, history: int, horizon: int) -> np.ndarray:
        """Marks the `rows` that end so many steps of history, and are followed by so many more."""
        lengths = self.stretch_lengths
        before = np.arange(len(self.rows)) - np.repeat(self._stretch_starts, lengths)
        return (before + 1 >= history) & (before + horizon < np.repeat(lengths, lengths))

    def around(self, places: np.ndarray, first: int, count: int) -> np.ndarray:
        """Returns `count` values from `first` steps after each of the `places` on."""
        return np.lib.stride_tricks.sliding_window_view(self.values, count)[places + first]
