"""`site`: holds one file, dials the coordinator, and answers what its operator allows.

Every message that leaves a site is made and logged here. `Agent._dispatch` lists them all.
"""

import contextlib
import csv
import dataclasses
import datetime
import functools
import hashlib
import itertools
import logging
import os
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from keras_models.base import trust
from keras_models.base.errors import InputError
from keras_models.core.tensorflow_compat import repair_eager_mode
from pipelines.data.options import partition_options
from pipelines.data.storage import escape
from pipelines.options.commands import SitePolicy
from pipelines.options.registry import load_method
from pipelines.sites import flare, measuring, noisy_statistics
from pipelines.sites.budget import SiteAccount
from pipelines.sites.kits import TRAINER, Kit
from pipelines.sites.open_run import OpenRun
from pipelines.sites.paths import RUNS, SITE_DATA
from pipelines.sites.policy import demands, only_names, require_allowed
from pipelines.sites.session import PROTOCOL
from pipelines.sites.site_rows import Misfit, Schema, SiteFile
from pipelines.training.config import parse_training_options
from tff_algos import runtime
from tff_algos.runtime.backend import Threads
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.gate import Budget, Gate, Refusal
from tff_algos.runtime.registry import title_of
from tfx_artifacts.store import folders

_POLL_SECONDS, _POLLS_A_CHECK = 0.5, 6
MESSAGES, _GATE_RECORD = "messages.csv", "gate.json"
_NOT_AT_A_SITE = ("server_data", "server_share", "anchors", "domains", "data_shares")
_log = logging.getLogger("fedweave")


def site(
    kit: str | PathLike[str], input: str | PathLike[str], state: str | PathLike[str], **options: Any
) -> None:
    """Works on this site's rows for the coordinator, until it is interrupted.

    Args:
        kit: This site's folder from `provision`.
        input: The file or folder with the site's rows, as `partition` takes it.
        state: The folder for all that the site keeps: its rows, private models and messages.
        **options: The flags of `fedweave site`, such as `label="disease"` or `max_epsilon=4`.
    """
    opened, revoked = Kit(Path(kit), of_site=True), threading.Event()
    secret = opened.file("client.key").read_bytes()
    flare.check_coordinator(opened)
    with (
        open_agent(opened.site, input, Path(state), secret, options) as agent,
        flare.open_cell(opened, opened.site) as cell,
        contextlib.suppress(KeyboardInterrupt),
    ):

        def answer(sender: str, ticket: str, request: bytes | None) -> None:
            if request and sender == TRAINER:
                agent.submit(request, functools.partial(flare.post, cell, TRAINER, ticket))

        flare.on_post(cell, answer)
        cell.core_cell.register_request_cb(flare.CHANNEL, flare.REVOKED, lambda _: revoked.set())
        cell.start()
        was_connected = None
        for poll in itertools.count(1):
            if revoked.wait(_POLL_SECONDS):
                raise InputError(f"The coordinator has revoked {opened.site}. Ask its operator.")
            if (is_connected := cell.is_cell_connected(flare.SERVER)) != was_connected:
                verb = "Connected to" if is_connected else "Waiting for"
                _log.info("%s the coordinator at %s.", verb, opened.address)
            if not (was_connected := is_connected) and not poll % _POLLS_A_CHECK:
                flare.check_coordinator(opened)


