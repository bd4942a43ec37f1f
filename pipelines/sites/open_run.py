"""One run at a site: its method, built from the site's own code, and its clients' state."""

import dataclasses
import functools
import logging
import re
import shutil
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from pipelines.clients.store import ClientStore
from pipelines.data.dataset import Dataset, Examples
from pipelines.evaluation.protocols import named_predictor
from pipelines.loading.encoder import rebuilt_encoder
from pipelines.options.commands import SitePolicy
from pipelines.options.registry import import_string
from pipelines.runs.checkpoint import (
    CLIENTS,
    ClientStates,
    Entry,
    State,
    state_file,
    write_checkpoint,
)
from pipelines.runs.ledger import LEDGER_FOLDER
from pipelines.runs.run import Run
from pipelines.sites.paths import RUNS
from pipelines.sites.site_rows import SiteRows
from pipelines.training.config import RunConfig, parse_training_options
from pipelines.training.initial_model import rebuilt_models
from pipelines.training.setup import setting_for
from tff_algos.runtime import ClientHandle
from tff_algos.runtime.backend import Threads
from tff_algos.runtime.backends.sites.worker import Message, Refusal, SiteWorker
from tff_algos.runtime.registry import Computations
from tff_algos.templates.method import Method
from tff_algos.templates.setting import Population
from tfx_artifacts.store import arrays, folders

_CACHE_MEGABYTES, _STAND_IN_ROWS = 1024, 2
_log = logging.getLogger("fedweave")


def require_allowed(options: dict[str, Any], policy: SitePolicy) -> None:
    """Raises `Refusal` unless the site's operator allows a run with these options."""
    if policy.methods and options["method"] not in policy.methods:
        raise Refusal(f"its operator allows only {', '.join(policy.methods)}")
    try:
        import_string(options["method"])
    except InputError:
        raise Refusal(
            f"it has no method {options['method']!r}. Install that method's package there, and "
            "restart the site"
        ) from None
    try:
        method, train, _, _ = parse_training_options(options)
    except InputError as error:  # it quotes only what the coordinator sent
        raise Refusal(f"its fedweave does not know these options. {error}".rstrip(".")) from None
    if method.pools_rows:
        raise Refusal("its rows never leave it")
    if not train.requested_features().keys() <= method.features:
        raise Refusal(f"{train.method} can't honour the run's options")
    if policy.max_epsilon and not 0 < (train.epsilon or 0) <= policy.max_epsilon:
        raise Refusal(
            f"its operator demands privacy, with --epsilon {policy.max_epsilon:g} or less"
        )
    if policy.require_secure_sum and not train.secure_sum:
        raise Refusal("its operator demands --secure_sum")


class SiteDataset(Dataset):
    """The federation's dataset as one site has it: everyone's roster, and only its own rows."""

    def __init__(self, site: str, plan: Message, rows: SiteRows) -> None:
        self._describe(plan["dataset"])
        self.path, self.clients, self._rows = rows.dataset.path, plan["clients"], rows
        part_of = {client["id"]: part for part, client in enumerate(rows.dataset.clients)}
        self.parts = {
            number: part_of[client["id_at_site"]]
            for number, client in enumerate(self.clients)
            if client["site"] == site
        }

    def read(self, *parts: int, share: str = "main") -> Examples:
        (number,) = parts
        return self._rows.read_reported(self.parts[number], share)


