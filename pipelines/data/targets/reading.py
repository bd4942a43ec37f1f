"""Turns the label cells of a whole input into its task, its targets and its strata."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError
from pipelines.data.job.inputs import Inputs
from pipelines.data.limits import MAX_CLASSES
from pipelines.data.options import PartitionOptions
from pipelines.data.schema.labels import unify, unseen_test_labels
from pipelines.data.splitting.plan import MAIN, SERVER_FILE, TEST_SPLIT
from pipelines.data.targets import CLASSIFICATION, NEXT_TOKEN, REGRESSION, Task, strata
from pipelines.data.targets.values import LabelCells, TargetValues, sorted_names

_WILD = 20  # a target is named if it lies this many times the others' range beyond them


@dataclasses.dataclass(frozen=True)
class Targets:
    task: Task  # without its statistics
    strata: list[str]  # the groups that schemes deal by: classes, ranges or sets of labels
    codes: np.ndarray  # each row's stratum
    values: np.ndarray | None  # float32 [rows, targets], unless the codes are the labels
    notes: list[str]


def next_tokens(inputs: Inputs, rows: int) -> Targets:
    """A text is its own target, so all rows are in one stratum."""
    task = {"kind": NEXT_TOKEN, "names": list(inputs.main.inputs)}
    return Targets(task, ["all"], np.zeros(rows, np.int32), None, [])


def classes(
    inputs: Inputs, cells: pa.ChunkedArray, origins: np.ndarray, options: PartitionOptions
) -> Targets:
    """Lists the classes of the input, and checks that the server's file has no others."""
    if inputs.main.label_columns:
        raise InputError(
            f"--label gives {len(inputs.main.label_columns)} labels a row, and a classifier "
            "predicts one. Name one, or pass --task multilabel or --task regression."
        )
    labels, notes = unify(cells, options.rename_labels)
    names = _class_names(inputs, labels.filter(origins != SERVER_FILE))
    found = pc.index_in(labels, pa.array(names))
    if found.null_count:
        raise InputError(
            f"{options.server_data} has the label {labels.filter(found.is_null())[0].as_py()!r}, "
            f"which {inputs.name} lacks. Give both files the same classes."
        )
    codes = found.to_numpy()
    if len(np.unique(codes[origins == MAIN])) < 2 and not inputs.site:
        raise InputError(
            f"{inputs.name} has only one class, {labels[0].as_py()!r}, in "
            f"{inputs.main.label!r}. A classifier needs two or more: check --label."
        )
    notes += unseen_test_labels(names, codes[origins == MAIN], codes[origins == TEST_SPLIT])
    if rare := [names[at] for at in np.flatnonzero(np.bincount(codes) == 1)]:
        notes.append(f"Classes with only one example: {', '.join(rare[:10])}. Check the labels.")
    if odd := [name for name in names if name.casefold() in ("na", "n/a", "nan", "null", "?")]:
        notes.append(
            f"The label {odd[0]!r} is taken as a class. Remove its rows if it means missing."
        )
    return Targets({"kind": CLASSIFICATION, "names": names}, names, codes, None, notes)


def float_targets(
    kind: str, found: TargetValues, cells: LabelCells, origins: np.ndarray
) -> Targets:
    """Checks that there is something to learn, and sorts the rows into strata."""
    names, values, notes = found.names, found.values, list(found.notes)
    own = values[origins == MAIN]
    varies = np.fmin.reduce(own) < np.fmax.reduce(own)  # these two skip NaN
    constant = ", ".join(repr(names[at]) for at in np.flatnonzero(~varies)[:10])
    if not (varies.all() if kind == REGRESSION else varies.any()):
        raise InputError(
            f"{constant} in {cells.main.path} is empty or has only one value, so there is nothing "
            "to predict. Check --label."
        )
    if constant:
        notes.append(f"Warning: these labels never vary, so no model can learn them: {constant}.")
    if missing := int(np.isnan(values).sum()):
        notes.append(f"{missing:,} of {values.size:,} targets are missing, and are not learned.")
    if kind == REGRESSION:
        groups, codes = strata.quantile_bins(values[:, 0])
        notes += _wild_targets(found, cells)
    else:
        groups, codes = strata.label_sets(values, names)
    return Targets({"kind": kind, "names": names}, groups, codes, values, notes)


def _class_names(inputs: Inputs, labels: pa.ChunkedArray) -> list[str]:
    distinct, named = pc.unique(labels), inputs.main.class_names
    if len(distinct) > min(MAX_CLASSES, max(20, len(labels) // 2)):
        raise InputError(
            f"{inputs.main.label!r} in {inputs.name} has {len(distinct):,} different values in "
            f"{len(labels):,} rows. Pass a --label with classes: the limit is {MAX_CLASSES:,}, "
            "and two rows a class on average. For quantities pass --task regression, and for "
            "lists --task multilabel."
        )
    found = distinct.to_pylist()
    if named and len(named) <= MAX_CLASSES and set(found) <= set(named):
        return list(dict.fromkeys(named))
    return sorted_names(found)


def _wild_targets(found: TargetValues, cells: LabelCells) -> list[str]:
    """Names the value that lies furthest out, such as 99999 for missing. It would rule the loss."""
    notes = []
    for name, values in zip(found.names, found.values.T.astype(float), strict=True):
        low = np.nanquantile(values, 0.02, method="higher")
        high = np.nanquantile(values, 0.98, method="lower")
        beyond = np.maximum(low - values, values - high)
        row = int(np.nanargmax(beyond))
        if beyond[row] > _WILD * (high - low) > 0:
            reason = (
                f"{values[row]:g} in {name!r} is far from the other targets, which mostly run "
                f"from {low:g} to {high:g}. Mend it if it is a mistake."
            )
            notes.append(f"Warning: {cells.reject(row, reason)}")
    return notes[:5]
