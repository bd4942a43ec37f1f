"""Reads a site's file, and gives its rows under the agreed schema, by party."""

import contextlib
import dataclasses
import functools
import hmac
import itertools
import logging
import shutil
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tree

from keras_models.base.errors import InputError
from keras_models.base.people import MIN_PEOPLE
from keras_models.base.screening import count_people
from pipelines.data.dataset import SHARES, Dataset, Examples
from pipelines.data.inputs import open_inputs
from pipelines.data.job.blocks import digests_of
from pipelines.data.job.chain import STEPS, Job
from pipelines.data.job.draft import new_draft
from pipelines.data.labels import plain_label
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import canonical
from pipelines.data.schema.statistics import Feature
from pipelines.data.series import SERIES
from pipelines.sites import rare_values
from tfx_artifacts.store import folders

_PARTY_ROLES = ("train", "validation", "unseen")
KIND_OPTIONS = {"category": "categorical", "number": "numeric", "date": "dates"}
_EARLIER = "earlier-"
_log = logging.getLogger("fedweave")


class Schema(NamedTuple):
    """What a federation's sites have agreed to read."""

    task: str
    outputs: list[str]  # the names of the classes or targets
    features: list[Feature]  # without statistics


class Misfit(InputError):
    """A site's file does not fit the schema. The message names columns, and never a cell."""


def kind_of(feature: Feature) -> str:
    """Names a column's kind, which all sites must share."""
    if feature["type"] == SERIES:
        return "series of {shape[0]} steps of {step}, in seasons of {season}".format(**feature)
    if "shape" in feature:
        return f"{feature['type']} of {'x'.join(map(str, feature['shape']))}"
    return "date" if "date_order" in feature else feature["type"]


