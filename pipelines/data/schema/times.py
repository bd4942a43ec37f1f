"""Reads the column of `--time_column`, and finds the step between the rows of a series."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError
from pipelines.data.options import FileOptions
from pipelines.data.readers.source import LINE, TIME, Source
from pipelines.data.schema import columns

DAY = 86_400  # seconds
_MONTHS_BY_DAYS = {30: 1, 31: 1, 90: 3, 91: 3, 92: 3, 365: 12, 366: 12}


class Times(NamedTuple):
    values: np.ndarray  # a date is in days since 1970
    are_dates: bool


def read_times(tables: Sequence[tuple[Source, pa.Table]], options: FileOptions) -> Times:
    """Parses the tables' times. All files must use one style, or they could not be compared."""
    by_table = [columns.profile_block(table, [TIME]) for _, table in tables]
    whole = columns.merge_profiles(by_table)
    kind = "date" if whole[TIME].evidence.dates > whole[TIME].evidence.numbers else "number"
    chosen = {kind: options.styles[kind] or whole[TIME].preferred(kind)}
    times = []
    for (source, table), profiles in zip(tables, by_table, strict=True):
        styles = columns.choose_styles(source, {TIME: kind}, profiles, chosen, {})
        times.append(styles[TIME].parse(table[TIME]))
        for row in np.flatnonzero(np.isnan(times[-1]))[:1]:
            raise InputError(
                f"{source.where(table[LINE][row].as_py())}: the time {table[TIME][row].as_py()!r} "
                "is not spelled as the others are. Mend it."
            )
    return Times(np.concatenate(times), kind == "date")


class Step(NamedTuple):
    """The time from one row of a series to the next. Manifests hold it as text."""

    size: float
    unit: str = ""  # "seconds" or "months", if the times are dates

    @classmethod
    def usual(cls, differences: np.ndarray, are_dates: bool) -> "Step":
        """Takes the median of the positive `differences` between neighbouring rows."""
        size = float(np.quantile(differences, 0.5, method="lower"))
        if not are_dates:
            return cls(float(f"{size:.6g}"))
        if round(size) in _MONTHS_BY_DAYS:
            return cls(_MONTHS_BY_DAYS[round(size)], "months")
        return cls(round(size * DAY, 3), "seconds")

    @classmethod
    def parse(cls, text: str) -> "Step":
        size, _, unit = text.partition(" ")
        return cls(float(size), unit)

    def __str__(self) -> str:
        return f"{self.size:.10g} {self.unit}".strip()

    def positions(self, times: np.ndarray) -> np.ndarray:
        """Converts times to numbers of steps."""
        if self.unit == "months":
            return _days(times).astype("datetime64[M]").astype(float) / self.size
        return times * (DAY if self.unit else 1) / self.size

    def after(self, times: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Returns the times that lie so many `steps` later, as numbers or as ISO dates."""
        if not self.unit:
            later = np.round(times + steps * self.size, 9)
            return later if (later % 1).any() else later.astype(np.int64)
        if self.unit == "months":  # the last day of a month stays the last
            month = _days(times).astype("datetime64[M]")
            day, is_last = _days(times) - month, _days(times) + 1 == month + 1
            month = month + steps * int(self.size)
            last = (month + 1).astype("datetime64[D]") - 1
            return np.where(is_last, last, np.minimum(month + day, last)).astype(str)
        later = np.round((times * DAY + steps * self.size) * 1000).astype(np.int64)
        unit = "ms" if (later % 1000).any() else "s" if (later % (1000 * DAY)).any() else "D"
        return np.datetime_as_string(later.astype("datetime64[ms]"), unit)  # type: ignore[call-overload]


def _days(times: np.ndarray) -> np.ndarray:
    return np.floor(times).astype(np.int64).astype("datetime64[D]")
