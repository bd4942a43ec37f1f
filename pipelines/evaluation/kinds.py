"""Which clients a routed run sent to each expert, and what sets those clients apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_models.preprocessing.encoders import is_table, table_values
from pipelines.evaluation.protocols import Evaluator
from pipelines.evaluation.scores import Scores
from tff_algos.analytics.columns import build_column_sums

_MAX_CLIENTS = 200  # of one kind, that are asked for their sums
_MAX_TRAITS = 3
_LEAST_DIFFERENCE = 0.3  # standard deviations of a row's value
Trait = dict[str, Any]


def describe_kinds(
    evaluator: Evaluator, by_protocol: Mapping[str, Scores], *, may_ask: bool
) -> list[dict[str, Any]]:
    """Returns `kinds` of docs/formats.md. A client's expert is the one that got most of its rows.

    Its `traits` come from the training rows, if they are a table's and the server `may_ask`.
    """
    routes = {
        id: int(np.argmax(rows))
        for scores in by_protocol.values()
        for id, rows in scores.get("rows_by_expert", {}).items()
    }
    members = {expert: list[str]() for expert in sorted({*routes.values()})}
    for id, expert in routes.items():
        members[expert].append(id)
    encoder = evaluator.server.encoder
    has_columns = is_table(encoder.features) and not encoder.frozen
    traits = _traits(evaluator, members) if may_ask and has_columns else {}
    return [
        {"expert": expert, "clients": ids, "traits": traits.get(expert)}
        for expert, ids in members.items()
    ]


def _traits(evaluator: Evaluator, members: Mapping[int, list[str]]) -> dict[int, list[Trait]]:
    """Compares each kind's training rows with those of all other kinds."""
    dataset, encoder = evaluator.server.dataset, evaluator.server.encoder
    training = dataset.ids(("anchor", "train"), "main")
    numbers = {
        expert: found[:_MAX_CLIENTS]
        for expert, ids in members.items()
        if (found := [training[id] for id in ids if id in training])
    }
    if len(numbers) < 2:
        return {}
    traits = {expert: list[Trait]() for expert in numbers}
    if dataset.task.has_classes:
        counts = np.array(
            [np.sum([dataset.clients[n]["label_counts"] for n in ns], 0) for ns in numbers.values()]
        )
        names = [{"column": None, "value": name} for name in dataset.classes]
        _add_traits(traits, names, counts, counts.sum(axis=1))
    query = build_column_sums(evaluator.predictor.rows_spec)
    totals = [query((), [*evaluator.rows_of(ns).values()]) for ns in numbers.values()]
    sums, rows = (np.array([total[key] for total in totals]) for key in ("sums", "rows"))
    _add_traits(traits, _columns(encoder.features), sums, rows)
    return {
        expert: sorted(found, key=lambda trait: -trait["distance"])[:_MAX_TRAITS]
        for expert, found in traits.items()
    }


def _columns(features: list[dict[str, Any]]) -> list[Trait]:
    """Names each encoded value. A number has the `scaling` that standardised it."""
    by_name = {feature["column"]: feature for feature in features}
    return [
        {"column": column, "value": part[1] if part[0] == "equals" else ""}
        if part[0] in ("equals", "missing")
        else {"column": column, "scaling": (by_name[column]["mean"], by_name[column]["scale"])}
        for column, part in table_values(features)
    ]


def _add_traits(
    traits: dict[int, list[Trait]], names: list[Trait], sums: np.ndarray, rows: np.ndarray
) -> None:
    """Adds the values whose mean differs much from the other kinds'. `sums` has a row a kind."""
    here = sums / rows[:, None]
    elsewhere = (sums.sum(axis=0) - sums) / (rows.sum() - rows)[:, None]
    is_number = np.array(["scaling" in name for name in names])
    shares = np.clip(sums.sum(axis=0) / rows.sum(), 0.01, 0.99)
    distances = np.abs(here - elsewhere) / np.where(is_number, 1, np.sqrt(shares * (1 - shares)))
    experts = [*traits]
    for kind, place in np.argwhere(distances >= _LEAST_DIFFERENCE):
        name = names[place]
        mean, scale = name.get("scaling", (0, 1))
        traits[experts[kind]].append(
            {
                "column": name["column"],
                "value": name.get("value"),
                "here": float(mean + scale * here[kind, place]),
                "elsewhere": float(mean + scale * elsewhere[kind, place]),
                "distance": float(distances[kind, place]),
            }
        )
