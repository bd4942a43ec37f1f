"""Fits a private run's preprocessing: on `--server_data`, or by noisy sums that it pays for."""

import logging
import math
from typing import Any

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError
from keras_models.base.people import MIN_PEOPLE
from keras_models.tasks.base import Task
from pipelines.data.dataset import Dataset
from pipelines.data.schema import channels, statistics
from pipelines.data.schema.statistics import Feature
from pipelines.data.series import SERIES_KEYS
from pipelines.options.training import TrainOptions
from pipelines.privacy import scales
from pipelines.privacy.budget import delta_for, noise_of_whole_budget
from pipelines.privacy.statistics import CLASS, Holders, target_name
from pipelines.privacy.view import Known, PublicDatasetView, has_public_rows
from pipelines.runs.ledger import Account

# Each question's share of the budget. A share is one of 1 / noise², which adds up over sums.
_SHARES = {"size": 0.01, "labels": 0.005, "targets": 0.02, "numbers": 0.08, "names": 0.03}
_NAMES_SHARE_OF_DELTA = 0.01
_MIN_CLIENTS_IN_DEVIATIONS = 3  # with fewer, nothing would stand clear of the noise
_MAX_CATEGORIES = 200
_OUTLINE = (
    *("column", "input", "type", "shape", "bit_depth", "optional"),
    *("date_order", "years_ahead", "percent", "unit", "missing_values"),
    *SERIES_KEYS,
)
_NOT_RECORDED = {  # so an export warns of no drift from them
    "number": ("missing_share", "low", "high", "magnitude"),
    "category": ("missing_share", "unknown_share"),
}
_log = logging.getLogger("fedweave")


def outline_of(dataset: Dataset) -> Known:
    """Returns what is known before any client is asked. It suffices to check a run's options."""
    features = [_fitted(feature) for feature in dataset.features]
    account = Account(len(dataset.numbers("anchor", "train")))
    names = dataset.task.target_names
    task = _task_with(dataset.task, names, scales.unscaled(len(names)))
    return Known(features, task, account, has_public_rows(dataset))


def learn(dataset: Dataset, options: TrainOptions, flat: dict[str, Any], holders: Holders) -> Known:
    """Returns what a new run may know. `flat` has all its options, as far as they are settled."""
    known, names = outline_of(dataset), holders.outputs()
    if len(names) < 1 + (dataset.task.has_classes or dataset.task.has_masks):
        raise InputError(
            f"A private run lists only classes and labels that {MIN_PEOPLE} people or more have, "
            f"and {dataset.path} has too few of those. Check --label."
        )
    if left_out := len(dataset.task.target_names) - len(names):
        _log.warning(
            "%d of the classes or labels have fewer than %d people to train on. A private run "
            "leaves them out.",
            left_out,
            MIN_PEOPLE,
        )
    whole = noise_of_whole_budget(flat, known.account)
    asker = _Asker(dataset, options, holders, whole)
    if dataset.task.outputs_may_differ:
        known = known._replace(task={**known.task, "names": names})
    if known.uses_server_rows:
        known = _fitted_on_server_rows(PublicDatasetView(dataset, known))
    else:
        _say_unused_rows(dataset)
        task, label_counts = asker.outputs(names)
        account = known.account._replace(label_counts=label_counts)
        known = Known(asker.features(), task, account, uses_server_rows=False)
    account = known.account._replace(people=asker.people, statistics=asker.cost())
    return known._replace(account=account)