@contextlib.contextmanager
def open_agent(
    site: str,
    input: str | PathLike[str],
    state: Path,
    secret: bytes | None,
    options: dict[str, Any],
) -> Iterator["Agent"]:
    """Reads the site's file, and locks its `state` folder. `secret` is the key of the file's
    fingerprint. Without one, the site makes a secret, and keeps it in `state`."""
    policy_names = {field.name for field in dataclasses.fields(SitePolicy)}
    policy = SitePolicy(**{name: options[name] for name in options.keys() & policy_names})
    for method in policy.methods:
        load_method(method)
    if unusable := [name for name in _NOT_AT_A_SITE if options.get(name)]:
        raise InputError(f"--{unusable[0]} is not for a site. Leave it out.")
    reading = partition_options({name: options[name] for name in options.keys() - policy_names})
    described = {"site": site, "secret": secrets.token_hex()}
    with folders.locked_output_dir(state, "site", described, "--state"):
        stored = folders.read_manifest(state, "site")
        if (owner := stored["site"]) != site:
            raise InputError(f"{state} is the state of the site {owner}. Choose another --state.")
        state.chmod(0o700)
        secret = secret or stored["secret"].encode()
        file = SiteFile(site, input, reading, state / SITE_DATA)
        measuring.require_header(file.dataset)
        rows = f"{file.dataset.manifest['examples']:,}"
        _log.info("%s holds %s rows. Read without the other sites, its file gives:", site, rows)
        for note in file.dataset.manifest["notes"]:
            _log.info("  %s", note)
        if file.dataset.pools["global_test"]["examples"]:
            _log.info(
                "The file's test split is not used. Each client is tested on a part of its rows."
            )
        # After each product in the gate, NumPy's threads would spin on the cores that train.
        with (
            threadpool_limits(1, "blas"),
            contextlib.closing(Agent(site, file, state, secret, policy)) as agent,
        ):
            yield agent


class _Opened(NamedTuple):
    """An agreement or a run that the site's policy has allowed."""

    gate: Gate
    work: measuring.Agreement | OpenRun


