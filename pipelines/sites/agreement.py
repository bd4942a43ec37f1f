"""Makes a federation's dataset from what its sites report. Its only rows are `--server_data`."""

import collections
import contextlib
import dataclasses
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keras_models.base.errors import InputError
from keras_models.tasks.registry import stored_task, task_class
from pipelines.data.dataset import (
    CLIENTS_FILE,
    ROLES,
    ROW,
    SERVER_POOLS,
    SHARE,
    SHARES,
    Dataset,
    part_path,
    target_column,
)
from pipelines.data.labels import sorted_names
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import LABEL, canonical, image_column
from pipelines.data.schema import statistics
from pipelines.data.schema.parsers import normal_form
from pipelines.data.splitting.roles import anchor_count
from pipelines.sites.session import Connect, Session
from pipelines.sites.site_rows import MIN_ROWS, Misfit, Schema, SiteFile, kind_of
from tfx_artifacts.store import folders

Reports = dict[str, dict[str, Any]]  # by site
_log = logging.getLogger("fedweave")
_SCRATCH = "scratch"
_ENDS = (0.4, 0.6)  # of the pretraining and the validation rows, as in `partition`


def agreed_dataset(
    folder: Path, connect: Connect, server_data: str | None, resumed: Dataset | None
) -> Dataset:
    """Lets all sites agree on a dataset, and stores it under the coordinator's `folder`, unless an
    equal one is there. A resumed run keeps the dataset that they agreed on before."""
    if resumed and kit_folder_of(resumed) == folder.resolve():
        return resumed
    with (
        connect(folder) as (link, names),
        contextlib.closing(Session(link, names, 1, 0)) as session,
    ):
        return _agree(session, folder / "datasets", server_data)


def kit_folder_of(dataset: Dataset) -> Path:
    """Returns the coordinator's folder, under which `agreed_dataset` stored this dataset."""
    return dataset.path.resolve().parents[1]


def _agree(session: Session, folder: Path, server_data: str | None) -> Dataset:
    described = session.ask_all("describe", None)
    try:
        schema = _schema(described)
        measured = session.ask_all("measure", tuple(schema))
        # A site that does not fit has no say in the classes.
        if (narrower := _with_outputs(schema, {s: described[s] for s in measured})) != schema:
            schema, measured = narrower, session.ask_all("measure", tuple(narrower))
        clients, fitting = _roster(measured), {site: described[site] for site in measured}
        manifest = _manifest(schema, fitting, measured, clients)
        json.dumps([manifest, clients], allow_nan=False)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"A site's report of its data is malformed ({type(error).__name__}). All sites must "
            "run the same fedweave."
        ) from None
    checksum = server_data and folders.sha256_of(Path(server_data))
    fingerprint = folders.sha256_of_json([manifest, clients, checksum])
    if not (path := folder / fingerprint[:16]).exists():
        with folders.new_folder(path) as draft:
            if server_data:
                manifest["pools"] |= _write_server_pools(draft, server_data, manifest, len(clients))
            folders.write_json(draft / CLIENTS_FILE, clients)
            checksums = folders.checksums(draft, [draft / CLIENTS_FILE])
            content = {"fingerprint": fingerprint, "sha256": checksums, **manifest}
            folders.write_manifest(draft, "dataset", content)
    _log.info(
        "%d sites have %s clients with %s rows.",
        len(measured),
        f"{len(clients):,}",
        f"{manifest['examples']:,}",
    )
    for note in manifest["notes"]:
        _log.warning("%s", note)
    return Dataset(path)


def _schema(described: Reports) -> Schema:
    """Chooses the columns, their kinds and the task that most sites have."""
    columns = {
        site: {canonical(offer["column"]): offer for offer in report["features"]}
        for site, report in described.items()
    }

    def support(site: str) -> tuple[int, int, int]:
        """Counts the sites that have exactly this site's columns, and those with at least them."""
        same = sum(columns[site].keys() == other.keys() for other in columns.values())
        within = sum(columns[site].keys() <= other.keys() for other in columns.values())
        return same, within, described[site]["rows"]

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
    task = _commonest(described, lambda report: report["task"])
    return _with_outputs(Schema(task, [], features), described)


def _with_outputs(schema: Schema, described: Reports) -> Schema:
    """Pools the sites' classes or labels, or else takes the targets that most sites have."""
    described = {
        site: report for site, report in described.items() if report["task"] == schema.task
    }
    task = task_class(schema.task)
    if not task.outputs_may_differ:
        return schema._replace(
            outputs=[*_commonest(described, lambda report: tuple(report["outputs"]))]
        )
    reported = [name for report in described.values() for name in report["outputs"]]
    if not task.has_classes:
        return schema._replace(outputs=[*{canonical(name): name for name in reported}.values()])
    shortest = {normal_form(name): name for name in sorted(reported, key=len, reverse=True)}
    if len(shortest) < 2:
        raise InputError(
            f"The sites have fewer than two classes with {MIN_ROWS} rows at one site. "
            "Check --label at each."
        )
    return schema._replace(outputs=sorted_names(shortest.values()))


def _commonest(described: Reports, key: Callable[[dict[str, Any]], Any]) -> Any:
    largest_first = sorted(described.values(), key=lambda report: -report["rows"])
    return collections.Counter(map(key, largest_first)).most_common(1)[0][0]


