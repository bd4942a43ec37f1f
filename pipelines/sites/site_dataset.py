"""The dataset that sites have agreed on: its parties, its manifest, and the server's own rows."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keras_models.base.errors import InputError, first_few
from keras_models.base.people import MIN_PEOPLE
from keras_models.tasks.registry import stored_task, task_class
from pipelines.data.dataset import (
    ROLES,
    ROW,
    SERVER_POOLS,
    SHARE,
    SHARES,
    Dataset,
    target_column,
)
from pipelines.data.inputs import open_inputs
from pipelines.data.labels import plain_label
from pipelines.data.options import PartitionOptions
from pipelines.data.parts import part_path
from pipelines.data.readers.source import LABEL, array_column, canonical
from pipelines.data.schema import texts
from pipelines.data.schema.conflicts import gap_notes
from pipelines.data.splitting.roles import anchor_count
from pipelines.sites import comparing
from pipelines.sites.pooling import Reports, Statistics
from pipelines.sites.schema_choice import commonest
from pipelines.sites.site_rows import KIND_OPTIONS, Misfit, Schema, SiteFile, kind_of

_SCRATCH = "scratch"
_ENDS = (0.4, 0.6)  # of the pretraining and the validation rows, as in `partition`


class Roster(Dataset):
    """A dataset of sites that is not stored. It has parties, and no rows."""

    def __init__(self, manifest: dict[str, Any], parties: list[dict[str, Any]], path: Path) -> None:
        self._describe(manifest)
        self.path, self.clients = path, parties


def _left_out(refusals: Mapping[str, str], schema: Schema, rare_rows: int | None) -> list[str]:
    """Says which sites and classes a model lacks. Its summary and its model card repeat that."""
    sentences = refusing_sites(dict(sorted(refusals.items())))
    task = task_class(schema.task)
    what = "class" if task.has_classes or task.has_masks else "label"
    rule = f"A {what} is left out at a site where fewer than {MIN_PEOPLE} people have it"
    if rare_rows:
        sentences.append(
            f"{rule}. That affects {rare_rows:,} rows in all. If no site has more, the model lacks "
            f"that {what} and never predicts it, and its scores don't count those rows."
        )
    elif rare_rows is None and task.outputs_may_differ:
        sentences.append(f"{rule}, so the model may lack a rare {what}.")
    return sentences


def refusing_sites(refusals: Mapping[str, str]) -> list[str]:
    return [f"The site {site} is left out: {why}." for site, why in refusals.items()]


def unknown_classes(schema: Schema, reports: Reports) -> Iterator[str]:
    """Says which rows of these sites are not scored, since the model could never be right."""
    known = set(map(plain_label, schema.outputs))
    for site, report in reports.items() if task_class(schema.task).has_classes else ():
        unknown = [name for name in report["outputs"] if plain_label(name) not in known]
        if (rows := int(report["parties"][0].get("unscored", 0))) or unknown:
            count = "some" if not rows else "a few" if rows < 0 else f"{rows:,}"
            named = f", such as {first_few(unknown)}" * bool(unknown)
            yield (
                f"The site {site} has {count} rows of classes that the model lacks{named}. Its "
                "scores don't count those, which the model gets wrong, and so are too high."
            )


def parties_of(reports: Reports) -> list[dict[str, Any]]:
    """Lists a party for each site and role, by id. A site's first party, which trains unless the
    site is held out, has its name. The clients inside a party stay unknown."""
    parties: list[dict[str, Any]] = [
        {
            "id": f"{site}/{party['role']}" if place else site,
            "role": ROLES[ROLES.index(party["role"])],
            "domain": None,
            "site": site,
            "examples": int(party["shares"]["main"] + party["shares"]["validation"]),
            "shares": {share: int(party["shares"][share]) for share in SHARES},
            "people": {share: int(party["people"][share]) for share in SHARES},
            "clients": int(party["clients"]),
        }
        for site, report in reports.items()
        for place, party in enumerate(report["parties"])
    ]
    parties.sort(key=lambda party: party["id"])
    # No site's label mix is known here, so the anchors are simply the largest.
    training = sorted((p for p in parties if p["role"] == "train"), key=lambda p: -p["examples"])
    for party in training[: anchor_count(len(training), PartitionOptions())]:
        party["role"] = "anchor"
    return parties


def manifest_of(
    schema: Schema,
    reports: Reports,
    parties: list[dict[str, Any]],
    pooled: Statistics,
    refusals: Mapping[str, str],
) -> dict[str, Any]:
    """Returns the dataset's manifest. `refusals` has the reason of each site that is not in it."""
    held_out = [site for site, report in reports.items() if report["parties"][0]["role"] != "train"]
    training = {site: report for site, report in reports.items() if site not in held_out}
    task = task_class(schema.task)
    settings = task.fit(schema.outputs, pooled.targets)
    anchors = [reports[party["site"]] for party in parties if party["role"] == "anchor"]
    return {
        "examples": sum(sum(party["shares"].values()) for party in parties),
        "unused_examples": 0,
        "rejects": 0,
        "lists_labels": False,  # each site knows that of its own file
        "inputs": [],
        "source": None,
        "named_clients": True,
        "server_rows_from_clients": 0,
        "label": commonest(training, lambda report: report["label"]),
        "task": settings,
        "classes": settings["names"],
        **({} if task.has_classes else {"strata": ["all"]}),
        "features": pooled.features,
        # Sites say only that many of their texts are so long.
        "long_texts": {
            limit: float(any(limit in report["long_texts"] for report in training.values()))
            for limit in map(str, texts.LIMITS)
        },
        "decimal_commas": any(report["decimal_commas"] for report in training.values()),
        "pools": {name: {"examples": 0, "parts": []} for name in (*SERVER_POOLS, "global_test")},
        "options": dataclasses.asdict(PartitionOptions(server_share=0)),
        "notes": _notes(schema, reports),
        "sites": {site: str(report["fingerprint"]) for site, report in reports.items()},
        "splits": {site: str(report["split"]) for site, report in reports.items()},
        "held_out_sites": held_out,
        "refusing_sites": sorted(refusals),
        "left_out": [
            *_left_out(refusals, schema, pooled.rare_rows),
            *unknown_classes(schema, {site: reports[site] for site in held_out}),
        ],
        "hidden_sites": [site for site, report in training.items() if report["hides_terms"]],
        "max_delta": min(filter(None, (r["max_delta"] for r in reports.values())), default=None),
        "schema": list(schema),
        "label_counts": pooled.label_counts,
        "anchors_hold_every_label": not task.has_classes
        or all(len(anchor["outputs"]) >= len(schema.outputs) for anchor in anchors),
    }