class Agent:
    """Works on one request at a time, in the order of their arrival."""

    def __init__(
        self, site: str, file: SiteFile, state: Path, secret: bytes, policy: SitePolicy
    ) -> None:
        self._site, self._file, self._state = site, file, state
        self._secret, self._policy = secret, policy
        self._account = SiteAccount(state, policy)
        self._runtime = runtime.LocalRuntime(1)
        self._threads = Threads(len(os.sched_getaffinity(0)))
        self._queue = futures.ThreadPoolExecutor(1, "fedweave-site", repair_eager_mode)
        self._recent = wire.RecentArrays()
        self._opened: dict[str, _Opened] = {}  # only the latest, by the name of its plan
        self._last_digest, self._last_reply = b"", ("", "", b"")

    def submit(self, content: bytes, send: Callable[[bytes], None]) -> None:
        """Queues a request, and returns at once. Its answer is passed to `send`."""
        self._queue.submit(lambda: send(self._answer(content)))

    def close(self) -> None:
        self._queue.shutdown(cancel_futures=True)
        self._threads.close()
        self._runtime.close()

    def _answer(self, content: bytes) -> bytes:
        if (digest := hashlib.sha256(content).digest()) != self._last_digest:  # else it is a repeat
            self._last_digest, self._last_reply = digest, self._reply(content)
        kind, subject, answer = self._last_reply
        try:
            self._record(kind, subject, len(answer))
        except OSError as error:
            _log.error("%s", folders.unusable(error))
            return wire.encode({"refused": "it can't write its log of messages"})
        return answer

    def _reply(self, content: bytes) -> tuple[str, str, bytes]:
        """Returns the answer's kind and subject, for the log of messages, and the answer."""
        try:
            request = wire.decode(content, self._recent)
            if request["protocol"] != PROTOCOL:
                raise Refusal("it runs another version of fedweave")
            kind, body, plan = request["kind"], request["body"], request["plan"]
            if plan and kind not in ("agree", "open") and plan not in self._opened:
                raise wire.UnknownArray
            subject = title_of(body["computation"]) if kind == "pass" else ""
            with runtime.installed(self._runtime), trust.only(self._policy.trust):
                return kind, subject, wire.encode({"answer": self._dispatch(kind, body, plan)})
        except wire.UnknownArray:
            return "restarted", "", wire.encode({"restarted": True})
        except (Refusal, Misfit, trust.Untrusted) as refusal:
            reason = str(refusal)
            _log.warning("This site can't take part: %s.", reason)
        except Exception as error:  # its text may quote a cell, so none of it is sent
            reason = "it met an error, which its own output shows"
            _log.error("%s", error, exc_info=not isinstance(error, InputError))
        return "refusal", reason, wire.encode({"refused": reason})

    def _dispatch(self, kind: str, body: Any, plan: str) -> object:
        """Returns an answer. It comes from the gate or the budget, or holds no more than names."""
        if kind in ("agree", "open"):
            self._opened = {}
            self._opened[plan] = self._agree(body) if kind == "agree" else self._open(body)
            return None
        gate, work = self._opened.get(plan, (None, None))
        match kind, gate, work:
            case "pass", Gate(), OpenRun():
                return work.worker.run_pass(body)  # which hands all uploads to the gate
            case "secure_sum", Gate(), _:
                return gate.secure_step(body)
            case "statistics", Gate(), measuring.Agreement():
                return gate.offer_statistics(*work.terms(body), question=body)
            case noisy_statistics.KIND, Gate(), measuring.Agreement():
                return noisy_statistics.answer(body, self._account, self._file, self._secret, gate)
            case "describe", _, measuring.Agreement():
                return only_names(work.describe()) | demands(self._policy)
            case "measure", Gate(), measuring.Agreement():
                require_allowed(work.options, self._policy, body["sites"])  # fewer may be left
                told = only_names(work.measure(body["schema"], self._secret))
                return told | {"outline": gate.show_outline(work.outline)}
            case "compare", _, measuring.Agreement():
                return only_names(work.compare(self._site, body))
            case "stopped", _, measuring.Agreement():
                _log.error("The run has stopped. %s", "".join(filter(str.isprintable, body[:2000])))
            case "fit", _, measuring.Agreement():
                work.fit(body)
            case "committed", _, OpenRun():
                work.remove_states_but(body)
            case "finished", _, OpenRun():
                work.write_run(body)
            case _ if kind != "ping":
                raise Refusal("its fedweave does not know that request")
        return None

    def _agree(self, plan: dict[str, Any]) -> _Opened:
        require_allowed(plan["options"], self._policy, plan["sites"])
        self._account.require_affordable(plan["options"])
        self._read_again()
        return _Opened(
            self._gate(plan["options"]), measuring.Agreement(self._file, plan["options"])
        )

    def _open(self, plan: dict[str, Any]) -> _Opened:
        manifest = plan["dataset"]
        require_allowed(plan["options"], self._policy, len(manifest["sites"]))
        if not re.fullmatch("[0-9a-f]{16}", plan["run"]):
            raise Refusal("the run has no valid name")
        self._read_again()
        readings = self._file.readings(Schema(*manifest["schema"]))
        began = manifest["sites"].get(self._site)
        if not (rows := next((r for r in readings if r.fingerprint(self._secret) == began), None)):
            raise Refusal("its file, or the way it is read, has changed since the run began")
        record = self._state / RUNS / plan["run"] / _GATE_RECORD
        gate = self._gate(plan["options"], record, self._account.budget_for(plan))
        return _Opened(gate, OpenRun(self._site, plan, rows, self._state, gate, self._threads))

    def _gate(
        self, options: dict[str, Any], record: Path | None = None, budget: Budget | None = None
    ) -> Gate:
        _, train, local, _ = parse_training_options(options)
        return Gate(
            self._site,
            hides_own_terms=self._policy.require_secure_sum,
            hides_updates=train.secure_sum,
            record=record,
            budget=budget,
            max_examples=local.max_examples,
            update_clip=train.update_clip,
        )

    def _read_again(self) -> None:
        """Reads the file anew, so that no row is used after it has been deleted."""
        self._file.refresh()
        measuring.require_header(self._file.dataset)

    def _record(self, kind: str, subject: str, size: int) -> None:
        with (self._state / MESSAGES).open("a", newline="", encoding="utf-8") as file:
            rows = [] if file.tell() else [["time", "kind", "subject", "bytes"]]
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
            rows.append([now, escape(kind), escape(subject), str(size)])
            csv.writer(file).writerows(rows)
