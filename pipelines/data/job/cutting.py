"""Cuts a table of series into a forecast's windows, and gives each a period of its client's time.

A window is the row at which its history ends. So it keeps that row's other cells, and no later one.
"""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError
from keras_models.tasks.targets import Targets
from pipelines.data.dataset import SHARES
from pipelines.data.inputs import Inputs
from pipelines.data.job import people, scan
from pipelines.data.job.blocks import CONTENT, Block
from pipelines.data.options import MAX_TARGET_VALUES, PartitionOptions
from pipelines.data.readers.source import CLIENT, array_column, canonical, input_names
from pipelines.data.schema import missing
from pipelines.data.schema.statistics import Feature
from pipelines.data.schema.times import DAY, Step
from pipelines.data.series import SERIES, Series
from pipelines.data.splitting import keys, roles, schemes
from pipelines.data.splitting.plan import VALIDATION_SHARE

_ENOUGH_WINDOWS = 50_000  # beyond these, neighbouring windows are thinned out
_SEASONS_OF_HISTORY, _LONGEST_HISTORY = 7, 400
_STEPS_A_SEASON = {"hour": 24, "day": 7, "week": 52, "month": 12, "quarter": 4}
_NO_PERIOD = -1


class Windows(NamedTuple):
    blocks: list[Block]  # with a row for each window
    feature: Feature  # their history
    targets: Targets
    periods: np.ndarray  # each one's index in SHARES


