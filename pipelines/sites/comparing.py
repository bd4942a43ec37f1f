"""Compares the sites' columns before the first round, from what each may tell."""

from collections.abc import Mapping
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.registry import task_class
from pipelines.data.labels import plain_label
from pipelines.data.readers.source import canonical
from pipelines.data.schema.conflicts import Conflict, conflicts, described
from pipelines.data.schema.outlines import MOST_VALUES, Outline
from pipelines.data.schema.statistics import Feature
from pipelines.sites.pooling import Reports
from pipelines.sites.session import Session
from pipelines.sites.site_rows import Schema, kind_of


def outlines_of(schema: Schema, reports: Reports, label: str) -> dict[str, Outline]:
    """Joins each site's outline of its numbers, if it told one, with the names that it told."""
    columns = {feature["input"]: feature["column"] for feature in schema.features}
    outlines: dict[str, Outline] = {}
    for site, report in sorted(reports.items()):
        outline: Outline = report.get("outline") or {"sizes": {}, "values": {}, "missing": {}}
        named = {columns[name]: found for name, found in report.get("categories", {}).items()}
        if task_class(schema.task).has_classes:
            named[label] = list(map(plain_label, report["outputs"]))
        values = {name: found for name, found in named.items() if 0 < len(found) <= MOST_VALUES}
        empty = dict.fromkeys(report["empty"], 1.0)
        outlines[site] = {
            **outline,
            "values": outline["values"] | values,
            "missing": outline["missing"] | empty,
        }
    return outlines


def told_conflicts(schema: Schema, reports: Reports, label: str) -> list[Conflict]:
    found = conflicts(outlines_of(schema, reports, label), exempt_columns(reports))
    return found + [
        Conflict(site, feature["column"], "in another unit", f"it writes {unit}, not {usual}")
        for site, report in reports.items()
        for feature, offer in _offers(schema, report)
        if (unit := offer.get("unit")) not in (None, usual := feature.get("unit"))
    ]


def withheld_conflicts(
    session: Session, schema: Schema, reports: Reports, label: str, pooled: list[Feature]
) -> list[Conflict]:
    """Has each site that told no outline compare itself. It names only the columns that conflict.

    It gets the others' outlines, and for lack of those the usual sizes in the `pooled` features.
    """
    body = {
        "schema": tuple(schema),
        "outlines": outlines_of(schema, reports, label),
        "sizes": {f["column"]: f["magnitude"] for f in pooled if f.get("magnitude")},
    }
    silent = [site for site, report in reports.items() if not report["outline"]]
    answers = session.gather(dict.fromkeys(silent, lambda ask: ask("compare", body)))
    exempt = exempt_columns(reports)
    return [
        Conflict(site, str(column), "in another unit or coding", "its own output says more")
        for site, columns in answers.items()
        for column in columns
        if canonical(column) not in exempt
    ]


def unreadable_conflicts(schema: Schema, reports: Reports) -> list[Conflict]:
    """Takes the `reports` of sites that did not fit, and finds columns that are of another kind."""
    return [
        Conflict(
            site,
            feature["column"],
            "in another coding",
            f"its cells are not all of the others' kind, {kind_of(feature)}",
        )
        for site, report in reports.items()
        for feature, offer in _offers(schema, report)
        if "shape" not in feature and kind_of(offer) != kind_of(feature)
    ]


def require_none(session: Session, found: list[Conflict], label: str) -> None:
    """Stops the run at any conflict, after telling each site that is concerned."""
    if not found:
        return
    for site in dict.fromkeys(conflict.client for conflict in found):
        session.tell(site, "stopped", described([c for c in found if c.client == site], label))
    raise InputError(described(found, label))


def exempt_columns(reports: Reports) -> set[str]:
    return {canonical(column) for report in reports.values() for column in report["may_differ"]}


def _offers(schema: Schema, report: Mapping[str, Any]) -> list[tuple[Feature, Feature]]:
    """Pairs each agreed feature with the site's own reading, if it has cells there."""
    filled = (offer for offer in report["features"] if offer["column"] not in report["empty"])
    offers = {canonical(offer["column"]): offer for offer in filled}
    return [
        (f, offers[name]) for f in schema.features if (name := canonical(f["column"])) in offers
    ]
