"""Reads the targets of regression and multi-label tasks, as float32 with NaN for missing."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError
from pipelines.data.limits import MAX_CLASSES, MAX_TARGET_VALUES
from pipelines.data.readers.source import LABEL, LINE, Reject, Source
from pipelines.data.schema import columns, parsers
from pipelines.data.targets import REGRESSION, Task
from pipelines.data.targets.lists import split_cells

_FLAGS = dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "t", "y"), 1.0)
_FLAGS |= dict.fromkeys(("0", "0.0", "0,0", "false", "no", "f", "n"), 0.0)


class LabelCells:
    """The label cells of some sources, one source after the other."""

    def __init__(self, tables: Sequence[tuple[Source, pa.Table]]) -> None:
        """Each table has the columns LABEL and LINE."""
        self.sources = [source for source, _ in tables]
        self.starts = np.cumsum([0, *(len(table) for _, table in tables)])
        for source in self.sources:
            if len(source.label_columns) != len(self.main.label_columns):
                raise InputError(
                    f"{source.path} and {self.main.path} have different numbers of labels a row. "
                    "Give them the same."
                )
        self.table = pa.concat_tables(table.select([LABEL, LINE]) for _, table in tables)

    @property
    def main(self) -> Source:
        return self.sources[0]

    def reject(self, row: int, reason: str) -> Reject:
        """Names the file and the line of a row."""
        source = self.sources[np.searchsorted(self.starts, row, side="right") - 1]
        return source.reject(self.table[LINE][row].as_py(), reason)


@dataclasses.dataclass
class TargetValues:
    names: list[str]
    values: np.ndarray  # float32 [rows, names]
    faults: dict[int, str]  # why a row's target does not fit the task, by row
    notes: list[str] = dataclasses.field(default_factory=list)


class NumberStyle(NamedTuple):
    """What is known of the decimal mark, beside the targets' own cells."""

    asked: str | None = None
    of_features: str | None = None


def read_values(
    kind: str, cells: LabelCells, style: NumberStyle, names: Sequence[str] = ()
) -> TargetValues:
    """Parses every row's target. `names` are those of a trained model, if there is one."""
    labels, label = cells.table[LABEL].combine_chunks(), str(cells.main.label)
    if own := list(cells.main.label_columns):
        _require_few(cells, len(own))
        texts = [pc.list_element(labels, at) for at in range(len(own))]
    else:
        distinct = labels.dictionary_encode()
        spelled, codes = distinct.dictionary.to_pylist(), distinct.indices.to_numpy()
        if kind == REGRESSION and not any(cell.startswith("[") for cell in spelled):
            own, texts = [label], [labels]
        elif (width := _vector_width(kind, items := split_cells(spelled))) and "[]" not in spelled:
            _require_few(cells, width)
            own = [f"{label}.{at}" for at in range(width)] if width > 1 else [label]
            padded = [one or [""] * width for one in items]
            texts = [
                pa.array(column, pa.string()).take(codes) for column in zip(*padded, strict=True)
            ]
        elif kind == REGRESSION:
            own, texts = [label], [labels]  # the lists are reported as cells that are no numbers
        else:
            return _read_lists(cells, spelled, items, codes, names)
    if names and len(names) != len(own):
        raise InputError(
            f"{cells.main.path} has {len(own)} targets a row. The model needs {len(names)}."
        )
    if kind == REGRESSION:
        return _read_numbers(cells, dict(zip(own, texts, strict=True)), style)
    values = np.stack([parse_flags(column) for column in texts], axis=1)
    advice = (
        "is neither 0 nor 1, as a multilabel task needs. Mend or empty the cell, or check --task."
    )
    return TargetValues(own, values, _faults(own, texts, values, advice))


def read_known_targets(task: Task, cells: LabelCells, style: NumberStyle) -> np.ndarray:
    """Parses the targets of a trained model's task. The first row that does not fit is an error."""
    found = read_values(task["kind"], cells, style, task["names"])
    if found.faults:
        raise InputError(str(cells.reject(*min(found.faults.items()))))
    return found.values


def parse_flags(cells: pa.Array) -> np.ndarray:
    """Returns 1 for yes and 0 for no, as people spell them, and NaN for anything else."""
    found = pc.index_in(pc.ascii_lower(cells), pa.array(_FLAGS)).fill_null(len(_FLAGS))
    return np.array([*_FLAGS.values(), np.nan], np.float32)[found.to_numpy()]


