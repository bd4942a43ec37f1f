"""Makes a federation's dataset from what its sites report. Its only rows are `--server_data`."""

import collections
import contextlib
import dataclasses
import json
import logging
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keras_models.base.errors import InputError, first_few
from keras_models.base.people import MIN_PEOPLE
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
from pipelines.data.inputs import open_inputs
from pipelines.data.labels import plain_label, sorted_names
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import LABEL, canonical, image_column
from pipelines.data.schema import texts
from pipelines.data.schema.columns import years_ahead
from pipelines.data.schema.conflicts import Conflict, gap_notes
from pipelines.data.splitting.roles import anchor_count
from pipelines.options.commands import FILE_OPTIONS
from pipelines.sites import comparing
from pipelines.sites.pooling import Reports, Statistics, pooled_statistics
from pipelines.sites.session import PROTOCOL, Connect, Plan, Session
from pipelines.sites.site_rows import KIND_OPTIONS, Misfit, Schema, SiteFile, kind_of
from pipelines.training.config import parse_training_options
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")
_SCRATCH = "scratch"
_ONE_ROW = {"main": 1, "test": 1, "validation": 0}
# For a private run a site tells no sizes, and these stand in for them.
_UNKNOWN = {"role": "train", "shares": _ONE_ROW, "people": _ONE_ROW, "clients": 1}
_ENDS = (0.4, 0.6)  # of the pretraining and the validation rows, as in `partition`


def agreed_dataset(
    folder: Path, connect: Connect, options: Mapping[str, Any], resumed: Dataset | None
) -> Dataset:
    """Lets all sites agree on a dataset for a run with these `options`, and stores it under the
    coordinator's `folder`. A resumed run keeps the dataset that they agreed on before."""
    if resumed and kit_folder_of(resumed) == folder.resolve():
        return Dataset(resumed.path)
    with agreeing(folder, connect, options) as session:
        session.minimum = 1  # a site whose file does not fit is only left out
        try:
            dataset = _agree(session, folder / "datasets", options)
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"A site's report of its data is malformed ({type(error).__name__}). All sites "
                "must run the same fedweave."
            ) from None
    _announce(dataset)
    return dataset


@contextlib.contextmanager
def agreeing(
    folder: Path, connect: Connect, options: Mapping[str, Any], sites: list[str] | None = None
) -> Iterator[Session]:
    """Tells the `sites`, or all, the options of a run, and yields a session with those that allow
    it. A refusal stops the command, unless `--min_sites` are left."""
    _, *parsed = parse_training_options(dict(options))
    told = {name: value for group in parsed for name, value in vars(group).items()}
    told = json.loads(json.dumps(told | dict.fromkeys(FILE_OPTIONS)))
    with connect(folder) as (link, valid):
        names = [name for name in sites or valid if name in valid]
        minimum = min(told["min_sites"] or len(names), len(names))
        with contextlib.closing(Session(link, names, minimum, 0)) as session:
            content = {"options": told, "sites": len(names)}
            session.plan = Plan(secrets.token_hex(8), content, "agree")
            session.ask_all("ping", None)
            yield session


def kit_folder_of(dataset: Dataset) -> Path:
    """Returns the coordinator's folder, under which `agreed_dataset` stored this dataset."""
    return dataset.path.resolve().parents[1]


class Survey(NamedTuple):
    """What the sites have told of their files, before any sum."""

    schema: Schema
    label: str
    reports: Reports  # of the sites that fit
    conflicts: list[Conflict]


def survey(session: Session, options: Mapping[str, Any]) -> Survey:
    """Asks the sites for their columns, chooses the schema, and compares what they tell."""
    private = parse_training_options(dict(options)).train.private
    described = _without_giveaways(session.ask_all("describe", None))
    schema, label = _schema(described), _commonest(described, lambda report: report["label"])
    fitting = session.ask_all("fit", tuple(schema))
    # A site that does not fit has no say in the classes. Each site is then measured only once.
    schema = _with_outputs(schema, {site: described[site] for site in fitting})
    measured = session.ask_all("measure", {"schema": tuple(schema), "sites": len(fitting)})
    unknown = {"parties": [_UNKNOWN]} if private else {}
    reports = {site: described[site] | report | unknown for site, report in measured.items()}
    found = comparing.told_conflicts(schema, reports, label)
    if len(reports) < (options.get("min_sites") or len(session.names)):
        others = {site: report for site, report in described.items() if site not in reports}
        found += comparing.unreadable_conflicts(schema, others)
    return Survey(schema, label, reports, found)


def _agree(session: Session, folder: Path, options: Mapping[str, Any]) -> Dataset:
    server_data = options.get("server_data")
    private = parse_training_options(dict(options)).train.private
    schema, label, reports, found = survey(session, options)
    comparing.require_none(session, found, label)
    checksum = server_data and folders.sha256_of(Path(server_data))
    # The reports hold each file's fingerprint, so the same files are not measured again.
    path = (
        folder
        / folders.sha256_of_json([PROTOCOL, schema, reports, session.refusals, checksum])[:16]
    )
    if not path.exists():
        session.minimum = len(session.names) - len(session.refusals)  # all of these are listed
        pooled = _unfitted(schema) if private else pooled_statistics(session, schema, reports)
        if not private:
            found = comparing.withheld_conflicts(session, schema, reports, label, pooled.features)
            comparing.require_none(session, found, label)
        parties = _roster(reports)
        manifest = _manifest(schema, reports, parties, pooled)
        manifest["left_out"] = _left_out(session.refusals, schema, pooled.rare_rows)
        manifest["is_measured"] = not private
        json.dumps([manifest, parties], allow_nan=False)
        fingerprint = folders.sha256_of_json([manifest, parties, checksum])
        with folders.new_folder(path) as draft:
            if server_data:
                manifest["pools"] |= _write_server_pools(draft, server_data, manifest, len(parties))
            folders.write_json(draft / CLIENTS_FILE, parties)
            checksums = folders.checksums(draft, [draft / CLIENTS_FILE])
            content = {"fingerprint": fingerprint, "sha256": checksums, **manifest}
            folders.write_manifest(draft, "dataset", content)
    return Dataset(path)


