"""One run at a site: its method, built from the site's own code, and its clients' state."""

import functools
import logging
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from pipelines.clients.store import ClientStore
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import named_predictor
from pipelines.loading.encoder import rebuilt_encoder
from pipelines.runs.checkpoint import CLIENTS, ClientStates, State, write_checkpoint
from pipelines.runs.ledger import LEDGER_FOLDER, is_private
from pipelines.runs.run import Run
from pipelines.sites.party_states import PartyStates
from pipelines.sites.party_store import PLACE_BITS, InnerClients, PartyStore
from pipelines.sites.paths import RUNS
from pipelines.sites.protocol import printable_line
from pipelines.sites.site_dataset import Roster
from pipelines.sites.site_rows import HeldOutRows, SiteRows
from pipelines.training.config import RunConfig, parse_training_options
from pipelines.training.initial_model import rebuilt_models
from pipelines.training.setup import setting_for
from tff_algos.runtime import ClientHandle
from tff_algos.runtime.backend import Threads
from tff_algos.runtime.backends.sites.gate import Gate, Refusal
from tff_algos.runtime.backends.sites.worker import Message, SiteWorker
from tff_algos.runtime.registry import Computations
from tff_algos.templates.method import Method
from tff_algos.templates.setting import Population
from tfx_artifacts.store import arrays, folders

_STAND_IN_ROWS = 2
_NOBODY = -1  # in place of the party that trains, at a site that is held out
_log = logging.getLogger("fedweave")


