"""Splits an export's answer for a row into a baseline and a contribution from each column."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_models.base.errors import InputError, check_choice
from keras_models.tasks.registry import stored_task
from tfx_artifacts.export import shapley

Arrays = dict[str, np.ndarray]
Predict = Callable[[Arrays], Arrays]  # answers each row alone, as `serving_default` does
Run = Callable[[str, Arrays], Arrays]  # calls the signature of this name
# What one call of the model may hold. These bound both its memory and its time.
_MAX_ROWS, _MAX_TEXT_ROWS, _MAX_CELLS, _MAX_CHARACTERS = 2**13, 2**7, 2**22, 2**22
_LONG_TAIL = 1.5  # times a column's median size, which the manifest rounds down by up to a fifth
_TOLERANCE = 1e-3


class Explanation(NamedTuple):
    """For each row, `baseline` and the `contributions` add up to the number that is explained."""

    baseline: np.ndarray  # float32 [rows]
    contributions: np.ndarray  # float32 [rows, columns], in the order of the manifest's features

    @classmethod
    def joined(cls, parts: Iterable["Explanation"]) -> "Explanation":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def reference_cell(feature: Mapping[str, Any]) -> float | str:
    """Returns a column's typical value by the manifest, or a missing value if it lists none."""
    if feature["type"] != "number":
        # A private run sorts its categories by name, and records no shares.
        by_count = feature["vocabulary"] if feature.get("unknown_share") is not None else ()
        return next(filter(None, by_count), "")
    if feature["low"] is None:
        return np.nan
    middle, size = (feature["low"] + feature["high"]) / 2, feature["magnitude"]
    has_long_tail = size and abs(middle) > _LONG_TAIL * size
    return float(np.copysign(size, middle)) if has_long_tail else middle


def for_client(run: Run, rows: Arrays, is_routed: bool) -> Predict:
    """Returns a function that predicts any rows as `zero_shot` does for the client with `rows`."""
    if not is_routed:
        return lambda inputs: run("serving_default", inputs)
    route = run("route", rows)
    return lambda inputs: run("with_experts", {**inputs, **route})