def _roster(measured: Reports) -> list[dict[str, Any]]:
    """Lists the clients by id. If two sites use one id, each id starts with its site's name."""
    listed = [(site, client) for site, report in measured.items() for client in report["clients"]]
    clash = len({client["id"] for _, client in listed}) < len(listed)
    clients: list[dict[str, Any]] = [
        {
            "id": f"{site}/{client['id']}" if clash else str(client["id"]),
            "role": ROLES[ROLES.index(client["role"])],
            "domain": None,
            "site": site,
            "id_at_site": client["id"],
            "examples": int(client["shares"]["main"] + client["shares"]["validation"]),
            "shares": {share: int(client["shares"][share]) for share in SHARES},
        }
        for site, client in listed
    ]
    clients.sort(key=lambda client: client["id"])
    # No client's label mix is known here, so the anchors are simply the largest.
    training = sorted((c for c in clients if c["role"] == "train"), key=lambda c: -c["examples"])
    for client in training[: anchor_count(len(training), PartitionOptions())]:
        client["role"] = "anchor"
    return clients


def _manifest(
    schema: Schema, described: Reports, measured: Reports, clients: list[dict[str, Any]]
) -> dict[str, Any]:
    pieces = zip(*(report["columns"] for report in measured.values()), strict=True)
    features = [
        feature if "shape" in feature else statistics.fitted(feature, list(by_site))
        for feature, by_site in zip(schema.features, pieces, strict=True)
    ]
    if not any(map(statistics.is_informative, features)):
        raise InputError("The sites have no column to learn from. Name any text with --text COL.")
    counts = np.array([report["label_counts"] for report in measured.values()], int)
    task, sample = task_class(schema.task), np.zeros(0)
    if task.has_labels and not task.has_classes:
        sample = _with_pooled_moments(np.array([report["targets"] for report in measured.values()]))
    settings = task.fit(schema.outputs, sample)
    anchored = [site in {c["site"] for c in clients if c["role"] == "anchor"} for site in measured]
    return {
        "examples": sum(sum(client["shares"].values()) for client in clients),
        "unused_examples": 0,
        "rejects": 0,
        "inputs": [],
        "source": None,
        "named_clients": True,
        "server_rows_from_clients": 0,
        "label": _commonest(described, lambda report: report["label"]),
        "task": settings,
        "classes": settings["names"],
        **({} if task.has_classes else {"strata": ["all"]}),
        "features": features,
        "decimal_commas": any(report["decimal_commas"] for report in described.values()),
        "pools": {name: {"examples": 0, "parts": []} for name in (*SERVER_POOLS, "global_test")},
        "options": dataclasses.asdict(PartitionOptions(server_share=0)),
        "notes": _notes(schema, described),
        "sites": {site: str(report["fingerprint"]) for site, report in measured.items()},
        "schema": list(schema),
        "label_counts": counts.sum(axis=0).tolist(),
        "anchors_hold_every_label": bool(counts[anchored].all()),
    }


def _with_pooled_moments(moments: np.ndarray) -> np.ndarray:
    """Returns two rows of targets that have the mean and the variance of all sites' rows.

    `moments` is [sites, targets, (count, mean, variance)].
    """
    counts, means, variances = np.moveaxis(moments, 2, 0)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    mean = (shares * means).sum(axis=0)
    deviation = np.sqrt((shares * (variances + (means - mean) ** 2)).sum(axis=0))
    return np.stack([mean - deviation, mean + deviation])


def _notes(schema: Schema, described: Reports) -> list[str]:
    """Says where a site's own reading differs from the federation's."""
    kinds = {canonical(feature["column"]): kind_of(feature) for feature in schema.features}
    notes = []
    classes = {site: set(map(normal_form, report["outputs"])) for site, report in described.items()}
    for site, report in described.items():
        if extra := [
            f["column"] for f in report["features"] if canonical(f["column"]) not in kinds
        ]:
            notes.append(f"Only some sites have {', '.join(extra[:10])}, so {site}'s is not used.")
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


def _write_server_pools(
    dataset: Path, file: str, manifest: dict[str, Any], first_part: int
) -> dict[str, dict[str, Any]]:
    """Reads `file` as a site would, writes a part for each pool, and returns the pools."""
    schema = Schema(*manifest["schema"])
    text = tuple(feature["column"] for feature in schema.features if feature["type"] == "text")
    task = stored_task(manifest)
    label = manifest["label"] if task.has_labels and (len(schema.features) > 1 or text) else None
    if task.target_columns and not task.outputs_may_differ:
        label = ",".join(schema.outputs)
    options = PartitionOptions(label=label, text=text, task=task.kind)
    try:
        reader = SiteFile("server", file, options, dataset / _SCRATCH).under(schema)
    except Misfit as misfit:
        raise InputError(f"--server_data {file} does not fit the sites: {misfit}.") from None
    parts = range(len(reader.dataset.clients))
    inputs, labels, _ = zip(*(reader.read(part, s) for part in parts for s in SHARES), strict=True)
    y = np.concatenate(labels)
    if len(y) < sum(sum(client["shares"].values()) for client in reader.dataset.clients):
        raise InputError(f"{file} has a class that no site has. Remove its rows.")
    columns = {name: np.concatenate([piece[name] for piece in inputs]) for name in inputs[0]}
    table = pa.table(
        {
            **{name: image_column(x) if x.ndim > 1 else x for name, x in columns.items()},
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
