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
        columns = channels.summaries(feature, arrays_of(rows[feature["input"]], feature["shape"]))
        return {name: rarity.measure_numbers(cells, people) for name, cells in columns.items()}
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
        if feature["type"] == channels.ARRAY:
            fitted, rare = _fitted_channels(feature, pieces, crowd)
            fit.features.append(fitted)
            rare_numbers += [f"{feature['column']}[…, {channel}]" for channel in rare]
            continue
        if "shape" in feature:
            fit.features.append(feature)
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


def _fitted_channels(
    feature: Feature, pieces: list[dict[str, rarity.Piece]], crowd: Crowd | None
) -> tuple[Feature, list[int]]:
    """Also returns the channels that it leaves unused, since too few people differ in them."""
    plain = [{name: piece.statistics for name, piece in by_name.items()} for by_name in pieces]
    fitted, names = channels.fitted(feature, plain), channels.summary_names(feature)
    if not crowd or crowd.size < MIN_PEOPLE:
        return fitted, []
    are_few = [rarity.shows_few([by_name[name] for by_name in pieces]) for name in names]
    is_rare = np.reshape(are_few, [2, -1]).any(axis=0) & (np.array(fitted["scale"]) > 0)
    unused = {key: np.where(is_rare, 0, fitted[key]).tolist() for key in ("mean", "scale")}
    return fitted | unused, np.flatnonzero(is_rare).tolist()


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
