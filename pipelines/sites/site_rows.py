"""Reads a site's file: what the site reports about it, and its rows under the agreed schema."""

import dataclasses
import hmac
import logging
import shutil
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES, Dataset, Examples
from pipelines.data.inputs import open_inputs
from pipelines.data.job.chain import STEPS, Job
from pipelines.data.job.draft import new_draft, replace_dataset
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import canonical
from pipelines.data.schema import statistics
from pipelines.data.schema.parsers import normal_form
from pipelines.data.schema.statistics import Feature

MIN_ROWS = 5  # a site reports no client, class, category or statistic with fewer rows behind it
_KIND_OPTIONS = {"category": "categorical", "number": "numeric", "date": "dates"}
_DESCRIBED = ("column", "input", "type", "shape", "date_order", "percent")
_log = logging.getLogger("fedweave")


class Schema(NamedTuple):
    """What a federation's sites have agreed to read."""

    task: str
    outputs: list[str]  # the names of the classes or targets
    features: list[Feature]  # without statistics


class Misfit(InputError):
    """A site's file does not fit the schema. The message names columns, and never a cell."""


def kind_of(feature: Feature) -> str:
    """Names a column's kind, which all sites must share."""
    if "shape" in feature:
        return f"image of {'x'.join(map(str, feature['shape']))}"
    return "date" if "date_order" in feature else feature["type"]


class SiteFile:
    """Partitions one file under `folder`. Without a client column its one client is `site`."""

    def __init__(
        self, site: str, input: str | PathLike[str], options: PartitionOptions, folder: Path
    ) -> None:
        self._site, self._input, self._folder = site, input, folder
        self._options = dataclasses.replace(options, server_share=0.0, anchors=0)
        self._datasets: dict[PartitionOptions, Dataset] = {}
        self.dataset = self._partition(self._options)

    def describe(self) -> dict[str, Any]:
        """Returns the file's columns and task, from which the coordinator makes the schema."""
        dataset, task = self.dataset, self.dataset.task
        names = task.target_columns or task.names
        if task.outputs_may_differ:
            parts = range(len(dataset.clients))
            labels = np.concatenate([dataset.read(*parts, share=share).labels for share in SHARES])
            is_flat = labels.ndim == 1
            counts = np.bincount(labels, minlength=len(names)) if is_flat else (labels == 1).sum(0)
            names = [name for name, count in zip(names, counts, strict=True) if count >= MIN_ROWS]
        return {
            "task": task.kind,
            "outputs": names,
            "rows": dataset.manifest["examples"],
            "label": dataset.manifest["label"],
            "decimal_commas": dataset.manifest["decimal_commas"],
            "features": [
                {k: feature[k] for k in _DESCRIBED if k in feature} for feature in dataset.features
            ],
            "empty": [
                feature["column"]
                for feature in dataset.features
                if feature.get("missing_share") == 1
            ],
        }

    def under(self, schema: Schema) -> "SiteRows":
        """Reads the file as `schema` says, or raises `Misfit`."""
        local = {canonical(feature["column"]): feature for feature in self.dataset.features}
        if lacking := [f["column"] for f in schema.features if canonical(f["column"]) not in local]:
            raise Misfit(f"it lacks the column {', '.join(map(repr, lacking[:10]))}")
        changes: dict[str, Any] = {}
        wanted = [f"the task {schema.task}"] * (schema.task != self.dataset.task.kind)
        for feature in schema.features:
            here = local[canonical(feature["column"])]
            if (kind := kind_of(feature)) != kind_of(here):
                wanted.append(f"{here['column']!r} as {kind}, not {kind_of(here)}")
                if not {kind, kind_of(here)} <= _KIND_OPTIONS.keys():
                    raise Misfit(f"the others have {wanted[-1]}")
                flag = _KIND_OPTIONS[kind]
                changes[flag] = (*changes.get(flag, getattr(self._options, flag)), here["column"])
        if not wanted:
            return SiteRows(self.dataset, schema)
        try:
            options = dataclasses.replace(self._options, task=schema.task, **changes)
            return SiteRows(self._partition(options), schema)
        except InputError as error:
            _log.warning("%s", error)  # it may quote a cell, so it stays here
            raise Misfit(f"its file can't be read with {'; '.join(wanted)}") from None

    def _partition(self, options: PartitionOptions) -> Dataset:
        if options not in self._datasets:
            path, new = self._folder / str(len(self._datasets)), self._folder / "new"
            shutil.rmtree(new, ignore_errors=True)
            with new_draft(new) as draft:
                inputs = dataclasses.replace(open_inputs(self._input, options), site=self._site)
                job, results = Job(inputs, draft, options), list[Any]()
                for step in STEPS:  # one file on one machine needs no Beam
                    results = [task() for task in step(job, results)]
            if not replace_dataset(path, Dataset(new)) and not self._datasets:
                for outdated in {*self._folder.iterdir()} - {path}:  # the file has changed
                    shutil.rmtree(outdated)
            self._datasets[options] = Dataset(path)
        return self._datasets[options]


