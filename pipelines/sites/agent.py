"""A site's agent: holds one file, and answers what its operator allows.

Every message that leaves a site is made and logged here. `Agent._dispatch` lists them all.
"""

import contextlib
import dataclasses
import hashlib
import logging
import re
import secrets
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
from pipelines.options.commands import SitePolicy
from pipelines.options.registry import load_method
from pipelines.sites import measuring, noisy_statistics
from pipelines.sites.budget import SiteAccount
from pipelines.sites.message_log import MessageLog
from pipelines.sites.open_run import OpenRun
from pipelines.sites.paths import RUNS, SITE_DATA
from pipelines.sites.policy import demands, only_names, require_allowed
from pipelines.sites.protocol import PROTOCOL, printable_line
from pipelines.sites.site_rows import Misfit, Schema, SiteFile
from pipelines.training.config import parse_training_options
from tff_algos import runtime
from tff_algos.runtime.backend import Threads
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.gate import Budget, Gate, Refusal
from tff_algos.runtime.registry import title_of
from tfx_artifacts.store import folders

_GATE_RECORD = "gate.json"
_NOT_AT_A_SITE = ("server_data", "server_share", "anchors", "domains", "data_shares")
_PLANS = ("agree", "open")
_log = logging.getLogger("fedweave")
Send = Callable[[bytes], None]


@contextlib.contextmanager
def open_agent(
    site: str,
    input: str | PathLike[str],
    state: Path,
    options: dict[str, Any],
    earlier_secret: str | None = None,
) -> Iterator["Agent"]:
    """Reads the site's file, and locks its `state` folder.

    The file's fingerprint is keyed with a secret that `state` keeps. It also keeps any
    `earlier_secret` of the site's kit, for the runs that began with that.
    """
    policy_names = {field.name for field in dataclasses.fields(SitePolicy)}
    policy = SitePolicy(**{name: options[name] for name in options.keys() & policy_names})
    for method in policy.methods:
        load_method(method)
    if unusable := [name for name in _NOT_AT_A_SITE if options.get(name)]:
        raise InputError(f"--{unusable[0]} is not for a site. Leave it out.")
    reading = partition_options({name: options[name] for name in options.keys() - policy_names})
    described = {"site": site, "secret": secrets.token_hex(), "earlier_secrets": []}
    with folders.locked_output_dir(state, "site", described, "--state"):
        stored = folders.read_manifest(state, "site")
        if (owner := stored["site"]) != site:
            raise InputError(f"{state} is the state of the site {owner}. Choose another --state.")
        state.chmod(0o700)
        earlier = [*dict.fromkeys(filter(None, [*stored["earlier_secrets"], earlier_secret]))]
        folders.write_manifest(state, "site", stored | {"earlier_secrets": earlier})
        keys = [stored["secret"].encode(), *map(bytes.fromhex, earlier)]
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
            contextlib.closing(Agent(site, file, state, keys, policy)) as agent,
        ):
            yield agent


class _Reply(NamedTuple):
    """An answer, and what the log of messages says of it."""

    kind: str
    subject: str
    content: bytes


def _failure(reason: str) -> _Reply:
    return _Reply("failure", reason, wire.encode({"failed": reason}))


class _Opened(NamedTuple):
    """An agreement or a run that the site's policy has allowed."""

    gate: Gate
    work: measuring.Agreement | OpenRun