class OpenRun:
    """Builds a coordinator's plan, and then serves as the `SiteStore` of its `worker`."""

    def __init__(
        self, site: str, plan: Message, rows: SiteRows, state: Path, gate: Gate, threads: Threads
    ) -> None:
        if not re.fullmatch("[0-9a-f]{16}", plan["run"]):
            raise Refusal("the run has no valid name")
        if plan["options"].get("privacy_unit") == "person":
            if not gate.budget:  # nothing else would protect the unscreened rows
                raise Refusal("it keeps no privacy budget for this run")
            if rows.dataset.rows_overlap:
                raise Refusal("its windows overlap, and no --group_column says whose they are")
            rows = rows.for_person_privacy()
        self._folder = state / RUNS / plan["run"]
        self._roster = Roster(plan["dataset"], plan["clients"], rows.dataset.path)
        if site in self._roster.manifest["held_out_sites"]:
            rows = HeldOutRows.of(rows)
        roles = _roles_of_parties(site, plan["clients"], rows)
        self._training = next((party for party, role in roles.items() if role == "train"), _NOBODY)
        # Differential privacy clips what a whole party sends, so there the party is one client.
        self._clients = InnerClients(rows, roles, are_merged=is_private(plan["options"]))
        self._states = PartyStates(self._folder, self._training_ids(site, rows.dataset))
        load_weights = functools.partial(arrays.nested, plan["encoder_weights"])
        encoder = rebuilt_encoder(plan["encoding"], load_weights)
        self._store: ClientStore = PartyStore(self._clients, encoder, self._folder)
        computations: Computations = {}
        if plan["method"] and self._training != _NOBODY:
            method = self._build_method(plan["method"], plan["options"])
            self._store = self._store.with_members(method.process.client)
            computations = method.computations()
        self.worker = SiteWorker(computations, self, threads, gate)
        what = "Training" if computations else "Answering queries"
        _log.info("%s for %s, with the id %s.", what, printable_line(plan["purpose"]), plan["run"])

    def _build_method(self, sent: Message, options: dict[str, Any]) -> Method:
        """Builds the coordinator's method again, from this site's installed code."""
        method_class, train, local, method_options = parse_training_options(options)
        population = Population(**sent["population"])
        config = RunConfig(
            method_class, self._roster, population, sent["model"], train, local, method_options
        )
        load_weights = functools.partial(arrays.nested, sent["starts"])
        starts = rebuilt_models(sent["specs"], load_weights)
        setting = setting_for(config, starts, self._stand_in_rows, None, plan=sent["plan"])
        return method_class(setting, method_options)

    def clients_in(self, handle: ClientHandle) -> list[ClientHandle]:
        """Returns a handle for each client inside the party. Some may have no rows in a share."""
        arguments: dict[str, Any] = dict(handle.arguments)
        if handle.client not in self._clients.by_party:
            raise Refusal("it was asked for another site's rows")
        if handle.kind in ("member", "state"):
            if (handle.client, handle.split) != (self._training, "main"):  # those are unscreened
                raise Refusal("it was asked to train on rows that are held out")
        elif arguments:  # a sample could be a single row
            raise Refusal("it was asked for a sample of its rows")
        inner = []
        for place, number in enumerate(self._clients.by_party[handle.client]):
            given = dict(arguments)
            if handle.kind == "member" and "id" in given:  # a method may choose the seeds
                given["id"] += place << PLACE_BITS
            inner.append(ClientHandle(number, handle.kind, handle.split, tuple(given.items())))
        return inner

    def load(self, handle: ClientHandle) -> object:
        """Loads what one of the handles from `clients_in` names."""
        if handle.kind == "state":
            receipt = str(dict(handle.arguments)["sha256"])
            return self._states.load(receipt, handle.client >> PLACE_BITS)
        return self._store.load(handle)

    def people(self, handle: ClientHandle) -> np.ndarray:
        """Returns the number of the person behind each of a client's encoded rows."""
        return self._store.people(handle.client, handle.split)

    def keep(self, party: int, states: list[State]) -> str:
        """Saves the new states of a party's clients, and returns one receipt for them."""
        if party != self._training:
            raise Refusal("it was asked to keep a state for clients that don't train")
        return self._states.keep(states)

    def remove_states_but(self, listed: list[tuple[int, str]]) -> None:
        """Removes the states that no checkpoint lists, at the coordinator or here."""
        is_run = folders.kind_of(self._folder) == "run"
        here = [entry for _, entry in Run(self._folder).listed_states()] if is_run else []
        self._states.remove_all_but(self._receipts(listed), here)

    def write_run(self, sent: Message) -> None:
        """Makes the folder of states a run, from which `export` takes a client's own model."""
        folder, manifest, ids = self._folder, sent["manifest"], self._states.ids
        named_predictor(manifest["predictor"])  # which refuses a model that is not trusted
        if manifest.get("encoder"):
            ModelSpec.from_json(manifest["encoder"]).build()
        entries = {}
        for receipt in self._receipts(sent["states"]):
            entries = dict(zip(ids, self._states.entries(receipt), strict=True))
        if parties := manifest["predictor"].get("clients"):  # its clients are all like the party
            _, *settings = parties[self._roster.clients[self._training]["id"]]
            manifest["predictor"]["clients"] = {id: [n, *settings] for n, id in ids.items()}

        (folder / folders.MANIFEST).unlink(missing_ok=True)  # it is no run until the copy is whole
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        arrays.save(folder / "fixed.npz", sent["fixed"])
        if sent["ledger"]:
            folders.write_manifest(folder / LEDGER_FOLDER, "ledger", sent["ledger"])
        listed = ClientStates(folder / CLIENTS, entries)
        last = folder / "checkpoints" / f"{len(sent['history']) - 1:07}"
        write_checkpoint(last, sent["state"], sent["history"], listed, folder / "frozen.npz", 0)
        checksums = folders.checksums(folder, [folder / "fixed.npz"])
        folders.write_manifest(folder, "run", {**manifest, "sha256": checksums})
        _log.info(
            "Export this site's own model with `fedweave export %s --client ID --out MODEL`.",
            folder,
        )

    def _training_ids(self, site: str, dataset: Dataset) -> dict[int, str]:
        """Names the clients that train. A single one has the party's number."""
        if self._training == _NOBODY:
            return {}
        ids = {part: dataset.clients[part]["id"] for part in dataset.numbers("train")}
        if len(self._clients.by_party[self._training]) > 1:
            return ids
        return {self._training: site if len(ids) > 1 else next(iter(ids.values()))}

    def _receipts(self, listed: list[tuple[int, str]]) -> list[str]:
        return [receipt for party, receipt in listed if party == self._training]

    def _stand_in_rows(self, pool: str) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns zeros in the shape of the server's rows, which a site never gets. Building the
        method also builds the server's distillation, which needs that shape but never runs here."""
        if pool == "pretrain":
            raise Refusal("the method's clients would need rows that only the server has")
        x, y = self._store.load(ClientHandle(self._training, "rows"))
        x, y = (tf.zeros([_STAND_IN_ROWS, *rows.shape[1:]], rows.dtype) for rows in (x, y))
        return x, y


def _roles_of_parties(site: str, roster: list[Message], rows: SiteRows) -> dict[int, str]:
    """Returns the role of each of this site's parties, by its number in the roster."""
    listed = {number: entry for number, entry in enumerate(roster) if entry["site"] == site}
    roles = {
        n: "train" if entry["role"] == "anchor" else entry["role"] for n, entry in listed.items()
    }
    held = {party["role"]: party["clients"] for party in rows.parties()}
    # An earlier release listed clients. Such an entry is a party only if it is the one client.
    is_by_client = any("id_at_site" in entry for entry in listed.values())
    if len(set(roles.values())) < len(roles) or (is_by_client and held["train"] > 1):
        raise Refusal(
            "an earlier release began this run, and listed the clients inside the site one by "
            "one. Their ids and updates now stay there. Start a new run from this one, with "
            "`--init RUN`"
        )
    if not roles or not set(roles.values()) <= held.keys():
        raise Refusal("the run lists other parties than it has")
    return roles
