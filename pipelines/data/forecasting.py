"""Reads the latest history of each series in a file, and lays out the forecasts made from it."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError, first_few
from pipelines.data.options import FileOptions
from pipelines.data.readers.source import CLIENT, GROUP, LINE, TIME, Source, array_column
from pipelines.data.schema.statistics import Feature
from pipelines.data.schema.times import Step, read_times
from pipelines.data.series import REPEATED_TIME, Series

_log = logging.getLogger("fedweave")


def latest_windows(
    blocks: Sequence[tuple[Source, pa.Table]], feature: Feature, options: FileOptions
) -> pa.Table:
    """Returns the last row with a value of each series. It has the history in place of that value,
    and TIME as a number. A series with too little history is left out."""
    table = pa.concat_tables((block for _, block in blocks), promote_options="default")
    path, name, (history,) = blocks[0][0].path, feature["input"], feature["shape"]
    step, times = Step.parse(feature["step"]), read_times(blocks, options)
    if times.are_dates != bool(step.unit):
        kind = "dates" if step.unit else "numbers"
        raise InputError(f"The model's times are {kind}. Write {feature['time_column']!r} so too.")
    names = [table[role] for role in (CLIENT, GROUP) if role in table.column_names]
    series = Series(names, times, table[name].to_numpy(), step)
    for row in series.repeated_rows()[:1]:
        ends = np.cumsum([len(block) for _, block in blocks])
        source = blocks[int(np.searchsorted(ends, row, side="right"))][0]
        raise InputError(f"{source.where(table[LINE][row].as_py())}: {REPEATED_TIME}")
    last = series.last_places
    is_whole = series.fits_window(history, 0)[last] if len(series.rows) else np.zeros(1, bool)
    needs = f"{history} steps of {step} without a gap, which a forecast needs"
    if not is_whole.any():
        raise InputError(f"No series of {path} ends in {needs}. Pass more of each.")
    if short := series.rows[last[~is_whole]].tolist():
        named = ["/".join(cells[row].as_py() for cells in names) for row in short]
        _log.warning("These are left out, as they don't end in %s: %s.", needs, first_few(named))
    rows = series.rows[last[is_whole]]
    windows = array_column(series.around(last[is_whole], 1 - history, history))
    table = table.take(rows).drop_columns([name, TIME]).append_column(name, windows)
    return table.append_column(TIME, pa.array(times.values[rows]))


def by_step(
    columns: dict[str, np.ndarray], windows: pa.Table, feature: Feature
) -> dict[str, np.ndarray]:
    """Turns a row for each of the `windows` into one for each step. The first column has those."""
    (heading, forecasts), *others = columns.items()
    if GROUP in windows.column_names:
        others.append(("series", windows[GROUP].to_numpy()))
    count, horizon = forecasts.shape
    steps, ends = np.tile(np.arange(1, horizon + 1), count), windows[TIME].to_numpy()
    return {
        heading: forecasts.ravel(),
        "step": steps,
        "time": Step.parse(feature["step"]).after(np.repeat(ends, horizon), steps),
        **{name: np.repeat(values, horizon) for name, values in others},
    }