def _unfitted(schema: Schema) -> Statistics:
    """A private run fits its features itself, on the server's rows or within its budget."""
    strata = len(schema.outputs) if task_class(schema.task).has_classes else 1
    return Statistics(schema.features, [0] * strata, np.zeros((0, len(schema.outputs))), None)


def _announce(dataset: Dataset) -> None:
    clients, rows = sum(party["clients"] for party in dataset.clients), dataset.manifest["examples"]
    if dataset.manifest["is_measured"]:
        _log.info(
            "%d sites have %s clients with %s rows.",
            len(dataset.sites),
            f"{clients:,}",
            f"{rows:,}",
        )
    if dataset.task.outputs_may_differ:
        _log.info(
            "%s (%d): %s",
            dataset.task.outputs_title,
            len(dataset.classes),
            first_few(dataset.classes),
        )
    for note in (*dataset.manifest["notes"], *dataset.manifest["left_out"]):
        _log.warning("%s", note)


def _left_out(refusals: Mapping[str, str], schema: Schema, rare_rows: int | None) -> list[str]:
    """Says which sites and classes a model lacks. Its summary and its model card repeat that."""
    sentences = [f"The site {site} is left out: {why}." for site, why in sorted(refusals.items())]
    task = task_class(schema.task)
    what = "class" if task.has_classes else "label"
    rule = f"A {what} is left out at a site where fewer than {MIN_PEOPLE} people have it"
    if rare_rows:
        sentences.append(
            f"{rule}. That affects {rare_rows:,} rows in all. If no site has more, the model lacks "
            f"that {what} and never predicts it, and its scores don't count those rows."
        )
    elif rare_rows is None and task.outputs_may_differ:
        sentences.append(f"{rule}, so the model may lack a rare {what}.")
    return sentences


def _without_giveaways(described: Reports) -> Reports:
    """Takes from every site's offer the columns that give the label away at any of them."""
    names = {canonical(column) for report in described.values() for column in report["giveaways"]}
    return {
        site: report
        | {"features": [f for f in report["features"] if canonical(f["column"]) not in names]}
        for site, report in described.items()
    }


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
    shortest = {plain_label(name): name for name in sorted(reported, key=len, reverse=True)}
    if len(shortest) < 2:
        raise InputError(
            f"The sites have fewer than two classes with {MIN_PEOPLE} people at one site. "
            "Check --label at each."
        )
    return schema._replace(outputs=sorted_names(shortest.values()))


def _commonest(described: Reports, key: Callable[[dict[str, Any]], Any]) -> Any:
    largest_first = sorted(described.values(), key=lambda report: -report["size"])
    return collections.Counter(map(key, largest_first)).most_common(1)[0][0]


def _roster(reports: Reports) -> list[dict[str, Any]]:
    """Lists a party for each site and role, by id. The clients inside a party stay unknown."""
    parties: list[dict[str, Any]] = [
        {
            "id": site if party["role"] == "train" else f"{site}/{party['role']}",
            "role": ROLES[ROLES.index(party["role"])],
            "domain": None,
            "site": site,
            "examples": int(party["shares"]["main"] + party["shares"]["validation"]),
            "shares": {share: int(party["shares"][share]) for share in SHARES},
            "people": {share: int(party["people"][share]) for share in SHARES},
            "clients": int(party["clients"]),
        }
        for site, report in reports.items()
        for party in report["parties"]
    ]
    parties.sort(key=lambda party: party["id"])
    # No site's label mix is known here, so the anchors are simply the largest.
    training = sorted((p for p in parties if p["role"] == "train"), key=lambda p: -p["examples"])
    for party in training[: anchor_count(len(training), PartitionOptions())]:
        party["role"] = "anchor"
    return parties


def _manifest(
    schema: Schema, reports: Reports, parties: list[dict[str, Any]], pooled: Statistics
) -> dict[str, Any]:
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
        "label": _commonest(reports, lambda report: report["label"]),
        "task": settings,
        "classes": settings["names"],
        **({} if task.has_classes else {"strata": ["all"]}),
        "features": pooled.features,
        # Sites say only that many of their texts are so long.
        "long_texts": {
            limit: float(any(limit in report["long_texts"] for report in reports.values()))
            for limit in map(str, texts.LIMITS)
        },
        "decimal_commas": any(report["decimal_commas"] for report in reports.values()),
        "pools": {name: {"examples": 0, "parts": []} for name in (*SERVER_POOLS, "global_test")},
        "options": dataclasses.asdict(PartitionOptions(server_share=0)),
        "notes": _notes(schema, reports),
        "sites": {site: str(report["fingerprint"]) for site, report in reports.items()},
        "hidden_sites": [site for site, report in reports.items() if report["hides_terms"]],
        "max_delta": min(filter(None, (r["max_delta"] for r in reports.values())), default=None),
        "schema": list(schema),
        "label_counts": pooled.label_counts,
        "anchors_hold_every_label": not task.has_classes
        or all(len(anchor["outputs"]) >= len(schema.outputs) for anchor in anchors),
    }


def _notes(schema: Schema, described: Reports) -> list[str]:
    """Says where a site's own reading differs from the federation's."""
    kinds = {canonical(feature["column"]): kind_of(feature) for feature in schema.features}
    label = _commonest(described, lambda report: report["label"])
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