class Agent:
    """Works on one request at a time, in the order of their arrival.

    Attributes:
        log: All that the site has sent.
        problem: Why the site could not write the last time it tried, or None.
    """

    def __init__(
        self, site: str, file: SiteFile, state: Path, keys: list[bytes], policy: SitePolicy
    ) -> None:
        self._site, self._file, self._state = site, file, state
        self._keys, self._secret, self._policy = keys, keys[0], policy
        self.log = MessageLog(state, policy.audit_megabytes)
        self.problem: str | None = None
        self._account = SiteAccount(state, policy)
        self._runtime = runtime.LocalRuntime(1)
        self._threads = Threads(runtime.usual_workers(), runtime.gpus())
        self._queue = futures.ThreadPoolExecutor(1, "fedweave-site", repair_eager_mode)
        self._recent = wire.RecentArrays()
        self._opened: dict[str, _Opened] = {}  # only the latest, by the name of its plan
        self._run = self._purpose = ""  # of the request in hand, for the log
        self._purposes: dict[str, tuple[str, str]] = {}  # likewise only the latest plan's
        self._last_digest, self._last_reply = b"", _failure("")

    def submit(self, content: bytes, send: Send) -> None:
        """Queues a request, and returns at once. Its answer is passed to `send`."""
        self._queue.submit(lambda: send(self._logged(self._answer(content))))

    def submit_failure(self, reason: str, send: Send) -> None:
        """Answers a request that could not be received."""
        _log.error("This site can't take part: %s.", reason)
        self._queue.submit(lambda: send(self._logged(_failure(reason))))

    def close(self) -> None:
        self._queue.shutdown(cancel_futures=True)
        self._threads.close()
        self._runtime.close()

    @contextlib.contextmanager
    def watching_disk(self) -> Iterator[None]:
        """Turns a failure to write in the block into the site's `problem`."""
        try:
            yield
        except (InputError, OSError) as error:
            self._note_problem(error)
        else:
            self.problem = None

    def _note_problem(self, error: Exception) -> str:
        is_full = getattr(error, "errno", None) in folders.DISK_FULL
        problem = "its disk is full" if is_full else "it can't use its --state folder"
        if problem != self.problem:
            _log.error("%s", folders.unusable(error) if isinstance(error, OSError) else error)
        self.problem = problem
        return problem

    def _answer(self, content: bytes) -> _Reply:
        if (digest := hashlib.sha256(content).digest()) != self._last_digest:  # else it is a repeat
            self._last_digest, self._last_reply = digest, self._reply(content)
        return self._last_reply

    def _logged(self, reply: _Reply) -> bytes:
        """Returns what may be sent. Nothing leaves that is not in the log, but why that is so."""
        try:
            self.log.add(reply.kind, reply.subject, self._run, self._purpose, reply.content)
        except (InputError, OSError) as error:
            return _failure(self._note_problem(error)).content
        return reply.content

    def _reply(self, content: bytes) -> _Reply:
        try:
            request = wire.decode(content, self._recent)
            if request["protocol"] != PROTOCOL:
                raise Refusal("it runs another version of fedweave")
            kind, body, plan = request["kind"], request["body"], request["plan"]
            if kind in _PLANS:
                self._purposes = {plan: (str(body.get("run", "")), str(body["purpose"]))}
            self._run, self._purpose = self._purposes.get(plan, ("", ""))
            if plan and kind not in _PLANS and plan not in self._opened:
                raise wire.UnknownArray
            subject = title_of(body["computation"]) if kind == "pass" else ""
            with runtime.installed(self._runtime), trust.only(self._policy.trust):
                answer = self._dispatch(kind, body, plan)
            return _Reply(kind, subject, wire.encode({"answer": answer}))
        except wire.UnknownArray:
            return _Reply("restarted", "", wire.encode({"restarted": True}))
        except (Refusal, Misfit, trust.Untrusted) as refusal:
            _log.warning("This site can't take part: %s.", refusal)
            return _Reply("refusal", str(refusal), wire.encode({"refused": str(refusal)}))
        except Exception as error:  # its text may quote a cell, so none of it is sent
            if isinstance(error, OSError):
                return _failure(self._note_problem(error))
            _log.error("%s", error, exc_info=not isinstance(error, InputError))
            return _failure("it met an error, which its own output shows")

    def _dispatch(self, kind: str, body: Any, plan: str) -> object:
        """Returns an answer. It comes from the gate or the budget, or holds no more than names."""
        if kind in _PLANS:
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
                _log.error("The run has stopped. %s", printable_line(body))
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
        work = measuring.Agreement(self._file, plan["options"], self._site in plan["held_out"])
        return _Opened(self._gate(plan), work)

    def _open(self, plan: dict[str, Any]) -> _Opened:
        manifest = plan["dataset"]
        require_allowed(plan["options"], self._policy, len(manifest["sites"]))
        if not re.fullmatch("[0-9a-f]{16}", plan["run"]):
            raise Refusal("the run has no valid name")
        self._read_again()
        readings = self._file.readings(Schema(*manifest["schema"]))
        began = manifest["sites"].get(self._site)
        same = (rows for rows in readings if began in map(rows.fingerprint, self._keys))
        if not (rows := next(same, None)):
            raise Refusal("its file, or the way it is read, has changed since the run began")
        record = self._state / RUNS / plan["run"] / _GATE_RECORD
        gate = self._gate(plan, record, self._account.budget_for(plan))
        return _Opened(gate, OpenRun(self._site, plan, rows, self._state, gate, self._threads))

    def _gate(
        self, plan: dict[str, Any], record: Path | None = None, budget: Budget | None = None
    ) -> Gate:
        _, train, local, _ = parse_training_options(plan["options"])
        return Gate(
            self._site,
            hides_own_terms=self._policy.require_secure_sum,
            hides_updates=train.secure_sum,
            hides_nobody=plan.get("hides_nobody", False),
            record=record,
            budget=budget,
            max_examples=local.max_examples,
            update_clip=train.update_clip,
        )

    def _read_again(self) -> None:
        """Reads the file anew, so that no row is used after it has been deleted."""
        self._file.refresh()
        measuring.require_header(self._file.dataset)
