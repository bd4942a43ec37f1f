"""Fits the features of a new dataset to what the workers measured, and says what was too rare."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from keras_models.base.errors import first_few
from keras_models.base.people import MIN_PEOPLE
from pipelines.data.readers.source import arrays_of
from pipelines.data.schema import channels, rarity, statistics
from pipelines.data.schema.statistics import Feature

_log = logging.getLogger("fedweave")


class Crowd(NamedTuple):
    """The people in the rows that preprocessing is fit on."""

    size: int
    tail_rows: int  # the fewest rows that always belong to MIN_PEOPLE of them

    @classmethod
    def of(cls, people: np.ndarray) -> "Crowd":
        size = int(np.count_nonzero(np.bincount(people)))
        return cls(size, rarity.rows_of_enough_people(people))


class Fit(NamedTuple):
    features: list[Feature]
    notes: list[str]
    farthest: dict[str, float]  # outliers, by input name. No manifest may hold them


def is_fitted(feature: Feature) -> bool:
    """Images and series are scaled without statistics."""
    return "shape" not in feature or feature["type"] == channels.ARRAY


def measure(rows: pa.Table, feature: Feature, people: np.ndarray, has_group: bool) -> Any:
    """Measures one feature in one piece of the rows. `people` has each row's person."""
    if feature["type"] == channels.ARRAY:
        return channels.measure(feature, arrays_of(rows[feature["input"]], feature["shape"]))
    return rarity.measure(rows, feature, people, has_group) if is_fitted(feature) else None


def fit_features(
    features: list[Feature], measured: Iterable[Sequence[Any]], crowd: Crowd | None
) -> Fit:
    """Fits `features`. `measured` has the pieces of each, as `measure` returned them.

    A site has no `crowd`: its dataset never leaves it, and what is rare there may be common in its
    federation.
    """
    fit, rare_numbers = Fit([], [], {}), []
    for feature, pieces in zip(features, map(list, measured), strict=True):
        if "shape" in feature:
            fit.features.append(channels.fitted(feature, pieces) if is_fitted(feature) else feature)
            continue
        plain = [piece.statistics for piece in pieces]
        if not crowd or (crowd.size < MIN_PEOPLE and feature["type"] == "number"):
            fit.features.append(statistics.fitted(feature, plain, min_rows=2))
        else:
            fit.features.append(rarity.fitted(feature, pieces, crowd.tail_rows))
            rare_numbers += [feature["column"]] * rarity.is_too_rare(feature, pieces)
        if fit.features[-1].get("outliers"):
            fit.farthest[feature["input"]] = statistics.farthest_outlier(plain)
    if crowd:
        fit.notes.extend(_rarity_notes(fit.features, rare_numbers, crowd))
    return fit


def show_farthest(fit: Fit) -> None:
    """Quotes outliers to the user alone, who may know one for a code such as -999."""
    quoted = [
        f"{np.datetime64(int(value // 1), 'D') if 'date_order' in feature else f'{value:.7g}'} "
        f"in {feature['column']!r}"
        for feature in fit.features
        if (value := fit.farthest.get(feature["input"])) is not None
    ]
    if quoted:
        _log.warning("The farthest outliers are %s.", ", ".join(quoted[:5]))


def _rarity_notes(features: list[Feature], rare_numbers: list[str], crowd: Crowd) -> list[str]:
    notes = []
    if rare := [f["column"] for f in features if f.get("vocabulary") and f["unknown_share"]]:
        notes.append(
            f"Rare values of {first_few(rare)} count as unknown, since an export lists only those "
            f"that {MIN_PEOPLE} or more people have."
        )
    if rare_numbers:
        notes.append(
            f"The numbers in {first_few(rare_numbers)} are not used: fewer than {MIN_PEOPLE} "
            "people differ there, so an export's mean and scale would give their cells away."
        )
    if crowd.size < MIN_PEOPLE and any(feature.get("scale") for feature in features):
        notes.append(
            f"Warning: the training rows are of fewer than {MIN_PEOPLE} people, whom an export's "
            "means and scales describe."
        )
    return notes