class SiteFile:
    """Partitions one file under `folder`. Without a client column its one client is `site`."""

    def __init__(
        self, site: str, input: str | PathLike[str], options: PartitionOptions, folder: Path
    ) -> None:
        self._site, self._input, self._folder = site, input, folder
        self._options = dataclasses.replace(options, server_share=0.0, anchors=0)
        self._datasets: dict[PartitionOptions, Dataset] = {}
        self._latest: SiteRows | None = None
        self._digests = self._digests_now()  # of the files that `dataset` was read from
        self.dataset = self._partition(self._options)

    def refresh(self) -> None:
        """Reads the file anew, unless its bytes are the same. Raises `Misfit` if it can't."""
        try:
            if (digests := self._digests_now()) != self._digests:
                self._datasets, self._latest, self._digests = {}, None, []
                self.dataset, self._digests = self._partition(self._options), digests
                rows = f"{self.dataset.manifest['examples']:,}"
                _log.info("The file has changed, and now has %s rows.", rows)
        except (InputError, OSError) as error:
            self._digests, self._latest = [], None
            shutil.rmtree(self._folder, ignore_errors=True)  # its rows may have been deleted
            if getattr(error, "errno", None) in folders.DISK_FULL:
                raise
            _log.error("%s", error)  # it may quote a cell, so it stays here
            raise Misfit("its file can no longer be read, and its own output says why") from None

    def people_by_output(self) -> dict[str, int]:
        """Counts the people who train with each class or label, by its name here."""
        task = self.dataset.task
        rows = self.dataset.read(*self.dataset.numbers("train"))
        if task.has_classes:
            counts = rare_values.people_by_code(rows.labels, rows.people, len(task.names))
            return dict(zip(task.names, counts.tolist(), strict=True))
        has = task.rows_by_output(rows.labels) if task.has_masks else rows.labels == 1
        names = enumerate(task.target_names)
        return {name: count_people(rows.people[has[:, column]]) for column, name in names}

    def under(self, schema: Schema) -> "SiteRows":
        """Reads the file as `schema` says, or raises `Misfit`."""
        if not self._digests:
            self.refresh()
        if not self._latest or self._latest.schema != schema:  # screening is done and told once
            self._latest = SiteRows(self._dataset_under(schema), schema)
        return self._latest

    def readings(self, schema: Schema) -> Iterator["SiteRows"]:
        """Yields `under(schema)`, and then the same file as earlier releases dealt its rows. Only a
        run that began with one of those uses it."""
        with contextlib.suppress(Misfit):
            yield self.under(schema)
        yield from (SiteRows(Dataset(path), schema) for path in self._folder.glob(f"{_EARLIER}*"))
        self.under(schema)  # which raises again, if none of those would do

    def _digests_now(self) -> list[dict[str, Any]]:
        return digests_of([*itertools.chain(*open_inputs(self._input, self._options).files)])

    def _dataset_under(self, schema: Schema) -> Dataset:
        local = {canonical(feature["column"]): feature for feature in self.dataset.features}
        changes: dict[str, Any] = {}
        wanted = [f"the task {schema.task}"] * (schema.task != self.dataset.task.kind)
        for feature in schema.features:
            here = local.get(canonical(feature["column"]), feature)  # `SiteRows` needs them all
            if (kind := kind_of(feature)) != kind_of(here):
                wanted.append(f"{here['column']!r} as {kind}, not {kind_of(here)}")
                if feature["type"] == SERIES and feature["step"] == here.get("step"):
                    changes |= {"history": feature["shape"][0], "season": feature["season"]}
                    continue
                if not {kind, kind_of(here)} <= KIND_OPTIONS.keys():
                    raise Misfit(f"the others have {wanted[-1]}")
                flag = KIND_OPTIONS[kind]
                changes[flag] = (*changes.get(flag, getattr(self._options, flag)), here["column"])
        if not wanted:
            return self.dataset
        try:
            options = dataclasses.replace(self._options, task=schema.task, **changes)
            return self._partition(options)
        except InputError as error:
            _log.warning("%s", error)  # it may quote a cell, so it stays here
            raise Misfit(f"its file can't be read with {'; '.join(wanted)}") from None

    def _partition(self, options: PartitionOptions) -> Dataset:
        if options not in self._datasets:
            path, new = self._folder / str(len(self._datasets)), self._folder / "new"
            shutil.rmtree(new, ignore_errors=True)
            folders.remove_drafts(self._folder)
            with new_draft(new) as draft:
                inputs = dataclasses.replace(open_inputs(self._input, options), site=self._site)
                job, results = Job(inputs, draft, options), list[Any]()
                for step in STEPS:  # one file on one machine needs no Beam
                    results = [task() for task in step(job, results)]
            if not self._datasets:
                self._put_away_all_but(Dataset(new))
            shutil.rmtree(path, ignore_errors=True)
            self._datasets[options] = Dataset(new.rename(path))
        return self._datasets[options]

    def _put_away_all_but(self, new: Dataset) -> None:
        """Removes the stored datasets, except those that only deal the same rows in another way."""
        for path in {*self._folder.iterdir()} - {new.path}:
            with contextlib.suppress(InputError, OSError):  # it is damaged, or is put away already
                if _is_earlier_reading(old := Dataset(path), new):
                    path.rename(self._folder / f"{_EARLIER}{old.manifest['fingerprint'][:16]}")
                    continue
            shutil.rmtree(path, ignore_errors=True)


def _is_earlier_reading(old: Dataset, new: Dataset) -> bool:
    """Tests for the same file, options and people, and for no feature that is an identifier now."""

    def reading(manifest: dict[str, Any]) -> object:
        options = manifest["options"] | dict.fromkeys(("task", *KIND_OPTIONS.values()))
        return [file["sha256"] for file in manifest["inputs"]], options, manifest["group"]

    allowed = {*(feature["column"] for feature in new.features), *new.manifest["giveaways"]}
    return (
        old.manifest["fingerprint"] != new.manifest["fingerprint"]
        and reading(old.manifest) == reading(new.manifest)
        and all(feature["column"] in allowed for feature in old.features)
    )


class _Share(NamedTuple):
    """A share of a party's rows, client after client."""

    examples: Examples
    owners: np.ndarray  # each row's client, by its place in the party

    def take(self, rows: np.ndarray | slice) -> "_Share":
        inputs, *others = self.examples
        taken = {name: cells[rows] for name, cells in inputs.items()}
        return _Share(Examples(taken, *(array[rows] for array in others)), self.owners[rows])