class Explainer:
    """Explains one number of each of an export's answers, by its columns' Shapley values.

    Args:
        manifest: The export's manifest.
        name: The class, label or target whose number is explained. By default it is the second of
            two classes, the predicted label, or the first target.
        orders: How many orders of the columns are sampled, if there are too many to be exact.

    Attributes:
        reference: The cell of each input in the row with which every row is compared.
    """

    def __init__(
        self,
        manifest: Mapping[str, Any],
        name: str | None = None,
        orders: int = shapley.DEFAULT_ORDERS,
    ) -> None:
        features, task = manifest["features"], stored_task(manifest)
        kinds = {feature["type"] for feature in features}
        if "shape" in features[0] or not task.predicts_whole_rows:
            does = f"is for {task.kind}"
            if "shape" in features[0]:
                does = "reads images" if "image" in kinds else "reads arrays"
            raise InputError(
                f"The model {does}, and only an answer for a table's row can be explained by its "
                "columns. Predict without an explanation."
            )
        if name is not None:
            check_choice("output to explain:", name, task.names)
        elif task.has_classes and task.outputs == 2:
            name = task.names[1]
        self.reference = {feature["input"]: reference_cell(feature) for feature in features}
        self._task, self._name = task, name
        self._estimator = shapley.estimator_for(len(features), orders)
        most_rows = _MAX_TEXT_ROWS if "text" in kinds else _MAX_ROWS
        self._max_rows = min(most_rows, _MAX_CELLS // len(features))

    def explained(self, output: Arrays) -> tuple[str, np.ndarray]:
        """Returns the heading that `predict` gives the explained number, and each row's number."""
        task, name = self._task, self._name
        if name is not None and task.activation:
            return f"probability_{name}", output["probabilities"][:, task.names.index(name)]
        columns = task.prediction_columns(output)
        if name is not None and task.outputs > 1:
            return next(pair for pair in columns.items() if pair[0].partition("_")[2] == name)
        return next(column for column in columns.items() if column[1].dtype.kind == "f")

    def explain(self, predict: Predict, inputs: Arrays, output: Arrays) -> Iterator[Explanation]:
        """Explains the rows in order, with one call of `predict` for each step.

        Args:
            predict: The model, with any route held fixed.
            inputs: The rows, by input name.
            output: The export's answer for those rows.

        Yields:
            The explanation of the rows that each call has completed, which may be none.
        """
        inputs = {name: inputs[name] for name in self.reference}
        nothing = Explanation(np.zeros(0, "f4"), np.zeros([0, len(inputs)], "f4"))
        numbers, count = self.explained(output)[1], self._estimator.coalitions
        at_once = max(self._max_rows // count, 1)
        for start in range(0, len(numbers), at_once):
            rows = slice(start, start + at_once)
            cells = {name: values[rows] for name, values in inputs.items()}
            # The predicted label stays, so that each coalition gives that label's probability.
            choices = {key: array[rows] for key, array in output.items() if array.dtype.kind == "i"}
            answers = np.empty([len(numbers[rows]), count])
            step = self._coalitions_at_once(cells)
            for first in range(0, count, step):
                if first:
                    yield nothing
                coalitions = np.arange(first, min(first + step, count))
                answers[:, coalitions] = self._answers(predict, cells, choices, coalitions)
            # Only the first rows are checked: among many, rounding may settle a tie of experts.
            if not start and self._task.has_classes:
                _require_same(answers[:, -1], numbers[rows])
            answers[:, -1] = numbers[rows]  # another batch may have rounded them differently
            contributions = self._estimator.shapley_values(answers).astype(np.float32)
            contributions[self._equals_reference(cells)] = 0  # and not a rounding error
            yield Explanation(answers[:, 0].astype(np.float32), contributions)

    def _coalitions_at_once(self, cells: Arrays) -> int:
        strings = (values for values in cells.values() if values.dtype == object)
        characters = sum(len(cell) for values in strings for cell in values)
        rows = len(next(iter(cells.values())))
        return max(min(self._max_rows // rows, _MAX_CHARACTERS // max(characters, 1)), 1)

    def _answers(
        self, predict: Predict, cells: Arrays, choices: Arrays, coalitions: np.ndarray
    ) -> np.ndarray:
        """Returns the explained number for each row and each of these coalitions."""
        members = self._estimator.members(coalitions)
        mixed = {
            name: np.where(is_member, values[:, None], self._reference_like(name, values)).ravel()
            for is_member, (name, values) in zip(members, cells.items(), strict=True)
        }
        held = {key: np.repeat(array, len(coalitions), axis=0) for key, array in choices.items()}
        return self.explained(predict(mixed) | held)[1].reshape(-1, len(coalitions))

    def _equals_reference(self, cells: Arrays) -> np.ndarray:
        """Says which cells are the reference row's, as bool [rows, columns]."""

        def equals(name: str, values: np.ndarray) -> np.ndarray:
            cell = self.reference[name]
            if isinstance(cell, str):
                return np.array([value in (cell, cell.encode()) for value in values])
            return np.isnan(values) if np.isnan(cell) else values == np.float32(cell)

        return np.stack([equals(name, values) for name, values in cells.items()], axis=1)

    def _reference_like(self, name: str, values: np.ndarray) -> np.ndarray:
        cell = self.reference[name]
        return np.array(cell.encode() if isinstance(cell, str) else cell, values.dtype)


def _require_same(alone: np.ndarray, together: np.ndarray) -> None:
    """Refuses an export that adapts to a client in a way that no route of it holds."""
    if not np.allclose(alone, together, _TOLERANCE, _TOLERANCE, equal_nan=True):
        raise InputError(
            "This export's answers depend on the other rows, and it has no route that would hold "
            "them fixed. Export its run again, or use --each_row (serving_default on a server)."
        )
