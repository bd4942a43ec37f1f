"""Takes out of a site's training rows whatever fewer than five people have.

A model update is a sum over rows. One step of a linear model gives each class's sum of every
column, so a class, a category or a value that few people have could be read from it.
"""

import collections
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.people import MIN_PEOPLE
from keras_models.base.screening import are_few, count_people, people_behind
from keras_models.tasks.base import Task
from keras_models.tasks.targets import classes_held
from pipelines.data.dataset import Examples
from pipelines.data.schema.statistics import Feature
from pipelines.sites.rare_numbers import Group, screen_numbers

RARE = "<rare>"  # stands for all rare categories. No vocabulary may list it
Removed = collections.Counter[str]  # how many were taken out, by a description of what they are
_CELLS_AT_ONCE = 2**22
_log = logging.getLogger("fedweave")


def in_common_classes(labels: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Marks the rows whose class enough people have."""
    return people_by_code(labels, people)[labels] >= MIN_PEOPLE


def people_by_code(codes: np.ndarray, people: np.ndarray, length: int = 0) -> np.ndarray:
    """Counts the different people who have each of the whole numbers in `codes`."""
    base = int(people.max(initial=0)) + 1
    pairs = np.sort(codes.astype(np.int64) * base + people)
    return np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] // base, minlength=length)


def screened(
    examples: Examples, features: Sequence[Feature], task: Task, removed: Removed
) -> Examples:
    """Returns training rows without the cells and targets that few people have, and counts those
    in `removed`. No row is dropped, so rare classes must be gone already."""
    people, inputs = examples.people, dict(examples.inputs)
    labels = _screened_targets(examples.labels, people, task, removed)
    groups = groups_of(labels, people, task)
    numbers = [feature["input"] for feature in features if feature["type"] == "number"]
    for piece in _pieces(len(numbers), len(people)):
        cells = np.array([inputs[name] for name in numbers[piece]], np.float32)
        removed["numbers"] += screen_numbers(cells, people, groups)
        inputs.update(zip(numbers[piece], cells, strict=True))
    for feature in features:
        name = feature["input"]
        if feature["type"] == "category":
            inputs[name], count = _screened_categories(inputs[name], people)
            removed["categories"] += count
        elif inputs[name].ndim > 1:
            inputs[name], count = screened_rows(inputs[name], people, groups)
            removed["pixels" if feature["type"] == "image" else "numbers"] += count
    return examples._replace(inputs=inputs, labels=labels)


def screened_rows(
    rows: np.ndarray, people: np.ndarray, groups: Sequence[Group]
) -> tuple[np.ndarray, int]:
    """Screens each place of rows such as images as a column of numbers. Also returns how many
    values it changed. A value stays missing only if it was."""
    flat, count = rows.reshape(len(rows), -1).copy(), 0
    for piece in _pieces(flat.shape[1], len(rows)):
        cells = flat[:, piece].T.astype(np.float32, order="C")
        if changed := screen_numbers(cells, people, groups):
            cells = np.where(np.isnan(flat[:, piece].T), cells, np.nan_to_num(cells))
            cells = cells if flat.dtype.kind == "f" else cells.round()
            flat[:, piece], count = cells.T, count + changed
    return flat.reshape(rows.shape), count


def groups_of(labels: np.ndarray, people: np.ndarray, task: Task) -> list[Group]:
    """Returns the sets of rows that an update sums apart, such as each class."""
    masks = task.summed_apart(labels)
    return [Group(np.flatnonzero(mask), people) for mask in masks if mask.any() and not mask.all()]


def without_scarce_targets(examples: Examples, removed: Removed) -> Examples:
    """Makes a target missing in a share that is scored, if only a few of its people have it.

    A target that all of them have stays. The gate counts the share's people, so it covers that.
    """
    labels, people = examples.labels.copy(), examples.people
    enough = min(MIN_PEOPLE, count_people(people))
    for column in labels.T:
        if count_people(people[known := ~np.isnan(column)]) < enough:
            removed["targets of rows that are scored"] += int(known.sum())
            column[:] = np.nan
    return examples._replace(labels=labels)


def say_removed(removed: Removed) -> None:
    if counts := [f"{what}: {count:,}" for what, count in removed.items() if count]:
        _log.warning(
            "This site leaves out or replaces what fewer than %d of its people have (%s). Its "
            "file is not changed.",
            MIN_PEOPLE,
            "; ".join(counts),
        )


def _has_flags(task: Task) -> bool:
    return bool(task.target_columns) and task.outputs_may_differ


def _screened_targets(
    labels: np.ndarray, people: np.ndarray, task: Task, removed: Removed
) -> np.ndarray:
    if task.has_masks:
        held = classes_held(labels, max(labels.max(), 0) + 1)
        is_rare = np.isin(labels, np.flatnonzero(are_few(people_behind(held, people))))
        removed["labels of pixels"] += int(is_rare.sum())
        return np.where(is_rare, -1, labels)
    if not task.target_columns:
        return labels
    columns = labels.T.copy()
    if not _has_flags(task):
        removed["targets"] += screen_numbers(columns, people, [])
        return task.blurred(columns.T.copy(), people)
    for column in columns:
        no, yes, unknown = column == 0, column == 1, np.isnan(column)
        noes, yeses, unknowns = (count_people(people[rows]) for rows in (no, yes, unknown))
        if max(noes, yeses) < MIN_PEOPLE:
            rare, usual = ~unknown, np.nan
        else:  # a few unknown rows would show too, in the difference to another label
            rare = no & (noes < MIN_PEOPLE) | yes & (yeses < MIN_PEOPLE)
            rare, usual = rare | unknown & (unknowns < MIN_PEOPLE), float(yeses > noes)
        column[rare] = usual
        removed["labels"] += int(rare.sum())
    return columns.T.copy()


def _screened_categories(cells: np.ndarray, people: np.ndarray) -> tuple[np.ndarray, int]:
    """Pools the rare categories, of which "missing" may be one, as unknown. An update shows the
    unknown rows too, as all rows but the others, so a pool of few people joins the commonest."""
    encoded = pc.dictionary_encode(pc.ascii_lower(pa.array(cells, pa.string())))
    codes = encoded.indices.to_numpy()
    holders = people_by_code(codes, people)
    if not (rare := holders[codes] < MIN_PEOPLE).any():
        return cells, 0
    is_large_pool = count_people(people[rare]) >= MIN_PEOPLE
    stand_in = RARE if is_large_pool else encoded.dictionary[int(holders.argmax())].as_py()
    return np.where(rare, stand_in, cells), int(rare.sum())


def _pieces(columns: int, rows: int) -> Iterator[slice]:
    step = max(_CELLS_AT_ONCE // max(rows, 1), 1)
    return (slice(start, start + step) for start in range(0, columns, step))