class _Asker:
    """Puts the questions, and adds up their cost. Which are put depends only on what is public."""

    def __init__(
        self, dataset: Dataset, options: TrainOptions, holders: Holders, whole: float
    ) -> None:
        self._dataset, self._holders, self._whole = dataset, holders, whole
        self._by_person, self._share, self._names_delta = options.protects_people, 0.0, 0.0
        self._members = len(dataset.numbers("anchor", "train"))
        self._noises = self._members if self._by_person else 1  # how many each total has
        self.people: list[int] | None = None
        if self._by_person:
            noise = self._noise_for("size")
            counts = holders.ask({"kind": "size", "noise": noise})
            # A count divides its client's update, so one that came out too low would blow that up.
            self.people = [max(int(count), math.ceil(noise)) for count in counts]
            self._members = sum(self.people)
        self._delta = delta_for(options, dataset, self._members)

    def cost(self) -> dict[str, float] | None:
        if not self._share:
            return None
        return {"noise": self._whole / math.sqrt(self._share), "delta": self._names_delta}

    def outputs(self, names: list[str]) -> tuple[dict[str, Any], list[int] | None]:
        """Returns the task's settings and, for classes, their counts."""
        task, every_name = self._dataset.task, self._dataset.task.target_names
        places = [*map({name: place for place, name in enumerate(every_name)}.__getitem__, names)]
        if task.has_classes:
            (counts,) = self._counts([CLASS], len(every_name))
            return task.fit(names, np.zeros(0)), counts[places].tolist()
        columns = [*map(target_name, places)] if task.target_columns else []
        found = scales.unscaled(len(names))
        if columns and task.outputs_may_differ:  # each target is a yes or a no
            counts = self._counts(columns, 2)
            found = found._replace(mean=counts[:, 1] / counts.sum(axis=1))
        elif columns:
            found = self._scales(columns, "targets")
            _say_drowned([*np.compress(found.is_drowned, names)])
        return _task_with(task, names, found), None

    def features(self) -> list[Feature]:
        features = self._dataset.features
        numbers, categories = (
            [feature["input"] for feature in features if feature["type"] == kind]
            for kind in ("number", "category")
        )
        found: dict[str, Feature] = {}
        summaries = channels.summary_names(features[0])
        scaled = self._scales([*numbers, *summaries], "numbers")
        for name, mean, scale, has_missing, is_drowned in zip(numbers, *scaled, strict=False):
            if not is_drowned:
                found[name] = {"mean": mean.item(), "scale": scale.item()}
                found[name]["flag_missing"] = bool(has_missing)
        for name, vocabulary in zip(categories, self._names(categories), strict=False):
            if vocabulary:
                found[name] = {"vocabulary": vocabulary}
        if summaries:
            found |= _channel_scaling(
                features[0], scales.Scales(*(s[len(numbers) :] for s in scaled))
            )
            numbers.append(features[0]["input"])
        lost = {*numbers, *categories} - found.keys()
        _say_drowned([feature["column"] for feature in features if feature["input"] in lost])
        return [_fitted(feature, **found.get(feature["input"], {})) for feature in features]

    def _counts(self, columns: list[str], values: int) -> np.ndarray:
        """Counts the members with each of the values from 0. Each count is raised by its noise, so
        counts that the noise drowns come out about equal."""
        if not self._is_worth_asking("labels", len(columns)):
            return np.ones((len(columns), values), int)
        deviation = self._deviation("labels", len(columns))
        counts = self._histograms(columns, np.arange(values), self._noise_for("labels"))
        return np.maximum(counts[:, :-1], 0) + math.ceil(deviation)

    def _scales(self, columns: list[str], purpose: str) -> scales.Scales:
        if not self._is_worth_asking(purpose, len(columns)):
            return scales.unscaled(len(columns))
        noise = self._noise_for(purpose)
        return scales.fit_scales(
            lambda grids, calls: self._histograms(columns, grids, noise * math.sqrt(calls)),
            self._members,
            self._deviation(purpose, len(columns)),
        )

    def _names(self, columns: list[str]) -> list[list[str]]:
        if not self._is_worth_asking("names", len(columns)):
            return []
        self._names_delta = _NAMES_SHARE_OF_DELTA * self._delta
        question = {"kind": "names", "columns": columns, "delta": self._names_delta}
        answers = self._holders.ask({**question, "noise": self._noise_for("names")})
        return [
            sorted({str(name) for names in by_holder for name in names})[:_MAX_CATEGORIES]
            for by_holder in zip(*answers, strict=True)
        ]

    def _histograms(self, columns: list[str], grids: np.ndarray, noise: float) -> np.ndarray:
        question = {"kind": "histograms", "columns": columns, "grids": grids, "noise": noise}
        return self._holders.add_up(question)

    def _is_worth_asking(self, purpose: str, columns: int) -> bool:
        """The number of clients is public, and that of people is not. A site that is one client
        would have to add its own noise, and so is never asked."""
        if self._by_person or not columns:
            return bool(columns)
        least = _MIN_CLIENTS_IN_DEVIATIONS * self._deviation(purpose, 1)
        return self._members >= least and not self._dataset.sites

    def _deviation(self, purpose: str, columns: int) -> float:
        return self._whole * math.sqrt(columns * self._noises / _SHARES[purpose])

    def _noise_for(self, purpose: str) -> float:
        """Charges that share of the budget, and returns the noise that it buys."""
        self._share += _SHARES[purpose]
        return self._whole / math.sqrt(_SHARES[purpose])