class SiteRows:
    """A site's rows with the schema's columns and outputs. Rows of other classes are left out.

    A party is all of the site's clients that have one role.
    """

    main_role = "train"  # of the party that has the site's name

    def __init__(self, dataset: Dataset, schema: Schema, *, is_screened: bool = True) -> None:
        self.dataset, self.schema, self.is_screened = dataset, schema, is_screened
        self._task = task = dataset.task
        local = {canonical(feature["column"]): feature["input"] for feature in dataset.features}
        if lacking := [f["column"] for f in schema.features if canonical(f["column"]) not in local]:
            raise Misfit(f"it lacks the column {', '.join(map(repr, lacking[:10]))}")
        self._sources = {
            feature["input"]: local[canonical(feature["column"])] for feature in schema.features
        }
        spell: Callable[[str], str] = plain_label if task.has_classes else canonical
        here = [*map(spell, task.target_names)]
        agreed = [*map(spell, schema.outputs)]
        if task.target_columns and not task.outputs_may_differ and not set(agreed) <= set(here):
            raise Misfit(f"the others predict {', '.join(map(repr, schema.outputs))}")
        self._classes = np.array([agreed.index(n) if n in agreed else -1 for n in here], np.int32)
        self._targets = [here.index(name) if name in here else -1 for name in agreed]

    def for_person_privacy(self) -> "SiteRows":
        """Returns the rows as differential privacy needs them: unscreened, since a screen depends
        on other people's rows."""
        return SiteRows(self.dataset, self.schema, is_screened=False)

    def fingerprint(self, secret: bytes) -> str:
        """Hashes the rows with the site's `secret`, without which nobody can test a guess."""
        return hmac.new(secret, self.dataset.manifest["fingerprint"].encode(), "sha256").hexdigest()

    def parties(self) -> list[dict[str, Any]]:
        """Lists each party's `role`, its `clients`, and its rows and people by share.

        Raises `Misfit` if too few people are left to train on.
        """
        parties = []
        for role in _PARTY_ROLES:
            shares = {share: self.read_party(role, share).people for share in self._shares_of(role)}
            if len(shares.get("main", ())):
                sizes = {share: len(people) for share, people in shares.items()}
                counts = {share: count_people(people) for share, people in shares.items()}
                clients = len(self.clients_with(role))
                parties.append(
                    {"role": role, "shares": sizes, "people": counts, "clients": clients}
                )
        return parties

    def clients_with(self, role: str) -> list[int]:
        """Returns the numbers of the clients in the party that has this role."""
        return self.dataset.numbers(role)

    def count_left_out(self) -> int:
        """Counts the rows that lose their class, or one of their labels, as it is too rare here."""
        if self._task.has_classes:
            held = sum(sum(client["shares"].values()) for client in self.dataset.clients)
            return held - sum(len(share.owners) for share in self._shares.values())
        if self._task.has_masks or not self._task.outputs_may_differ:
            return 0
        labels = self.dataset.read(*self.dataset.numbers("train")).labels
        kept = self.read_party("train", "main").labels
        return int(np.count_nonzero((labels == 1).sum(axis=1) > (kept == 1).sum(axis=1)))

    def read_party(self, role: str, share: str) -> Examples:
        """Returns a share of all the clients with this role. The rows that train are screened."""
        return self._shares[role, share].examples

    def read_client(self, role: str, share: str, client: int) -> Examples:
        """Returns one client's rows of `read_party`, given its place in the party."""
        whole = self._shares[role, share]
        return whole.take(slice(*np.searchsorted(whole.owners, [client, client + 1]))).examples

    def read(self, part: int, share: str) -> Examples:
        """Reads a share of one part, unscreened, with the schema's inputs and order of outputs."""
        return self._read([part], share).examples

    def _shares_of(self, role: str) -> tuple[str, ...]:
        return SHARES if self.clients_with(role) else ()

    def _read(self, parts: list[int], share: str) -> _Share:
        examples = self.dataset.read(*parts, share=share)
        labels = examples.labels
        sizes = [self.dataset.clients[part]["shares"][share] for part in parts]
        if self._task.has_classes or self._task.has_masks:
            labels = np.append(self._classes, np.int32(-1))[labels]
        elif self._task.target_columns:
            # A label that no row lists is a no. A target whose column the site lacks is unknown.
            lacked = 0 * labels[:, :1] + (0 if self.dataset.manifest["lists_labels"] else np.nan)
            labels = np.hstack([labels, lacked])[:, self._targets]
        renamed = {name: examples.inputs[source] for name, source in self._sources.items()}
        owners = np.repeat(np.arange(len(sizes)), sizes)
        whole = _Share(examples._replace(inputs=renamed, labels=labels), owners)
        return whole.take(labels >= 0) if self._task.has_classes and -1 in labels else whole

    @functools.cached_property
    def _shares(self) -> dict[tuple[str, str], _Share]:
        shares = {
            (role, share): self._read(self.dataset.numbers(role), share)
            for role in _PARTY_ROLES
            for share in self._shares_of(role)
        }
        if not self.is_screened:
            _require_enough_people(shares["train", "main"])
            return shares
        removed, task = rare_values.Removed(), self._task
        training = shares.pop(("train", "main"))
        if task.has_classes:
            labels, people = training.examples.labels, training.examples.people
            if not (common := rare_values.in_common_classes(labels, people)).all():
                training = training.take(common)
        _require_enough_people(training)
        kept = sum(len(share.owners) for share in (training, *shares.values()))
        held = sum(sum(client["shares"].values()) for client in self.dataset.clients)
        removed["rows of a rare class"] = held - kept
        examples = rare_values.screened(training.examples, self.schema.features, task, removed)
        for key, share in shares.items() if task.target_columns else ():
            scored = rare_values.without_scarce_targets(share.examples, removed)
            shares[key] = share._replace(examples=scored)
        rare_values.say_removed(removed)
        return {("train", "main"): training._replace(examples=examples), **shares}


