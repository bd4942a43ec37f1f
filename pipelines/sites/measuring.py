"""A site's side of the agreement: the names that it tells, and its terms of the sums."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError
from keras_models.base.people import MIN_PEOPLE
from pipelines.data.dataset import Dataset, Examples
from pipelines.data.schema import channels, conflicts, outlines
from pipelines.data.schema.parsers import normal_form
from pipelines.data.series import SERIES_KEYS
from pipelines.sites import cells
from pipelines.sites.rare_values import RARE
from pipelines.sites.site_rows import HeldOutRows, Schema, SiteFile, SiteRows, kind_of
from pipelines.training.config import parse_training_options
from tff_algos.runtime.backends.sites.gate import Refusal

DESCRIBED = (
    *("column", "input", "type", "shape", "date_order", "percent", "unit", "missing_values"),
    *SERIES_KEYS,
)
_ALL_SITES = "the sites together"
_MAX_CATEGORIES = 2000
_log = logging.getLogger("fedweave")


def require_header(dataset: Dataset) -> None:
    """Raises if the names of the columns, which a site tells, seem to be somebody's row."""
    label, task = dataset.manifest["label"], dataset.task
    is_table = any(feature["type"] in ("number", "category") for feature in dataset.features)
    if is_table and task.has_classes and normal_form(label or "") in map(normal_form, task.names):
        raise InputError(
            f"{label!r} is both the label's column and one of its classes, so the header may be a "
            "person's row. Add a header, or rename that column."
        )


class Terms(NamedTuple):
    """The arguments of `Gate.offer_statistics`."""

    terms: Callable[[np.ndarray], list[np.ndarray]]
    people: int
    people_by_cell: np.ndarray | None


class Agreement:
    """Answers the requests of one agreement, for a run with these `options`.

    For a private run it tells only names, since all else must come out of the run's budget. A site
    that `is_held_out` is only scored, on all its rows.
    """

    def __init__(self, file: SiteFile, options: dict[str, Any], is_held_out: bool = False) -> None:
        self._file, self.options, self._is_held_out = file, options, is_held_out
        self._is_private = parse_training_options(options).train.private
        self._measurer: _Measurer | None = None

    def describe(self) -> dict[str, Any]:
        return _description(self._file, self._is_private)

    def fit(self, schema: tuple[Any, ...]) -> None:
        """Raises `Misfit` unless the site can train under this schema. It tells nothing else."""
        rows = self._rows(Schema(*schema))
        if not self._is_private:
            rows.parties()

    def measure(self, schema: tuple[Any, ...], secret: bytes) -> dict[str, Any]:
        measurer = self._under(schema)
        told: dict[str, Any] = {"fingerprint": measurer.rows.fingerprint(secret)}
        if not self._is_private:
            told |= {"parties": measurer.rows.parties(), "categories": measurer.categories()}
        return told

    def outline(self, least: int) -> outlines.Outline | None:
        """Outlines the numbers that `measure` has read, if enough people are behind them."""
        if self._is_private or not self._measurer:
            return None
        return self._measurer.outline(least)

    def compare(self, site: str, body: dict[str, Any]) -> list[str]:
        """Names the columns of numbers in which this site conflicts with the others' outlines."""
        if self._is_private:
            raise Refusal("it was asked for exact statistics in a private run")
        if not (own := self._under(body["schema"]).outline(least=1)):
            return []
        told = {column for other in body["outlines"].values() for column in other["sizes"]}
        pooled = {
            column: [band * body["sizes"][column] / bands[1] for band in bands]
            for column, bands in own["sizes"].items()
            if column in body["sizes"] and column not in told
        }
        together: outlines.Outline = {"sizes": pooled, "values": {}, "missing": {}}
        known = set(conflicts.conflicts(body["outlines"]))
        found = conflicts.conflicts({**body["outlines"], _ALL_SITES: together, site: own})
        for conflict in (found := [conflict for conflict in found if conflict not in known]):
            _log.warning("%s", conflict)
        return sorted({conflict.column for conflict in found})

    def terms(self, body: dict[str, Any]) -> Terms:
        if self._is_private or self._is_held_out:
            raise Refusal("it was asked for exact statistics in a private run, or while held out")
        measurer = self._under(body["schema"])
        if body["of"] == "bins":
            return measurer.filled_bins(body["asked"], body["shift"])
        return measurer.filled_cells(body["keys"], body["categories"])

    def _rows(self, schema: Schema) -> SiteRows:
        rows = self._file.under(schema)
        return HeldOutRows.of(rows) if self._is_held_out else rows

    def _under(self, sent: tuple[Any, ...]) -> "_Measurer":
        """Allows one schema, since the answers under two could differ by a few people."""
        schema = Schema(*sent)
        self._measurer = self._measurer or _Measurer(self._rows(schema))
        if self._measurer.rows.schema != schema:
            raise Refusal("it was asked to measure its rows under a second schema")
        return self._measurer


