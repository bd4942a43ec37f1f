"""Asks sites to read their files as an export does, so that they can score it."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.registry import stored_task
from pipelines.data.dataset import SERVER_POOLS
from pipelines.data.options import PartitionOptions
from pipelines.data.schema.conflicts import conflicts
from pipelines.sites import agreement, comparing, site_dataset
from pipelines.sites.flare import connect_with_kit
from pipelines.sites.kits import Kit
from pipelines.sites.measuring import DESCRIBED
from pipelines.sites.pooling import Reports
from pipelines.sites.real_sites import RealSites
from pipelines.sites.site_rows import Schema
from pipelines.training.carrying import outline_of_model

_MODEL = "the model"


def sites_to_score(
    kit: Path,
    model: Mapping[str, Any],
    options: dict[str, Any],
    asked: Collection[str],
    trained: Collection[str],
) -> RealSites:
    """Returns the sites with one party each: all its rows, or else its test share if it `trained`.

    Args:
        kit: The coordinator's kit.
        model: The export's manifest, with the whole `features` and the constant guess's
            `label_counts`.
        options: The options of its run, to which the sites apply their policies.
        asked: The sites to score. By default all that are not revoked, and whose files fit.
        trained: The sites whose rows the model has learnt from.
    """
    purpose = f"scoring the model {model['model_id']}"
    held_out = [site for site in asked or Kit(kit, of_site=False).sites() if site not in trained]
    features = [{key: f[key] for key in DESCRIBED if key in f} for f in model["features"]]
    schema = Schema(model["task"]["kind"], stored_task(model).target_names, features)
    with (
        agreement.agreeing(kit, connect_with_kit, options, purpose, asked, held_out) as session,
        agreement.checking_reports(),
    ):
        session.spares_misfits = not asked
        described = session.ask_all("describe", None)
        body = {"schema": tuple(schema), "sites": len(described)}
        measured = session.ask_all("measure", body)
        reports = {site: described[site] | report for site, report in measured.items()}
        first = {
            site: report | {"parties": report["parties"][:1]} for site, report in reports.items()
        }
        parties = site_dataset.parties_of(first)
        left_out = [
            *site_dataset.refusing_sites(session.refusals),
            *site_dataset.unknown_classes(schema, reports),
        ]
        notes = _differences(model, schema, reports)
    if not any(party["shares"]["test"] or party["site"] in held_out for party in parties):
        raise InputError(
            "These sites have trained the model, and have no test rows to score it on."
        )
    manifest = {
        **{key: model[key] for key in ("task", "classes", "features", "label", "label_counts")},
        "schema": list(schema),
        "sites": {site: report["fingerprint"] for site, report in reports.items()},
        "splits": {site: report["split"] for site, report in reports.items()},
        "held_out_sites": held_out,
        "pools": {name: {"examples": 0, "parts": []} for name in (*SERVER_POOLS, "global_test")},
        "options": dataclasses.asdict(PartitionOptions(server_share=0)),
        "named_clients": True,
        "server_rows_from_clients": 0,
        "left_out": left_out,
        "notes": notes,
    }
    sites = RealSites(site_dataset.Roster(manifest, parties, kit / "datasets" / "scoring"))
    sites.purpose, sites.hides_nobody = purpose, True
    return sites


def _differences(model: Mapping[str, Any], schema: Schema, reports: Reports) -> list[str]:
    """Says where a site's columns seem to be written otherwise than those that the model knows."""
    own, label = outline_of_model(model, model["label"]), model["label"]
    own["values"].pop(label, None)  # a site need not have every class
    notes = []
    for site, outline in comparing.outlines_of(schema, reports, label).items():
        found = conflicts({_MODEL: own, site: outline}, comparing.exempt_columns(reports))
        notes += [f"{conflict} That may explain a poor score." for conflict in found]
    return notes
