"""Tells rows that are copies of each other from rows that are equal by chance."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.splitting import keys

_FEW_ROWS = 50  # so few different rows, each many times over, are all that the columns can hold
_SHORT_TEXT = 20  # characters. Anybody may write "no complaints"
_EXCESS = 5  # copies make equal rows this many times as common as chance would
_COLUMNS_TRIED, _ROWS_TO_RANK = 3, 1000
Columns = Mapping[str, pa.ChunkedArray]


def are_copies(contents: np.ndarray, labels: np.ndarray, sample: Callable[[], Columns]) -> bool:
    """Judges whether the rows with equal `contents` are copies. `sample` reads some rows' columns.

    Copies have equal `labels` too. And where rows are equal by chance, as with only an age and a
    sex, many more agree in all columns but one. Their number tells how many equal rows to expect.
    """
    distinct = pc.count_distinct(contents).as_py()
    if distinct == len(contents):
        return True
    if distinct < min(_FEW_ROWS, len(contents) / 2) or not _share_labels(contents, labels):
        return False
    columns = sample()
    if len(columns) == 1:
        return _is_distinctive(*columns.values())
    whole, expected = keys.of_rows(columns), 0.0

    def variety(column: str) -> int:
        return len(pc.unique(columns[column][:: len(whole) // _ROWS_TO_RANK + 1]))

    for column in sorted(columns, key=variety)[-_COLUMNS_TRIED:]:
        own = keys.of_column(column, columns[column])
        agreeing, nearly_equal = _equal_share(own), _equal_share(whole - own) - _equal_share(whole)
        expected = max(expected, nearly_equal * agreeing / max(1 - agreeing, 1e-9))
    return _equal_share(contents) > _EXCESS * expected


def _share_labels(contents: np.ndarray, labels: np.ndarray) -> bool:
    """Tests whether sets of equal rows have one label much more often than any two rows do."""
    sets = pc.dictionary_encode(contents).indices.to_numpy()
    one_label = np.empty(sets.max() + 1, labels.dtype)
    one_label[sets] = labels
    is_mixed = np.bincount(sets, labels != one_label[sets]) > 0
    return bool(is_mixed[np.bincount(sets) > 1].mean() <= (1 - _equal_share(labels)) / 2)


def _is_distinctive(cells: pa.ChunkedArray) -> bool:
    if not pa.types.is_string(cells.type):
        return not pa.types.is_floating(cells.type)  # an image
    values, counts = pc.value_counts(cells).flatten()
    repeated = values.filter(pc.greater(counts, 1)) if len(values) < len(cells) else values
    return bool(np.median(pc.utf8_length(repeated)) >= _SHORT_TEXT)


def _equal_share(of_rows: np.ndarray) -> float:
    """Returns the share of all pairs of rows that have equal keys."""
    counts = pc.value_counts(of_rows).field("counts").to_numpy().astype(float)
    return float(np.sum(counts * (counts - 1)) / max(len(of_rows) * (len(of_rows) - 1), 1))