def _description(file: SiteFile, private: bool) -> dict[str, Any]:
    """Returns the file's columns and task, from which the coordinator makes the schema."""
    dataset, task = file.dataset, file.dataset.task
    names = task.target_names
    if task.outputs_may_differ:
        people = file.people_by_output()
        names = [name for name in names if people.get(name, 0) >= MIN_PEOPLE]
    features = [{k: feature[k] for k in DESCRIBED if k in feature} for feature in dataset.features]
    empty = [] if private else _nearly_empty(dataset)
    return {
        "task": task.kind,
        "outputs": names,
        "size": 0 if private else dataset.manifest["examples"].bit_length(),  # only to break ties
        "label": dataset.manifest["label"],
        "decimal_commas": dataset.manifest["decimal_commas"],
        # The kind of such a column would tell of the few cells that it has.
        "features": [
            {"column": feature["column"], "input": feature["input"], "type": "category"}
            if feature["column"] in empty and feature["type"] != "text"
            else feature
            for feature in features
        ],
        "empty": empty,
        "long_texts": [] if private else _common_lengths(dataset),
        "split": dataset.split_id,
        "giveaways": dataset.manifest["giveaways"],
        "may_differ": [*dataset.manifest["options"]["may_differ"]],
    }


def _common_lengths(dataset: Dataset) -> list[str]:
    """Lists the limits on words that a twentieth of the texts exceed, and so many people's."""
    people = sum(sum(client["people"].values()) for client in dataset.clients)
    shares = dataset.manifest.get("long_texts", {}).items()
    return [limit for limit, share in shares if share >= max(0.05, MIN_PEOPLE / people)]


def _nearly_empty(dataset: Dataset) -> list[str]:
    """Lists the columns that fewer than five people have filled in."""
    if not (flat := [feature for feature in dataset.features if "shape" not in feature]):
        return []
    examples = dataset.read(*dataset.numbers("anchor", "train"))

    def people_with(column: np.ndarray) -> int:
        is_filled = ~np.isnan(column) if column.dtype.kind == "f" else column != ""
        return len(np.unique(examples.people[is_filled]))

    return [f["column"] for f in flat if people_with(examples.inputs[f["input"]]) < MIN_PEOPLE]