class SiteRows:
    """A site's rows with the schema's columns and outputs. Rows of other classes are left out."""

    def __init__(self, dataset: Dataset, schema: Schema) -> None:
        self.dataset, self._schema = dataset, schema
        self._task = task = dataset.task
        local = {canonical(feature["column"]): feature["input"] for feature in dataset.features}
        self._sources = {
            feature["input"]: local[canonical(feature["column"])] for feature in schema.features
        }
        spell: Callable[[str], str] = normal_form if task.has_classes else canonical
        here = [*map(spell, task.target_columns or task.names)]
        agreed = [*map(spell, schema.outputs)]
        if task.target_columns and not task.outputs_may_differ and not set(agreed) <= set(here):
            raise Misfit(f"the others predict {', '.join(map(repr, schema.outputs))}")
        self._classes = np.array([agreed.index(n) if n in agreed else -1 for n in here], np.int32)
        self._targets = [here.index(name) if name in here else -1 for name in agreed]

    def read(self, part: int, share: str) -> Examples:
        """Reads a share of one client, with the schema's input names and order of outputs."""
        inputs, labels, rows = self.dataset.read(part, share=share)
        kept = np.ones(len(rows), bool)
        if self._task.has_classes:
            labels = self._classes[labels]
            kept = labels >= 0
        elif self._task.target_columns:  # a target that it lacks is unknown
            labels = np.pad(labels, [(0, 0), (0, 1)], constant_values=np.nan)[:, self._targets]
        renamed = {name: inputs[source][kept] for name, source in self._sources.items()}
        return Examples(renamed, labels[kept], rows[kept])

    def read_reported(self, part: int, share: str) -> Examples:
        """Reads a share as `read` does, unless it is too small to have been reported."""
        if not _reported(len((examples := self.read(part, share)).rows)):
            raise Misfit(f"it was asked about fewer than {MIN_ROWS} rows")
        return examples

    def fingerprint(self, secret: bytes) -> str:
        """Hashes the rows with the site's `secret`, without which nobody can test a guess."""
        return hmac.new(secret, self.dataset.manifest["fingerprint"].encode(), "sha256").hexdigest()

    def measure(self) -> dict[str, Any]:
        """Returns the site's clients, and its statistics of the columns and the targets."""
        clients, fitting, labels, left_out = [], [], [], 0
        for part, client in enumerate(self.dataset.clients):
            by_share = {share: self.read(part, share) for share in SHARES}
            sizes = {share: _reported(len(rows.rows)) for share, rows in by_share.items()}
            left_out += sum(client["shares"].values()) - sum(sizes.values()) * bool(sizes["main"])
            if sizes["main"]:
                clients.append({"id": client["id"], "role": client["role"], "shares": sizes})
            if sizes["main"] and client["role"] == "train":
                fitting.append(by_share["main"])
                labels += [by_share["main"].labels, by_share["validation"].labels]
        if not fitting:
            raise Misfit(f"none of its clients has {MIN_ROWS} rows to train on")
        if left_out:
            _log.warning(
                "This site leaves out %s of its rows, whose class, client or share has fewer "
                "than %d.",
                f"{left_out:,}",
                MIN_ROWS,
            )
        flat = [name for name, cells in fitting[0].inputs.items() if cells.ndim == 1]
        table = pa.table({n: np.concatenate([rows.inputs[n] for rows in fitting]) for n in flat})
        answer = {
            "clients": clients,
            "columns": [
                None if "shape" in feature else statistics.measure(table, feature, MIN_ROWS)
                for feature in self._schema.features
            ],
            "label_counts": [sum(map(len, labels))],
        }
        if self._task.has_classes:
            counts = np.bincount(np.concatenate(labels), minlength=len(self._schema.outputs))
            answer["label_counts"] = [*map(_reported, counts.tolist())]
        elif self._task.target_columns:
            columns = np.concatenate([rows.labels for rows in fitting]).T.astype(float)
            answer["targets"] = [_moments(column[~np.isnan(column)]) for column in columns]
        return answer


def _reported(count: int) -> int:
    return count if count >= MIN_ROWS else 0


def _moments(values: np.ndarray) -> list[float]:
    """Returns the count, the mean and the variance."""
    if not _reported(len(values)):
        return [0.0, 0.0, 0.0]
    return [float(len(values)), float(values.mean()), float(values.var())]