class HeldOutRows(SiteRows):
    """The rows of a site that does not train: one unseen party, whose main share has them all."""

    main_role = "unseen"

    @classmethod
    def of(cls, rows: SiteRows) -> "HeldOutRows":
        return cls(rows.dataset, rows.schema)

    def parties(self) -> list[dict[str, Any]]:
        """Also tells how many rows are `unscored` for their class: -1 if they are few people's."""
        parts = self.clients_with("unseen")
        stored = [self.dataset.read(*parts, share=share) for share in SHARES]
        people, rows = (
            np.concatenate([getattr(s, key) for s in stored]) for key in ("people", "rows")
        )
        lost = people[~np.isin(rows, self.read_party("unseen", "main").rows)]
        unscored = len(lost) if not 0 < count_people(lost) < MIN_PEOPLE else -1
        return [party | {"unscored": unscored} for party in super().parties()]

    def clients_with(self, role: str) -> list[int]:
        return [*range(len(self.dataset.clients))] if role == "unseen" else []

    @functools.cached_property
    def _shares(self) -> dict[tuple[str, str], _Share]:
        shares = (self._read(self.clients_with("unseen"), share) for share in SHARES)
        whole = tree.map_structure(lambda *parts: np.concatenate(parts), *shares)
        whole, removed = whole.take(np.argsort(whole.owners, kind="stable")), rare_values.Removed()
        if count_people(whole.examples.people) < MIN_PEOPLE:
            raise Misfit(
                f"fewer than {MIN_PEOPLE} of its people have a class that the model knows. If it "
                "spells them otherwise, start it with --rename_labels old=new"
                if self._task.has_classes
                else f"it has fewer than {MIN_PEOPLE} people"
            )
        if self._task.target_columns:
            scored = rare_values.without_scarce_targets(whole.examples, removed)
            whole = whole._replace(examples=scored)
        rare_values.say_removed(removed)
        return {("unseen", s): whole if s == "main" else whole.take(slice(0)) for s in SHARES}


def _require_enough_people(training: _Share) -> None:
    if count_people(training.examples.people) < MIN_PEOPLE:
        raise Misfit(
            f"it has fewer than {MIN_PEOPLE} people to train on, without its test rows and any "
            f"class that fewer than {MIN_PEOPLE} have"
        )