class _Measurer:
    """Measures a site's screened training rows. `pooling.py` asks for each of the sums."""

    def __init__(self, rows: SiteRows) -> None:
        self.rows = rows

    def categories(self) -> dict[str, list[str]]:
        """Lists the categories that five people or more have, by input, in alphabetical order."""
        named = {}
        for name in self._inputs("category"):
            found = self._lowered(name).dictionary_encode()
            values = found.dictionary.to_pylist()
            people = cells.tally(found.indices.to_numpy(), self._people, len(values)).people
            commonest = np.argsort(-people, kind="stable")[:_MAX_CATEGORIES]
            common = (values[index] for index in commonest if people[index] >= MIN_PEOPLE)
            named[name] = sorted({*common} - {"", RARE})
        return named

    def outline(self, least: int) -> outlines.Outline | None:
        """Outlines the columns of numbers, with one row for each person."""
        rows = np.unique(self._people, return_index=True)[1]
        if len(rows) < max(4 * least, outlines.MIN_ROWS):
            return None
        rows, schema = rows[:: len(rows) // outlines.ENOUGH_ROWS + 1], self.rows.schema
        inputs, task = self._examples.inputs, self.rows.dataset.task
        numbers = {
            f["column"]: inputs[f["input"]] for f in schema.features if kind_of(f) == "number"
        }
        if task.has_quantities:
            numbers |= zip(schema.outputs, self._examples.labels.T, strict=True)
        matrix = np.reshape([cells[rows] for cells in numbers.values()], (len(numbers), len(rows)))
        return outlines.outline_of(list(numbers), matrix.T, {}, least)

    def filled_bins(self, asked: np.ndarray, shift: int) -> Terms:
        """Gives a 1 for each bin in `asked` that has people here. See `pooling._shared_bins`."""
        held = [
            (column << cells.KEY_BITS | groups["key"].astype(int)) >> shift
            for column, groups in enumerate(self._groups)
        ]
        is_held = np.isin(asked, np.concatenate(held))

        def terms(is_rare: np.ndarray) -> list[np.ndarray]:
            return [(is_held & ~is_rare).astype(np.int64)]

        return Terms(terms, self._headcount, MIN_PEOPLE * is_held)

    def filled_cells(self, keys: list[np.ndarray], categories: dict[str, list[str]]) -> Terms:
        """Gives the rows and the moments in each cell, in the order of `pooling._summed_cells`, and
        the count of rows that are left out."""
        columns = [*map(self._number_cells, self._numbers, self._groups, keys)]
        columns += [self._category_cells(name, names) for name, names in categories.items()]
        if self.rows.dataset.task.has_classes:
            classes = len(self.rows.schema.outputs)
            columns.append(cells.tally(self._examples.labels, self._people, classes))
        ends = np.cumsum([len(column.rows) for column in columns])

        def terms(is_rare: np.ndarray) -> list[np.ndarray]:
            pairs = zip(columns, np.split(is_rare, ends[:-1]), strict=True)
            kept = [column.without(marks, len(self._people)) for column, marks in pairs]
            sums = [column.rows[:, None] * column.moments for column in kept[: len(keys)]]
            rows = np.concatenate([column.rows for column in kept])
            left_out = np.array([self.rows.count_left_out()], np.int64)
            return [rows, np.concatenate([np.zeros((0, 2)), *sums]), left_out]

        people = np.concatenate([column.people for column in columns])
        return Terms(terms, self._headcount, people * (people >= MIN_PEOPLE))

    def _number_cells(
        self, values: np.ndarray, groups: np.ndarray, keys: np.ndarray
    ) -> cells.Cells:
        is_missing = np.isnan(values)
        missing = cells.tally(np.zeros(is_missing.sum(), int), self._people[is_missing], 1)
        pairs = zip(missing, cells.in_bins(groups, keys), strict=True)
        return cells.Cells(*map(np.concatenate, pairs))

    def _category_cells(self, name: str, names: list[str]) -> cells.Cells:
        known = pa.array(["", *names], pa.string())
        codes = pc.index_in(self._lowered(name), known).fill_null(len(known))
        return cells.tally(codes.to_numpy(), self._people, len(known) + 1)

    def _lowered(self, name: str) -> pa.Array:
        return pc.ascii_lower(pa.array(self._examples.inputs[name], pa.string()))

    def _inputs(self, kind: str) -> list[str]:
        return [
            feature["input"] for feature in self.rows.schema.features if feature["type"] == kind
        ]

    @functools.cached_property
    def _examples(self) -> Examples:
        return self.rows.read_party(self.rows.main_role, "main")

    @functools.cached_property
    def _people(self) -> np.ndarray:
        return np.unique(self._examples.people, return_inverse=True)[1]

    @property
    def _headcount(self) -> int:
        return int(self._people.max()) + 1

    @functools.cached_property
    def _numbers(self) -> list[np.ndarray]:
        """The columns of numbers, those that sum up an array's channels, and the targets."""
        inputs, first = self._examples.inputs, self.rows.schema.features[0]
        summaries = channels.summaries(first, inputs[first["input"]]).values()
        targets = self._examples.labels.T if self.rows.dataset.task.target_columns else ()
        return [*(inputs[name] for name in self._inputs("number")), *summaries, *targets]

    @functools.cached_property
    def _groups(self) -> list[np.ndarray]:
        return [cells.grouped(values, self._people) for values in self._numbers]
