"""Chooses the columns, their kinds and the classes that all sites will read."""

import collections
from collections.abc import Callable
from typing import Any

from keras_models.base.errors import InputError
from keras_models.base.people import MIN_PEOPLE
from keras_models.tasks.registry import task_class
from pipelines.data.labels import plain_label, sorted_names
from pipelines.data.readers.source import canonical
from pipelines.data.schema.columns import years_ahead
from pipelines.sites.pooling import Reports
from pipelines.sites.site_rows import Schema, kind_of


def without_giveaways(described: Reports) -> Reports:
    """Takes from every site's offer the columns that give the label away at any of them."""
    names = {canonical(column) for report in described.values() for column in report["giveaways"]}
    return {
        site: report
        | {"features": [f for f in report["features"] if canonical(f["column"]) not in names]}
        for site, report in described.items()
    }


def chosen_schema(described: Reports) -> Schema:
    """Chooses the columns, their kinds and the task that most sites have."""
    columns = {
        site: {canonical(offer["column"]): offer for offer in report["features"]}
        for site, report in described.items()
    }

    def support(site: str) -> tuple[int, int, int]:
        """Counts the sites that have exactly this site's columns, and those with at least them."""
        same = sum(columns[site].keys() == other.keys() for other in columns.values())
        within = sum(columns[site].keys() <= other.keys() for other in columns.values())
        return same, within, described[site]["size"]

    model, features = max(columns, key=support), []
    for name, feature in columns[model].items():
        offers = [
            offered[name]
            for site, offered in columns.items()
            if name in offered and offered[name]["column"] not in described[site]["empty"]
        ]
        votes = collections.Counter(map(kind_of, offers or [feature]))
        kind = max(votes, key=lambda kind: (votes[kind], kind == "category"))  # it fits any cell
        alike = [offer for offer in offers or [feature] if kind_of(offer) == kind]
        if len({offer.get("percent") for offer in alike}) > 1:
            raise InputError(
                f"Some sites write {feature['column']!r} with % signs and some without, so their "
                "units may differ. Write it alike at all sites."
            )
        features.append({**alike[0], "column": feature["column"], "input": feature["input"]})
        if len({offer.get("date_order") for offer in alike}) > 1:
            features[-1]["date_order"] = "unknown"
        if kind == "date":
            features[-1]["years_ahead"] = years_ahead(feature["column"])
        if units := collections.Counter(offer["unit"] for offer in alike if "unit" in offer):
            features[-1]["unit"] = units.most_common(1)[0][0]
        if codes := sorted({code for offer in alike for code in offer.get("missing_values", ())}):
            features[-1]["missing_values"] = codes
    task = commonest(described, lambda report: report["task"])
    return with_outputs(Schema(task, [], features), described)


def with_outputs(schema: Schema, described: Reports) -> Schema:
    """Pools the sites' classes or labels, or else takes the targets that most sites have."""
    described = {
        site: report for site, report in described.items() if report["task"] == schema.task
    }
    task = task_class(schema.task)
    if not task.outputs_may_differ:
        return schema._replace(
            outputs=[*commonest(described, lambda report: tuple(report["outputs"]))]
        )
    reported = [name for report in described.values() for name in report["outputs"]]
    if task.has_masks:  # a class keeps its place, though a site leaves out one before it
        places = [(n, name) for r in described.values() for n, name in enumerate(r["outputs"])]
        reported = sorted(reported, key={name: n for n, name in sorted(places)}.__getitem__)
    if not task.has_classes:
        return schema._replace(outputs=[*{canonical(name): name for name in reported}.values()])
    shortest = {plain_label(name): name for name in sorted(reported, key=len, reverse=True)}
    if len(shortest) < 2:
        raise InputError(
            f"The sites have fewer than two classes with {MIN_PEOPLE} people at one site. "
            "Check --label at each."
        )
    return schema._replace(outputs=sorted_names(shortest.values()))


def commonest(described: Reports, key: Callable[[dict[str, Any]], Any]) -> Any:
    largest_first = sorted(described.values(), key=lambda report: -report["size"])
    return collections.Counter(map(key, largest_first)).most_common(1)[0][0]
