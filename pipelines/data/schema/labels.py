"""Decides which spellings of a label are one class."""

import collections
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError, check_choice
from pipelines.data.schema.parsers import normal_form


def unify(
    labels: pa.ChunkedArray, renames: Sequence[str], classes: Sequence[str] = ()
) -> tuple[pa.ChunkedArray, list[str]]:
    """Applies `--rename_labels`, and gives equal numbers one spelling. Also returns notes.

    A label takes its spelling in `classes`, or else the shortest one among `labels`.
    """
    found = pc.unique(labels)
    new_names = _parse_renames(renames, found.to_pylist())
    renamed = [new_names.get(normal_form(name), name) for name in found.to_pylist()]
    groups = collections.defaultdict(list)
    for name in dict.fromkeys([*classes, *sorted(renamed, key=lambda name: (len(name), name))]):
        groups[normal_form(name)].append(name)
    known = set(classes)  # a stored model may have both 1 and 1.0 as classes
    final = [name if name in known else groups[normal_form(name)][0] for name in renamed]
    merged = [f"{old!r} as {new!r}" for old, new in zip(renamed, final, strict=True) if old != new]
    notes = [f"Equal labels are one class: {', '.join(merged[:5])}."] if merged else []
    return pa.chunked_array([final], pa.string()).take(pc.index_in(labels, found)), notes


def unseen_test_labels(classes: Sequence[str], train: np.ndarray, test: np.ndarray) -> list[str]:
    """Warns of classes that only the test split has. `train` and `test` index `classes`."""
    unseen = np.setdiff1d(test, train)
    if not len(unseen):
        return []
    named = ", ".join(repr(classes[at]) for at in unseen[:5])
    which = "no label" if len(unseen) == len(np.unique(test)) else "not every label"
    return [
        f"Warning: {which} of the test split occurs in training. No model can predict {named}. If "
        f"training spells them differently, as {classes[train[0]]!r}, pass --rename_labels old=new."
    ]


def _parse_renames(renames: Sequence[str], labels: list[str]) -> dict[str, str]:
    """Maps each old label's normal form to its new name. Labels such as `<=50K` may hold `=`."""
    known = set(map(normal_form, labels)) if renames else set()
    new_names: dict[str, str] = {}
    for rename in renames:
        cuts = [at for at, sign in enumerate(rename[:-1]) if sign == "=" and at]
        if not cuts:
            raise InputError(f"Can't read {rename!r} in --rename_labels. Write it as old=new.")
        pairs = [(normal_form(rename[:at].strip()), rename[at + 1 :].strip()) for at in cuts]
        old, new = next((pair for pair in reversed(pairs) if pair[0] in known), pairs[0])
        if old not in known:
            check_choice("label in --rename_labels:", old, labels)
        if new_names.setdefault(old, new) != new:
            raise InputError(f"--rename_labels gives {old!r} two new names. Keep one.")
    return new_names
