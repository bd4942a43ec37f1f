"""Finds the columns that give the label away, since they only write it in another form.

A column that merely predicts the label well is what a model is for. So a perfect match in other
words counts only if the column's name also ties it to the label.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.tasks.targets import Targets
from pipelines.data.schema.parsers import folded

_MIN_ROWS = 10  # on each side of a match. Fewer may match by chance
_SLIPS, _SLIPS_IF_NAMED = 0.02, 0.1  # the share of rows that may disagree
_RESIDUAL, _RESIDUAL_IF_NAMED = 1e-4, 0.02  # of a target's variance
_MOST_TARGETS, _GLANCE = 50, 64
_OUTCOME_WORDS = {
    *("label", "target", "class", "outcome", "diagnosis", "discharge", "status", "code", "icd"),
    *("dead", "died", "deceased", "alive", "survived"),
}
_EMPTY_WORDS = {"is", "has", "of", "in", "at", "the", "no", "yes", "not", "true", "false"}
_FLAGS = {"0", "1", "y", "n", "yes", "no", "t", "f", "true", "false"}


def giveaways(columns: Mapping[str, pa.ChunkedArray], label: str, targets: Targets) -> list[str]:
    """Tests `columns`, of float32 or of categories, against the `targets` of the same rows."""
    if targets.values.ndim == 1:
        telling = _OUTCOME_WORDS | _words(label, *targets.names[:_MOST_TARGETS])
        return [
            column
            for column, cells in columns.items()
            if ((is_named := bool(_words(column) & telling)) or _may_tell_class(cells))
            and _tells_class(cells, targets.values, targets.names, is_named)
        ]
    found: set[str] = set()
    coarse = [column for column, cells in columns.items() if _may_tell_class(cells)]
    numbers = [column for column, cells in columns.items() if pa.types.is_floating(cells.type)]
    words = {column: _words(column) for column in columns}
    for name, values in zip(targets.names[:_MOST_TARGETS], targets.values.T, strict=False):
        named, is_known = _words(name), ~np.isnan(values)
        are_flags = np.isin(values[is_known], (0, 1)).all()
        for column in coarse if are_flags else numbers:
            cells, is_named = columns[column], bool(words[column] & named)
            if are_flags:
                flags = values[is_known].astype(int)
                tells = _tells_class(cells.filter(is_known), flags, ["0", "1"], is_named)
            else:
                tells = _is_rescaled(cells.to_numpy(), values, is_named)
            found |= {column} if tells else set()
    return [column for column in columns if column in found]


def _may_tell_class(cells: pa.ChunkedArray) -> bool:
    """Rules out most columns of measurements at a glance: they have fractions, and no gaps."""
    if not pa.types.is_floating(cells.type):
        return True
    values = cells.to_numpy()
    return not (values[:_GLANCE] % 1 > 0).any() or bool(np.isnan(values).any())


def _words(*names: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(names)).casefold()
    return set(re.findall(r"[^\W\d_]\w*?(?=[\W_]|$)", spaced)) - _EMPTY_WORDS


def _tells_class(
    cells: pa.ChunkedArray, labels: np.ndarray, classes: Sequence[str], is_named: bool
) -> bool:
    slips = _SLIPS_IF_NAMED if is_named else _SLIPS
    is_number = pa.types.is_floating(cells.type)
    is_filled = ~np.isnan(cells.to_numpy()) if is_number else pc.not_equal(cells, "").to_numpy()
    if _marks_a_class(is_filled, labels, slips):  # as a date of death does
        return True
    if is_number and _is_cut(cells.to_numpy()[is_filled], labels[is_filled], is_named):
        return True
    encoded = (cells if is_number else pc.ascii_lower(cells)).filter(is_filled).combine_chunks()
    encoded, labels = encoded.dictionary_encode(), labels[is_filled]
    codes, values = encoded.indices.to_numpy(), encoded.dictionary
    if not 1 < len(values) <= len(labels) // _MIN_ROWS:
        return False
    spelled = set() if is_number else set(map(folded, values.to_pylist()))
    is_named = is_named or bool(spelled & _OUTCOME_WORDS)
    is_coded = is_number or spelled <= _FLAGS or spelled <= set(map(folded, classes))
    if len(values) == 2 and (is_coded or is_named) and _marks_a_class(codes == 1, labels, slips):
        return True
    may_be_copy = is_named or (is_coded and len(values) <= len(classes))
    return may_be_copy and _decides(codes, labels, slips)


def _is_cut(values: np.ndarray, labels: np.ndarray, is_named: bool) -> bool:
    """Tests for a count that only one class has, as of days in hospital, or for a score that is
    named like the label and that a threshold turns into it."""
    if _marks_a_class(values != 0, labels, 0):
        return True
    if not is_named or len(classes := np.unique(labels)) != 2:
        return False
    first, second = (values[labels == label] for label in classes)
    is_apart = first.max() < second.min() or second.max() < first.min()
    return bool(is_apart) and min(len(first), len(second)) >= _MIN_ROWS


def matches(columns: Mapping[str, pa.ChunkedArray], targets: Targets) -> list[str]:
    """Lists the categories that decide the class, whatever they are called."""
    if targets.values.ndim > 1:
        return []
    return [
        column
        for column, cells in columns.items()
        if pa.types.is_string(cells.type)
        and _tells_class(cells, targets.values, targets.names, is_named=True)
    ]


def _marks_a_class(is_marked: np.ndarray, labels: np.ndarray, slips: float) -> bool:
    """Tests whether the marked rows, or the others, are just those of one class."""
    if (smaller := min(marked := np.count_nonzero(is_marked), len(labels) - marked)) < _MIN_ROWS:
        return False
    sizes, inside = np.bincount(labels), np.bincount(labels, is_marked)
    wrong = sizes + marked - 2 * inside
    return bool(min(wrong.min(), len(labels) - wrong.max()) <= slips * smaller)


def _decides(codes: np.ndarray, labels: np.ndarray, slips: float) -> bool:
    """Tests whether nearly all rows with one code have one class."""
    pairs, counts = np.unique(codes.astype(np.int64) << 32 | labels, return_counts=True)
    right = np.zeros(codes.max() + 1, int)
    np.maximum.at(right, pairs >> 32, counts)
    to_explain = len(labels) - np.bincount(labels).max()
    return bool(to_explain >= _MIN_ROWS and len(labels) - right.sum() <= slips * to_explain)


def _is_rescaled(cells: np.ndarray, target: np.ndarray, is_named: bool) -> bool:
    """Tests for the target in another unit, or rounded."""
    both = ~np.isnan(cells + target)
    if np.count_nonzero(both) < 2 * _MIN_ROWS:
        return False
    x, y = (side[both] - side[both].mean(dtype=float) for side in (cells, target))
    residual = _RESIDUAL_IF_NAMED if is_named else _RESIDUAL
    return bool(np.sum(x * y) ** 2 > (1 - residual) * np.sum(x * x) * np.sum(y * y))
