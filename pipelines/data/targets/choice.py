"""Chooses the task from the labels, where the user did not name one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import Source
from pipelines.data.schema import parsers
from pipelines.data.targets import CLASSIFICATION, MULTILABEL, REGRESSION
from pipelines.data.targets.lists import looks_like_lists
from pipelines.data.targets.values import parse_flags

_MOSTLY = 0.9  # with this share of fitting cells, the others are taken as mistakes
_MANY = 20  # different values


def choose_task(
    source: Source, labels: pa.ChunkedArray, options: PartitionOptions
) -> tuple[str, list[str]]:
    """Returns the task's kind, and notes that explain the choice or name another."""
    if source.label_columns:
        cells = pc.list_flatten(labels).combine_chunks()
        flags = np.isfinite(parse_flags(cells)).sum()
        if flags >= _MOSTLY * (~parsers.is_missing(cells)).sum():
            return MULTILABEL, ["The labels are 0 or 1, so the task is multilabel."]
        return REGRESSION, ["The labels are not all 0 or 1, so the task is regression."]
    if source.class_names or options.rename_labels:
        return CLASSIFICATION, []

    counted = pc.value_counts(labels)
    cells, counts = counted.field("values"), counted.field("counts").to_numpy()
    readings = [parsers.parse(cells, style) for style in parsers.STYLES["number"]]
    numbers = max(readings, key=lambda reading: np.isfinite(reading).sum())
    if counts[np.isfinite(numbers)].sum() < _MOSTLY * counts[~parsers.is_missing(cells)].sum():
        hint = f"{source.label!r} seems to hold lists, and each different list is one class."
        is_lists = len(cells) <= len(labels) // 2 and looks_like_lists(cells.to_pylist())
        return CLASSIFICATION, [
            f"{hint} To predict their items, pass --task multilabel."
        ] * is_lists

    values = np.unique(numbers[np.isfinite(numbers)])
    fractions = np.count_nonzero(values % 1)
    is_many = len(values) > _MANY
    if fractions > len(values) / 4 and (is_many or len(values) > len(labels) / 2):
        return REGRESSION, [
            f"{source.label!r} has {len(values):,} different numbers, with fractions, so the task "
            "is regression. If they are classes, pass --task classification."
        ]
    hint = (
        f"The {len(values):,} different numbers in {source.label!r} are taken as classes. To "
        "predict a quantity, pass --task regression."
    )
    return CLASSIFICATION, [hint] * bool(is_many or fractions)
