"""Lets the sites agree on a dataset, from what they report. Its only rows are `--server_data`."""

import contextlib
import json
import logging
import secrets
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_models.base.errors import InputError, check_choice, first_few
from keras_models.tasks.registry import task_class
from pipelines.data.dataset import (
    CLIENTS_FILE,
    Dataset,
)
from pipelines.data.schema.conflicts import Conflict
from pipelines.options.commands import FILE_OPTIONS
from pipelines.options.training import TrainOptions
from pipelines.sites import comparing, site_dataset
from pipelines.sites.kits import revoked_in
from pipelines.sites.pooling import Reports, Statistics, pooled_statistics
from pipelines.sites.protocol import PROTOCOL, Connect
from pipelines.sites.schema_choice import chosen_schema, commonest, with_outputs, without_giveaways
from pipelines.sites.session import Plan, Session
from pipelines.sites.site_rows import Schema
from pipelines.training.config import parse_training_options
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")
_ONE_ROW = {"main": 1, "test": 1, "validation": 0}
# For a private run a site tells no sizes, and these stand in for them.
_UNKNOWN = {"role": "train", "shares": _ONE_ROW, "people": _ONE_ROW, "clients": 1}


def agreed_dataset(
    folder: Path, connect: Connect, options: Mapping[str, Any], resumed: Dataset | None
) -> Dataset:
    """Lets all sites agree on a dataset for a run with these `options`, and stores it under the
    coordinator's `folder`. A resumed run keeps the dataset that they agreed on before."""
    if resumed and resumed.coordinator_folder == folder.resolve():
        return Dataset(resumed.path)
    train = parse_training_options(dict(options)).train
    named = [*dict.fromkeys([*train.sites, *train.unseen_sites])] if train.sites else []
    purpose = f"agreeing on the columns for {train.method}"
    with agreeing(folder, connect, options, purpose, named, train.unseen_sites) as session:
        if not set(session.names) - set(train.unseen_sites):
            raise InputError("--unseen_sites leaves no site to train. Hold out fewer.")
        with checking_reports():
            dataset = _agree(session, folder / "datasets", train)
    _announce(dataset)
    return dataset


@contextlib.contextmanager
def agreeing(
    folder: Path,
    connect: Connect,
    options: Mapping[str, Any],
    purpose: str,
    sites: Collection[str] = (),
    held_out: Collection[str] = (),
) -> Iterator[Session]:
    """Tells sites the options of a run, and yields a session with those that allow it.

    A refusal of the options stops the command, unless `--min_sites` are left. Afterwards, a site
    whose file does not fit is only left out.

    Args:
        folder: The coordinator's folder.
        connect: Opens the link to the sites.
        options: The run's options.
        purpose: What the sites' logs say that their answers were for.
        sites: The sites to ask. By default, all that are not revoked.
        held_out: Those among them that do not train.
    """
    told = parse_training_options(dict(options)).flat()
    told = json.loads(json.dumps(told | dict.fromkeys(FILE_OPTIONS)))
    for site in (site for site in (*sites, *held_out) if site in revoked_in(folder)):
        raise InputError(f"The site {site} is revoked. Leave it out.")
    with connect(folder) as (link, valid):
        for site in (*sites, *held_out):
            check_choice("site", site, valid)
        if not (names := [name for name in valid if name in sites or not sites]):
            raise InputError("Every site is revoked. Add one with `fedweave provision --add`.")
        minimum = min(told["min_sites"] or len(names), len(names))
        with contextlib.closing(Session(link, names, minimum, 0)) as session:
            content = {"options": told, "sites": len(names), "held_out": [*held_out]}
            session.plan = Plan(secrets.token_hex(8), content | {"purpose": purpose}, "agree")
            session.progress["purpose"] = purpose
            session.ask_all("ping", None)
            session.spares_misfits = True
            yield session


@contextlib.contextmanager
def checking_reports() -> Iterator[None]:
    """Turns what goes wrong in reading the sites' reports into one message."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"A site's report of its data is malformed ({type(error).__name__}). All sites "
            "must run the same fedweave."
        ) from None


class Survey(NamedTuple):
    """What the sites have told of their files, before any sum."""

    schema: Schema
    label: str
    reports: Reports  # of the sites that fit
    conflicts: list[Conflict]


def survey(session: Session, train: TrainOptions) -> Survey:
    """Asks the sites for their columns, chooses the schema, and compares what they tell.

    The sites that are held out have no say in the schema.
    """
    described = without_giveaways(session.ask_all("describe", None))
    training = _training(described, train)
    schema, label = chosen_schema(training), commonest(training, lambda report: report["label"])
    fitting = session.ask_all("fit", tuple(schema))
    # A site that does not fit has no say in the classes. Each site is then measured only once.
    schema = with_outputs(schema, _training({site: described[site] for site in fitting}, train))
    measured = session.ask_all("measure", {"schema": tuple(schema), "sites": len(fitting)})
    unknown = {"parties": [_UNKNOWN]} if train.private else {}
    reports = {site: described[site] | report | unknown for site, report in measured.items()}
    found = comparing.told_conflicts(schema, reports, label)
    if len(reports) < (train.min_sites or len(session.names)):
        others = {site: report for site, report in described.items() if site not in reports}
        found += comparing.unreadable_conflicts(schema, others)
    return Survey(schema, label, reports, found)


def _training(reports: Reports, train: TrainOptions) -> Reports:
    training = {site: report for site, report in reports.items() if site not in train.unseen_sites}
    if not training:
        raise InputError("Only the sites in --unseen_sites are left, so none could train.")
    return training


def _agree(session: Session, folder: Path, train: TrainOptions) -> Dataset:
    schema, label, reports, found = survey(session, train)
    comparing.require_none(session, found, label)
    for site in (site for site in train.unseen_sites if site not in reports):
        raise InputError(f"The unseen site {site} can't be scored: {session.refusals[site]}.")
    checksum = train.server_data and folders.sha256_of(Path(train.server_data))
    # The reports hold each file's fingerprint, so the same files are not measured again.
    identity = [PROTOCOL, schema, reports, session.refusals, checksum]
    if (path := folder / folders.sha256_of_json(identity)[:16]).exists():
        return Dataset(path)
    session.minimum, session.spares_misfits = len(reports), False  # all of these are listed
    pooled, training = _unfitted(schema), _training(reports, train)
    if not train.private:
        pooled = pooled_statistics(session.among(training), schema, training)
        found = comparing.withheld_conflicts(session, schema, reports, label, pooled.features)
        comparing.require_none(session, found, label)
    parties = site_dataset.parties_of(reports)
    manifest = site_dataset.manifest_of(schema, reports, parties, pooled, session.refusals)
    manifest["is_measured"] = not train.private
    json.dumps([manifest, parties], allow_nan=False)
    fingerprint = folders.sha256_of_json([manifest, parties, checksum])
    with folders.new_folder(path) as draft:
        if file := train.server_data:
            manifest["pools"] |= site_dataset.write_server_pools(
                draft, file, manifest, len(parties)
            )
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
