"""Fits the agreed features from masked sums over the sites. `measuring.py` is a site's side."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.people import MIN_PEOPLE
from keras_models.tasks.registry import task_class
from pipelines.data.labels import plain_label
from pipelines.data.schema import channels, statistics
from pipelines.data.schema.statistics import Feature
from pipelines.sites import cells
from pipelines.sites.site_rows import Schema
from tff_algos.runtime.backends.sites.summing import Sites, sum_at_sites

Reports = dict[str, dict[str, Any]]  # by site: its answers to `describe` and to `measure`
_COARSE_BITS = 5  # a coarse bin has 32 bins, which span eight doublings
_SPARE_KEY = statistics.keys_of(np.ones(1))


class Statistics(NamedTuple):
    """What an agreed dataset knows of the sites' training rows."""

    features: list[Feature]
    label_counts: list[int]
    targets: np.ndarray  # two rows that have the mean and the variance of each target
    rare_rows: int | None  # whose class or label is left out for being rare at their site


def pooled_statistics(sites: Sites, schema: Schema, reports: Reports) -> Statistics:
    """Asks the sites for three sums: two to find the bins that they fill, and one of the cells."""
    task = task_class(schema.task)
    numbers = [feature["input"] for feature in schema.features if feature["type"] == "number"]
    numbers += channels.summary_names(schema.features[0])
    targets = len(schema.outputs) * (task.has_labels and not (task.has_classes or task.has_masks))
    guesses = {
        name: _guessed_counts(reports, (report["categories"][name] for report in reports.values()))
        for name in (f["input"] for f in schema.features if f["type"] == "category")
    }
    categories = {name: sorted(guessed) for name, guessed in guesses.items()}
    keys = _shared_bins(sites, schema, len(numbers) + targets)
    columns, counts, rare_rows = _summed_cells(sites, schema, keys, categories)

    pieces: dict[str, Any] = dict(zip(numbers, columns, strict=False))
    for (name, names), (missing, *named, others) in zip(categories.items(), counts, strict=False):
        by_name = {
            key: count or guesses[name][key] for key, count in zip(names, named, strict=True)
        }
        pieces[name] = sum(by_name.values()) + others, missing, {"": missing, **by_name}
    for feature in schema.features:
        if feature["type"] == "text":
            pieces[feature["input"]] = any(
                feature["column"] not in report["empty"] for report in reports.values()
            )
    features = [
        feature if "shape" in feature else statistics.fitted(feature, [pieces[feature["input"]]])
        for feature in schema.features
    ]
    if features[0]["type"] == channels.ARRAY:
        features[0] = channels.fitted(features[0], [pieces])
    if not any(map(statistics.is_informative, features)):
        raise InputError("The sites have no column to learn from. Name any text with --text COL.")
    label_counts = [sum(map(_training_rows, reports.values()))]
    if task.has_classes:
        guessed = _guessed_counts(
            reports, (map(plain_label, r["outputs"]) for r in reports.values())
        )
        pairs = zip(schema.outputs, counts[-1], strict=True)
        label_counts = [count or guessed[plain_label(name)] for name, count in pairs]
    moments = [statistics.mean_and_deviation(bins) for bins, _ in columns[len(numbers) :]]
    mean, deviation = np.reshape(moments, (-1, 2)).T
    moments_as_rows = np.stack([mean - deviation, mean + deviation])
    return Statistics(features, label_counts, moments_as_rows, rare_rows)


def _shared_bins(sites: Sites, schema: Schema, columns: int) -> list[np.ndarray]:
    """Returns the keys of the bins that the sites fill, for each column of numbers.

    A bin is named by its column's number and then its key. Most are empty, so the sites first say
    which coarse bins they fill.
    """
    if not columns:
        return []

    def filled(asked: np.ndarray, shift: int) -> np.ndarray:
        body = {"asked": asked.astype(np.int32), "shift": shift}
        (holders,) = _sum(sites, "bins", schema, body, [np.zeros(len(asked), np.int64)])
        return asked[holders > 0]

    coarse = filled(np.arange(columns << (cells.KEY_BITS - _COARSE_BITS)), _COARSE_BITS)
    inside = np.ravel(coarse[:, None] << _COARSE_BITS | np.arange(2**_COARSE_BITS))
    column, keys = np.divmod(filled(inside, 0) if len(inside) else inside, 2**cells.KEY_BITS)
    by_column = np.split(keys, np.searchsorted(column, np.arange(1, columns)))
    # Sites that hide their terms may share no bin. They then all use one spare bin.
    return [np.array(held if held.any() else [*held, *_SPARE_KEY], np.uint16) for held in by_column]


def _summed_cells(
    sites: Sites, schema: Schema, keys: list[np.ndarray], categories: dict[str, list[str]]
) -> tuple[list[tuple[np.ndarray, int]], list[list[int]], int | None]:
    """Returns each column of numbers as `statistics.measure` would, the other columns' counts, and
    the number of rows that the sites leave out.

    A column of numbers has the cells (missing, *bins), and one of categories (missing, *names,
    others). The classes come last.
    """
    with_moments = [1 + len(found) for found in keys]
    sizes = [*with_moments, *(len(names) + 2 for names in categories.values())]
    sizes += [len(schema.outputs)] * task_class(schema.task).has_classes
    if not sizes:
        return [], [], None
    like = [np.zeros(sum(sizes), np.int64), np.zeros((sum(with_moments), 2)), np.zeros(1, np.int64)]
    body = {"keys": keys, "categories": categories}
    *totals, (left_out,) = _sum(sites, "cells", schema, body, like)
    rows, sums = (np.split(total, np.cumsum(sizes)[:-1]) for total in totals)
    columns = [
        (cells.from_sums(found, counts[1:], moments[1:]), int(counts[0]))
        for found, counts, moments in zip(keys, rows, sums, strict=False)
    ]
    return columns, [counts.tolist() for counts in rows[len(keys) :]], int(left_out)


def _sum(
    sites: Sites, of: str, schema: Schema, body: dict[str, Any], like: list[np.ndarray]
) -> list[np.ndarray]:
    totals, included = sum_at_sites(
        sites, "statistics", {"of": of, "schema": tuple(schema), **body}, like
    )
    if not included:
        raise InputError(
            "The sites' statistics are withheld, since too few sites are left to hide each one's "
            "term. Add a site."
        )
    return totals


def _guessed_counts(reports: Reports, named: Iterable[Iterable[str]]) -> collections.Counter[str]:
    """Spreads each site's rows evenly over the classes or the categories that it has `named`.

    This stands in for the count of one that only a site with `--require_secure_sum` has.
    """
    counts = collections.Counter[str]()
    for report, names in zip(reports.values(), map(list, named), strict=True):
        counts.update(
            {name: max(_training_rows(report) // len(names), MIN_PEOPLE) for name in names}
        )
    return counts


def _training_rows(report: dict[str, Any]) -> int:
    return sum(party["shares"]["main"] for party in report["parties"] if party["role"] == "train")