class Cutter:
    """Holds the series of the converted `blocks`. `targets` has each row's value."""

    def __init__(
        self,
        inputs: Inputs,
        blocks: list[Block],
        targets: Targets,
        group: people.Group | None,
        options: PartitionOptions,
    ) -> None:
        if any(source.origin != inputs.main.origin for source in inputs.sources):
            raise InputError(
                f"{inputs.name} has a test split, and a forecast is tested on each client's latest "
                "rows. Put all rows in one table."
            )
        self._inputs, self._blocks, self._targets = inputs, blocks, targets
        self._group, self._options = group, options
        rows = len(targets.values)
        clients = pa.chunked_array([pa.repeat("", rows)])
        clients = scan.cells_of(blocks, CLIENT) if inputs.main.has_clients else clients
        self._names = [clients, *([people.ids_of(inputs, blocks, group)] if group else [])]
        self._clients = clients.combine_chunks().dictionary_encode().indices.to_numpy()
        times = scan.times_of(inputs, blocks, options)
        self.series = Series(self._names, times, targets.values[:, 0])

    def cut(self, features: list[Feature]) -> Windows:
        """`features` are the table's other columns."""
        series, options, (label,) = self.series, self._options, self._targets.names
        horizon = options.horizon or 1
        season = options.season or _season(series.step, options.time_column or "") or horizon
        history = options.history or _history(series.stretch_lengths, season, horizon)
        if history < season:
            raise InputError(f"--history must hold a season, of {season} steps. See --season.")
        fits = series.fits_window(history, horizon)
        stride = _stride(int(fits.sum()), season, horizon)
        places = np.flatnonzero(fits & (np.round(series.positions) % stride == 0))
        periods = self._periods(places, horizon) if len(places) else places
        self._require_enough(periods, history, horizon)
        in_order = np.argsort(series.rows[places])
        places, periods = (of[in_order][periods[in_order] >= 0] for of in (places, periods))

        feature: Feature = {
            "column": label,
            "input": input_names([label], (feature["input"] for feature in features))[label],
            "type": SERIES,
            "shape": [history],
            "season": season,
            "step": str(series.step),
            "time_column": options.time_column,
            "client_column": options.client_column,
            "group_column": self._group and self._group.column,
        }
        if codes := missing.Declared(options.missing_values).of(label):
            feature["missing_values"] = codes
        notes = [
            f"The step is {series.step}. A window has {history} steps of history (--history) and "
            f"{horizon} to predict, and a season is {season} steps (--season).",
            *[f"A window starts every {stride} steps, since there are plenty."] * (stride > 1),
            *[f"The series have {series.gaps:,} gaps, and no window spans one."]
            * bool(series.gaps),
            "Each client trains on its earliest windows, and all are tested on their latest.",
            *["The other columns are read where a window's history ends."] * bool(features),
        ]
        names = [f"{label}+{step}" for step in range(1, horizon + 1)]
        future = series.around(places, 1, horizon)
        targets = Targets(names, future, notes=[*self._targets.notes, *notes])
        return Windows(self._with_history(places, feature), feature, targets, periods)

    def _periods(self, places: np.ndarray, horizon: int) -> np.ndarray:
        """Sets aside each client's latest windows for testing, and the latest of the others for
        validation. A window gets no period if it predicts a step that a later period does."""
        clients, times = self._clients[self.series.rows[places]], self.series.positions[places]
        periods, left = np.full(len(places), SHARES.index("main")), np.arange(len(places))
        validation = self._options.validation_share or VALIDATION_SHARE
        for share, fraction in (("test", self._options.test_share), ("validation", validation)):
            owners = clients[left]
            counts = roles.share_sizes(np.bincount(owners), fraction, 1)
            latest = schemes.latest(owners, times[left], counts)
            starts = np.full(len(counts), np.inf)
            np.minimum.at(starts, owners[latest], times[left][latest])
            steps_before = starts[owners] - times[left]
            periods[left[steps_before < horizon - 0.5]] = _NO_PERIOD
            periods[left[steps_before <= 0]] = SHARES.index(share)
            left = left[steps_before >= horizon - 0.5]
        return periods

    def _require_enough(self, periods: np.ndarray, history: int, horizon: int) -> None:
        series, name = self.series, self._inputs.name
        if not all((periods == share).any() for share in range(len(SHARES))):
            raise InputError(
                f"The series of {name} are too short. A window takes {history + horizon} steps of "
                f"{series.step} without a gap, and training, validation and test each need their "
                f"own. The longest stretch has {series.stretch_lengths.max():,}. Lower --history, "
                "--season or --horizon. If the gaps are meant, as weekends are, number the steps."
            )
        if len(periods) * horizon > MAX_TARGET_VALUES:
            raise InputError(
                f"{name} gives {len(periods):,} windows of {horizon:,} targets. The limit is "
                f"{MAX_TARGET_VALUES:,} values in all: use fewer rows."
            )

    def _with_history(self, places: np.ndarray, feature: Feature) -> list[Block]:
        """Keeps the rows at these `places`, which are in the table's order, and adds to them."""
        series, (history,) = self.series, feature["shape"]
        rows, blocks, start = series.rows[places], [], 0
        # Two windows may be equal, as in a flat series. Neither is then a copy of the other.
        contents = np.round(series.positions[places]).astype(np.int64).view(np.uint64)
        for names in self._names:
            contents = keys.mix(contents, keys.of_cells(names.take(rows)))
        for block in self._blocks:
            inside = slice(*np.searchsorted(rows, [start, start + block.rows]))
            if len(own := rows[inside] - start):
                kept = block.without(~np.isin(np.arange(block.rows), own))
                added = {
                    feature["input"]: array_column(
                        series.around(places[inside], 1 - history, history)
                    ),
                    CONTENT: contents[inside],
                }
                blocks.append(kept.with_more_converted(added))
            start += block.rows
        return blocks


def _season(step: Step, column: str) -> int | None:
    """Returns the steps of a day, or else of a week or a year, if the times tell."""
    if step.unit == "months":
        return int(12 // step.size) if step.size < 12 else None
    if step.unit:
        fitting = (days * DAY / step.size for days in (1, 7, 364))
        return next((int(n) for n in fitting if 1 < n <= _LONGEST_HISTORY and n % 1 == 0), None)
    words = (word.removesuffix("s") for word in canonical(column).split("_"))
    steps = next(
        (_STEPS_A_SEASON[word] / step.size for word in words if word in _STEPS_A_SEASON), 0
    )
    return int(steps) if steps > 1 and steps % 1 == 0 else None


def _history(stretches: np.ndarray, season: int, horizon: int) -> int:
    """Takes whole seasons, and at most a third of a typical stretch, which leaves windows."""
    unit = season * math.ceil(horizon / season)
    typical = np.median(np.repeat(stretches, stretches))
    return unit * int(np.clip(min(typical / 3, _LONGEST_HISTORY) // unit, 1, _SEASONS_OF_HISTORY))


def _stride(windows: int, season: int, horizon: int) -> int:
    """Windows still start at every time of a season and of a week, and predict every step."""
    most = max(min(math.ceil(windows / _ENOUGH_WINDOWS), horizon), 1)
    return next(n for n in range(most, 0, -1) if math.gcd(n, 7 * season) == 1)
