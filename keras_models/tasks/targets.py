"""The part of a task that `partition` uses: how targets are read, checked, grouped and scaled."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from keras_models.base.errors import InputError
from keras_models.base.lazy import np

_BINS = 10


@dataclasses.dataclass
class Targets:
    """The target of every row of an input."""

    names: list[str]  # of the classes, or of the columns of `values`
    values: np.ndarray  # int32 [rows] of class indices, or float32 [rows, names], NaN if missing
    faults: dict[int, str] = dataclasses.field(default_factory=dict)  # why a row is bad, by row
    notes: list[str] = dataclasses.field(default_factory=list)  # for the user
    are_listed: bool = False  # whether each row lists its labels, so that it lacks all others
    # For masks, whose `values` say only which classes each image has: the class that each of the
    # 256 values of a pixel stands for, or -1.
    pixel_classes: np.ndarray | None = None


class Labels(Protocol):
    """The cells of an input's `--label`, which a task reads in one of four ways."""

    label: str  # the name of the column, or the names of several with commas between
    columns: Sequence[str]  # the names of the columns if there are several, and otherwise empty
    input_name: str
    rows: int
    is_main: np.ndarray  # marks the rows that are in neither the test split nor the server's file
    is_test: np.ndarray
    at_site: bool  # whether the input is one site's, and so only a part of the federation's rows
    declares_classes: bool  # whether the file lists its classes, or the user renames some
    are_masks: bool  # whether each row has a label for each of its pixels

    def as_classes(self, advice: str) -> Targets:
        """Reads each different cell as a class. `advice` ends the error for too many of them."""

    def as_numbers(self, kind: str, flags: Sequence[str] = ()) -> Targets:
        """Reads a number from each column, or from each place in a list, for the task `kind`. In
        the columns `flags`, words such as yes and no are 1 and 0."""

    def as_flags(self, kind: str) -> Targets:
        """Reads 0 or 1 from each column, or for each item that lists name, for the task `kind`."""

    def as_masks(self) -> Targets:
        """Reads each value that the masks have as a class."""

    def are_flags(self) -> bool:
        """Tells whether there are several columns, and nearly all their cells are 0 or 1."""

    def are_lists(self) -> bool:
        """Tells whether one column's cells seem to join items, as `a;b` does."""

    def distinct_numbers(self) -> np.ndarray | None:
        """Returns the different numbers in one column, or None if many cells are no numbers."""

    def locate(self, row: int, message: str) -> str:
        """Puts the row's file and line before the message."""


class TargetReading:
    """A base of `Task`. Its defaults suit targets that are numbers, one for each output.

    Attributes:
        kind: The task's name in `--task` and in manifests.
        has_labels: Whether targets come from `--label`. Otherwise the input is its own target.
        has_masks: Whether a row's target is a class for each of its pixels.
        reads_series: Whether `--label` is a series in time, which is cut into windows.
        allows_empty_label: Whether an empty cell in a single label column is no bad row.
        outputs_may_differ: Whether a site or a model may have only some of the outputs. Sites
            then pool theirs, and don't report one that few rows have.
        default_scheme: The `--scheme` by which clients are generated.
    """

    kind: ClassVar[str]
    has_labels: ClassVar[bool] = True
    has_masks: ClassVar[bool] = False
    reads_series: ClassVar[bool] = False
    allows_empty_label: ClassVar[bool] = False
    outputs_may_differ: ClassVar[bool] = False
    default_scheme: ClassVar[str] = "dirichlet:0.5"

    @classmethod
    def detect(cls, labels: Labels) -> list[str] | None:
        """Claims an input that has no `--task`, by returning notes that say why. None declines."""
        return None

    @classmethod
    def read_targets(cls, labels: Labels) -> Targets:
        """Reads every row's target. The rows in its `faults` are refused, or set aside."""
        targets = labels.as_numbers(cls.kind)
        for row in np.flatnonzero(np.isnan(targets.values).all(axis=1)).tolist():
            targets.faults.setdefault(
                row, f"the row has no value in {labels.label!r}. Fill it in, or remove the row."
            )
        return targets

    @classmethod
    def check_targets(cls, targets: Targets, labels: Labels) -> list[str]:
        """Refuses targets from which nothing can be learned, and returns notes on odd ones."""
        main, notes = targets.values[labels.is_main], []
        varies = np.fmin.reduce(main) < np.fmax.reduce(main)  # these two skip NaN
        constant = ", ".join(repr(targets.names[column]) for column in np.flatnonzero(~varies)[:10])
        if not (varies.any() if cls.outputs_may_differ else varies.all()):
            raise InputError(
                f"{constant} in {labels.input_name} is empty or has only one value, so there is "
                "nothing to predict. Check --label."
            )
        if constant:
            notes.append(
                f"Warning: these labels never vary, so no model can learn them: {constant}."
            )
        if missing := int(np.isnan(targets.values).sum()):
            total = targets.values.size
            notes.append(f"{missing:,} of {total:,} targets are missing, and are not learned.")
        return notes

    @classmethod
    def stratify(cls, targets: Targets) -> tuple[list[str], np.ndarray]:
        """Sorts the rows into a few strata, which schemes deal out to clients as they do classes.

        Returns:
            The names of the strata, and each row's stratum. By default they are up to ten ranges
            of the first target, with about as many rows in each.
        """
        values = targets.values[:, 0]
        missing = np.isnan(values)
        edges = np.quantile(values[~missing], np.arange(1, _BINS) / _BINS, method="inverted_cdf")
        used, bins = np.unique(
            np.where(missing, _BINS, np.searchsorted(edges, values)), return_inverse=True
        )
        return [_range_name(values[bins == number]) for number in range(len(used))], bins

    @classmethod
    def fit(cls, names: list[str], values: np.ndarray) -> dict[str, Any]:
        """Returns the task's JSON, with the `names` of a model's outputs and any statistics.

        Args:
            names: The names of the `Targets`.
            values: The targets of the training rows. Real sites send only each column's mean and
                variance, so there these are two rows that have those moments.
        """
        return {"kind": cls.kind, "names": names}

    @classmethod
    def input_settings(cls, feature: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what the task's JSON needs of a dataset's first feature, such as its size."""
        return {}


def _range_name(values: np.ndarray) -> str:
    low, high = (
        np.format_float_positional(end, 4, fractional=False, trim="-")
        for end in (values.min(), values.max())
    )
    return "missing" if np.isnan(values[0]) else low if low == high else f"{low} to {high}"


def column_means(values: np.ndarray) -> np.ndarray:
    """Averages each column's known values in float64. A column without any gets 0."""
    known = np.maximum((~np.isnan(values)).sum(axis=0), 1)
    return np.nansum(values, axis=0, dtype=np.float64) / known


def classes_held(masks: np.ndarray, classes: int) -> np.ndarray:
    """Marks the classes that each mask has, bool[rows, classes]."""
    return np.stack([(masks == number).any(axis=(1, 2)) for number in range(classes)], axis=1)


def ranks_of(values: np.ndarray) -> np.ndarray:
    """Ranks the rows of `values` in lexicographic order. Equal rows get the same rank."""
    comparable = np.nan_to_num(values, nan=np.inf)
    order = np.lexsort(comparable.T[::-1])
    in_order = comparable[order]
    ranks = np.zeros(len(values), np.int64)
    ranks[order[1:]] = np.cumsum((in_order[1:] != in_order[:-1]).any(axis=1))
    return ranks