class OpenRun:
    """Checks a coordinator's plan against the site's policy, and then serves as its `SiteStore`."""

    def __init__(
        self,
        site: str,
        plan: Message,
        rows: SiteRows,
        state: Path,
        policy: SitePolicy,
        threads: Threads,
    ) -> None:
        require_allowed(plan["options"], policy)
        if not re.fullmatch("[0-9a-f]{16}", plan["run"]):
            raise Refusal("the run has no valid name")
        self._folder = state / RUNS / plan["run"]
        self._dataset = SiteDataset(site, plan, rows)
        load_weights = functools.partial(arrays.nested, plan["encoder_weights"])
        encoder, clients = rebuilt_encoder(plan["encoding"], load_weights), len(self._dataset.parts)
        self._store = ClientStore(self._dataset, encoder, self._folder, _CACHE_MEGABYTES, clients)
        computations: Computations = {}
        if plan["method"]:
            method = self._build_method(plan["method"], plan["options"])
            self._store = self._store.with_members(method.process.client)
            computations = method.computations()
        self.worker = SiteWorker(site, len(plan["dataset"]["sites"]), computations, self, threads)
        what = "Training" if computations else "Answering queries for"
        _log.info("%s %s, in the run %s.", what, plan["options"]["method"], plan["run"])

    def _build_method(self, sent: Message, options: dict[str, Any]) -> Method:
        """Builds the coordinator's method again, from this site's installed code."""
        method_class, train, local, method_options = parse_training_options(options)
        population = Population(**sent["population"])
        config = RunConfig(
            method_class, self._dataset, population, sent["model"], train, local, method_options
        )
        load_weights = functools.partial(arrays.nested, sent["starts"])
        starts = rebuilt_models(sent["specs"], load_weights)
        setting = setting_for(config, starts, self._stand_in_rows, None, plan=sent["plan"])
        return method_class(setting, method_options)

    def load(self, handle: ClientHandle) -> object:
        arguments: dict[str, Any] = dict(handle.arguments)
        if handle.client not in self._dataset.parts:
            raise Refusal("it was asked for another site's client")
        if handle.kind == "state":
            entry = self._entry(handle.client, arguments["sha256"])
            if not (self._folder / CLIENTS / entry.file).exists():
                raise Refusal("its --state folder has lost a client's state. Restore that folder")
            handle = dataclasses.replace(handle, arguments=tuple(entry._asdict().items()))
        elif handle.kind != "member" and arguments:  # a sample could be a single row
            raise Refusal("it was asked for a sample of its rows")
        return self._store.load(handle)

    def keep(self, client: int, state: State) -> str:
        """Saves a client's new state, and returns its SHA-256."""
        states = ClientStates(self._folder / CLIENTS, {})
        states.save(client, self._dataset.clients[client]["id"], 0, state)
        states.seal()  # before the coordinator can commit it
        return states.entries[client].sha256

    def remove_states_but(self, listed: list[tuple[int, str]]) -> None:
        """Removes the states that no checkpoint lists, at the coordinator or here."""
        kept = [self._entry(*pair) for pair in listed if pair[0] in self._dataset.parts]
        if folders.kind_of(self._folder) == "run":
            kept += [entry for _, entry in Run(self._folder).listed_states()]
        ClientStates(self._folder / CLIENTS, {}).remove_all_but(kept)

    def write_run(self, sent: Message) -> None:
        """Makes the folder of states a run, from which `export` takes a client's own model."""
        folder, manifest, parts = self._folder, sent["manifest"], self._dataset.parts
        named_predictor(manifest["predictor"])  # which refuses a model that is not trusted
        if manifest.get("encoder"):
            ModelSpec.from_json(manifest["encoder"]).build()
        entries = {n: self._entry(n, digest) for n, digest in sent["states"] if n in parts}
        ids = {self._dataset.clients[number]["id"] for number in parts}
        if everyone := manifest["predictor"].get("clients"):
            manifest["predictor"]["clients"] = {id: everyone[id] for id in everyone if id in ids}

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

    def _entry(self, client: int, digest: str) -> Entry:
        """Finds a state's file from its checksum, so that the coordinator can name no path."""
        file = state_file(client, 0, bytes.fromhex(digest).hex())
        return Entry(self._dataset.clients[client]["id"], file, digest)

    def _stand_in_rows(self, pool: str) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns zeros in the shape of the server's rows, which a site never gets. Building the
        method also builds the server's distillation, which needs that shape but never runs here."""
        if pool == "pretrain":
            raise Refusal("the method's clients would need rows that only the server has")
        x, y = self._store.load(ClientHandle(next(iter(self._dataset.parts)), "rows"))
        return tf.zeros_like(x[:_STAND_IN_ROWS]), tf.zeros_like(y[:_STAND_IN_ROWS])