def _channel_scaling(feature: Feature, summaries: scales.Scales) -> dict[str, Feature]:
    """Returns an array's scaling by its input's name, or nothing if the noise hides it all. A
    summary that it hides counts as 0, and a channel without any keeps a scale of 1."""
    if summaries.is_drowned.all():
        return {}
    deviations = np.where(summaries.is_drowned, 0, summaries.scale)
    fit = channels.with_moments(feature, summaries.mean, deviations)
    return {feature["input"]: {"mean": fit["mean"], "scale": [s or 1.0 for s in fit["scale"]]}}


def _fitted(feature: Feature, **found: Any) -> Feature:
    """Returns a column's outline with what was `found`. By default a number is left as it is, and
    a category says only whether it is missing."""
    defaults: dict[str, Feature] = {
        "number": {"mean": 0.0, "scale": 1.0, "flag_missing": False},
        "category": {"vocabulary": [""]},
        channels.ARRAY: {"mean": 0.0, "scale": 1.0},
    }
    outline = {key: feature[key] for key in _OUTLINE if key in feature}
    unknown = dict.fromkeys(_NOT_RECORDED.get(feature["type"], ()))
    return {**outline, **defaults.get(feature["type"], {}), **unknown, **found}


def _task_with(task: Task, names: list[str], targets: scales.Scales) -> dict[str, Any]:
    """Fits the task to two rows that have the targets' mean and scale."""
    return task.fit(names, np.stack([targets.mean - targets.scale, targets.mean + targets.scale]))


def _fitted_on_server_rows(view: PublicDatasetView) -> Known:
    examples = view.read(*view.pools["pretrain"]["parts"])
    rows = pa.table({name: cells for name, cells in examples.inputs.items() if cells.ndim == 1})
    features = [
        statistics.fitted(feature, [statistics.measure(rows, feature)])
        if feature["type"] in _NOT_RECORDED
        else feature
        for feature in view.features
    ]
    if (first := features[0])["type"] == channels.ARRAY:
        features[0] = channels.fitted(
            first, [channels.measure(first, examples.inputs[first["input"]])]
        )
    task = view.task.fit(view.task.target_names, examples.labels)
    return view.known._replace(features=features, task=task)


def _say_unused_rows(dataset: Dataset) -> None:
    if any(dataset.pools[name]["examples"] for name in ("pretrain", "validation", "public")):
        _log.warning(
            "A private run does not use the rows that `partition` took for the server, since they "
            "are not public. Partition with --server_share 0 to leave them with the clients, or "
            "with --server_data FILE of public rows."
        )


def _say_drowned(columns: list[str]) -> None:
    if columns:
        more = f" and {len(columns) - 5:,} more" if len(columns) > 5 else ""
        _log.warning(
            "The privacy noise hides the values of %s%s. Such numbers are not scaled, and such "
            "categories are not told apart. Raise --epsilon, or pass public rows as --server_data.",
            ", ".join(repr(str(column)) for column in columns[:5]),
            more,
        )