def _vector_width(kind: str, lists: list[list[str] | None]) -> int:
    """Returns the lists' length if they hold a value for each target, or 0 if they name labels."""
    present = [items for items in lists if items]
    widths = {len(items) for items in present}
    if len(widths) != 1 or kind == REGRESSION:
        return widths.pop() if len(widths) == 1 else 0
    items = pa.array([item for own in present for item in own], pa.string())
    are_flags = np.isfinite(parse_flags(items)) | parsers.is_missing(items)
    return widths.pop() if are_flags.all() else 0


def _read_numbers(
    cells: LabelCells, texts: dict[str, pa.Array], style: NumberStyle
) -> TargetValues:
    table = pa.table({**texts, LINE: cells.table[LINE]})
    kinds, pieces = dict.fromkeys(texts, "number"), []
    tables = [table.slice(start, end - start) for start, end in itertools.pairwise(cells.starts)]
    profiles = [columns.profile_block(own, texts) for own in tables]
    elsewhere = {"number": columns.common_style("number", kinds, profiles) or style.of_features}
    for source, own, profile in zip(cells.sources, tables, profiles, strict=True):
        styles = columns.choose_styles(source, kinds, profile, {"number": style.asked}, elsewhere)
        converted = columns.convert(own, styles)
        pieces.append(np.stack([converted[name].to_numpy() for name in texts], axis=1))
    names, values = list(texts), np.concatenate(pieces)
    advice = "is not a finite number, as regression needs. Mend the cell, or check --task."
    faults = _faults(names, list(texts.values()), values, advice)
    for row in np.flatnonzero(np.isnan(values).all(axis=1)).tolist():
        faults.setdefault(
            row, f"the row has no value in {cells.main.label!r}. Fill it in, or remove the row."
        )
    return TargetValues(names, values, faults)


def _read_lists(
    cells: LabelCells,
    spelled: list[str],
    lists: list[list[str] | None],
    codes: np.ndarray,
    names: Sequence[str],
) -> TargetValues:
    """`lists` are the items of the different cells in `spelled`, and `codes` gives each row's."""
    sets = [items and {parsers.normal_form(item) for item in items if item} for items in lists]
    names = list(names) or sorted_names({item for items in sets for item in items or ()})
    _require_few(cells, len(names))
    index = {name: at for at, name in enumerate(names)}
    values, faults = np.zeros([len(sets), len(names)], np.float32), {}
    for at, items in enumerate(sets):
        if items is None:
            values[at] = np.nan
        elif unknown := set(items) - index.keys():
            row = int(np.argmax(codes == at))
            faults[row] = f"the model has no label {min(unknown)!r}. Mend the cell."
        else:
            values[at, [index[item] for item in items]] = 1
    notes = []
    if "" in spelled and sets[spelled.index("")] is not None:
        notes.append(
            f"An empty cell in {cells.main.label!r} is taken as a row with none of the labels. "
            "Write NA where the labels are unknown."
        )
    if all(len(items or ()) < 2 for items in sets):
        notes.append(
            "Warning: no row has two labels. Separate a row's labels with | or ; or a comma."
        )
    return TargetValues(names, values[codes], faults, notes)


def sorted_names(names: Iterable[str]) -> list[str]:
    """Sorts labels by value if they are all numbers, and otherwise as text."""
    as_text = sorted(names)
    try:
        return sorted(as_text, key=float)
    except ValueError:
        return as_text


def _faults(
    names: list[str], texts: list[pa.Array], values: np.ndarray, advice: str
) -> dict[int, str]:
    faults: dict[int, str] = {}
    for name, cells, own in zip(names, texts, values.T, strict=True):
        for row in np.flatnonzero(np.isnan(own) & ~parsers.is_missing(cells)).tolist():
            faults.setdefault(row, f"{cells[row].as_py()[:60]!r} in the column {name!r} {advice}")
    return faults


def _require_few(cells: LabelCells, targets: int) -> None:
    rows = len(cells.table)
    if not 0 < targets <= min(MAX_CLASSES, MAX_TARGET_VALUES // rows):
        raise InputError(
            f"--label of {cells.main.path} gives {targets:,} targets for {rows:,} "
            f"rows. The limit is 1 to {MAX_CLASSES:,} targets, and {MAX_TARGET_VALUES:,} values in "
            "all. Check --label."
        )