def _notes(schema: Schema, described: Reports) -> list[str]:
    """Says where a site's own reading differs from the federation's."""
    kinds = {canonical(feature["column"]): kind_of(feature) for feature in schema.features}
    label = commonest(described, lambda report: report["label"])
    notes = gap_notes(comparing.outlines_of(schema, described, label), label)
    classes = {site: set(map(plain_label, report["outputs"])) for site, report in described.items()}
    for site, report in described.items():
        if extra := [
            f["column"] for f in report["features"] if canonical(f["column"]) not in kinds
        ]:
            notes.append(f"Only some sites have {', '.join(extra[:10])}, so {site}'s is not used.")
        if given := report["giveaways"]:
            notes.append(f"No site uses {first_few(given)}, which give the label away at {site}.")
        notes += [
            f"{site} would read {feature['column']!r} as {kind_of(feature)}. All read it as {kind}."
            for feature in report["features"]
            if (kind := kinds.get(canonical(feature["column"]))) not in (None, kind_of(feature))
            and feature["column"] not in report["empty"]
        ]
        others = set().union(*(names for other, names in classes.items() if other != site))
        if task_class(schema.task).has_classes and others and not classes[site] & others:
            notes.append(
                f"{site} shares no class with another site. If it spells them differently, start "
                "it with --rename_labels old=new."
            )
    return notes


def write_server_pools(
    dataset: Path, file: str, manifest: dict[str, Any], first_part: int
) -> dict[str, dict[str, Any]]:
    """Reads `file` as a site would, writes a part for each pool, and returns the pools."""
    schema = Schema(*manifest["schema"])
    text = tuple(feature["column"] for feature in schema.features if feature["type"] == "text")
    task = stored_task(manifest)
    if task.reads_series:
        raise InputError(f"--server_data is not for --task {task.kind}. Leave it out.")
    label = manifest["label"] if task.has_labels and (len(schema.features) > 1 or text) else None
    if task.target_columns and not task.outputs_may_differ:
        label = ",".join(schema.outputs)
    options = PartitionOptions(label=label, text=text, task=task.kind, group_column="row")
    # A column that the sites use is a feature here too, whatever it looks like in this file.
    held = set(map(canonical, open_inputs(file, options).main.inputs))
    used = [feature for feature in schema.features if canonical(feature["column"]) in held]
    typed: dict[str, Any] = {
        flag: [feature["column"] for feature in used if kind_of(feature) == kind]
        for kind, flag in KIND_OPTIONS.items()
    }
    options = dataclasses.replace(options, **typed)
    try:
        reader = SiteFile("server", file, options, dataset / _SCRATCH).under(schema)
    except Misfit as misfit:
        raise InputError(f"--server_data {file} does not fit the sites: {misfit}.") from None
    parts = range(len(reader.dataset.clients))
    inputs, labels, *_ = zip(*(reader.read(part, s) for part in parts for s in SHARES), strict=True)
    y = np.concatenate(labels)
    if len(y) < sum(sum(client["shares"].values()) for client in reader.dataset.clients):
        raise InputError(f"{file} has a class that no site has. Remove its rows.")
    columns = {name: np.concatenate([piece[name] for piece in inputs]) for name in inputs[0]}
    table = pa.table(
        {
            **{name: array_column(x) if x.ndim > 1 else x for name, x in columns.items()},
            LABEL: target_column(y),
            SHARE: np.zeros(len(y), np.int8),
            ROW: np.arange(len(y)),
        }
    )
    shutil.rmtree(dataset / _SCRATCH)
    order, pools = np.random.default_rng(0).permutation(len(y)), {}
    groups = np.split(order, np.ceil(np.multiply(_ENDS, len(y))).astype(int))
    for part, (name, rows) in enumerate(zip(SERVER_POOLS, groups, strict=True), first_part):
        if len(rows):
            part_path(dataset, part).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table.take(np.sort(rows)), part_path(dataset, part))
            pools[name] = {"examples": len(rows), "parts": [part]}
    return pools
