"""Asks many sites at once, and decides when to go on without those that don't answer."""

import dataclasses
import enum
import functools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

from keras_models.base.errors import InputError
from pipelines.sites.protocol import PROTOCOL, Link, SiteFailed, SiteRefused, printable_line
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.driver import Ask

T = TypeVar("T")
# A request with no answer is sent again after this long, and a large one later. The link itself
# notices a lost connection, so the usual cause is a site that is still at work.
_FIRST_WAIT_SECONDS, _WAIT_SECONDS_PER_BYTE = 30.0, 1e-5
_RETRY_SECONDS, _NOTICE_SECONDS, _REMINDER_SECONDS = 0.1, 10, 600
_log = logging.getLogger("fedweave")


class Plan(NamedTuple):
    """What a site must accept before any other request. It is sent again after a restart."""

    name: str
    content: dict[str, Any]
    kind: str = "open"  # for a run; or "agree", for the agreement on a dataset


class Wait(enum.IntEnum):
    """Whose answers a request still waits for once the timeout has passed."""

    FOR_PRESENT = 0  # nobody's, while the minimum of sites is present; as for scores
    FOR_MINIMUM = 1  # also the minimum's, of the sites that were asked; as for a round
    FOR_ALL = 2


class _Stopped(Exception):
    """Nobody waits for the answer any more."""


class _Site:
    """The conversation with one site. It has one thread, so that requests stay in order."""

    def __init__(self, name: str, link: Link) -> None:
        self.name, self._link = name, link
        self.thread = futures.ThreadPoolExecutor(1, f"fedweave-{name}")
        self.bytes_down = self.bytes_up = 0
        self._recent, self._opened = wire.RecentArrays(), ""
        self._wait = _FIRST_WAIT_SECONDS  # doubles whenever it was too short for this site

    def ask(self, plan: Plan | None, stop: threading.Event, kind: str, body: object) -> Any:
        while True:
            if plan and self._opened != plan.name:
                opened = self._exchange(plan.kind, plan.content, plan.name, stop)
                self._opened = plan.name if "answer" in opened else ""
            elif "answer" in (reply := self._exchange(kind, body, plan and plan.name, stop)):
                return reply["answer"]

    def _exchange(
        self, kind: str, body: object, plan: str | None, stop: threading.Event
    ) -> dict[str, Any]:
        """Sends a request until it is answered. A site answers a repeat from memory."""
        if stop.is_set():
            raise _Stopped
        head = {"protocol": PROTOCOL, "nonce": secrets.token_bytes(8), "kind": kind, "plan": plan}
        content = wire.encode({**head, "body": body}, self._recent)
        while True:
            started, seconds = time.monotonic(), self._wait + _WAIT_SECONDS_PER_BYTE * len(content)
            if (answer := self._link.ask(self.name, content, seconds, stop)) is not None:
                break
            if stop.wait(_RETRY_SECONDS):
                self._recent.clear()
                raise _Stopped
            if time.monotonic() - started >= seconds:
                self._wait = 2 * seconds
                self.bytes_down += len(content)
        self.bytes_down += len(content)
        self.bytes_up += len(answer)
        try:
            reply = dict(wire.decode(answer))
        except (wire.UnknownArray, TypeError, ValueError):
            reply = {}
        if "restarted" in reply:
            self._recent.clear()
            self._opened = ""
        elif "answer" not in reply:
            if "refused" in reply:
                raise SiteRefused(printable_line(reply["refused"]))
            raise SiteFailed(printable_line(reply.get("failed", "its answer is malformed")))
        return reply


@dataclasses.dataclass
class Group:
    """Some of a session's sites, in the form that sums and rounds take."""

    names: list[str]
    gather: Callable[..., Any]


class Session:
    """One command's use of a federation's sites.

    A site that misses `timeout` is absent until it answers again. `wait` says when work can go on
    without the absent sites. It never does while fewer than `minimum` sites are present.
    While `spares_misfits` is set, a site that refuses does not count against that minimum.
    """

    def __init__(self, link: Link, names: list[str], minimum: int, timeout: float) -> None:
        self.names, self.minimum, self._timeout = names, minimum, timeout
        self.wait, self.spares_misfits, self._link = Wait.FOR_ALL, False, link
        self.progress = link.progress
        self.plan: Plan | None = None  # a site gets it before its next request
        self.refusals: dict[str, str] = {}  # such a site is not asked again
        self._sites = {name: _Site(name, link) for name in names}
        self._absent: dict[str, futures.Future[object]] = {}  # each ends when its site is back
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        for site in self._sites.values():
            site.thread.shutdown(cancel_futures=True)

    def gather(self, tasks: Mapping[str, Callable[[Ask], T]]) -> dict[str, T]:
        """Runs each site's task, all at once. Returns the results that came in time."""
        stop, plan, waiting = threading.Event(), self.plan, dict(tasks)

        def run(name: str) -> T:
            if not (task := waiting.get(name)):
                raise _Stopped
            return task(functools.partial(self._sites[name].ask, plan, stop))

        asked = [name for name in tasks if name not in self.refusals]
        running = {name: self._sites[name].thread.submit(run, name) for name in asked}
        try:
            results = self._wait(running)
        finally:
            stop.set()
            waiting.clear()  # a task holds a model, and an absent site's queue would keep it
            self.progress.pop("waiting_for", None)
        for name in sorted(running.keys() - {*results, *self.refusals, *self._absent}):
            why = self._link.why_late(name)
            _log.warning(
                "The site %s has not answered in time: %s. Going on without it.", name, why
            )
            self._absent[name] = self._submit(name, "ping", None)
        # In the order of `tasks`, so that no figure depends on which site answered first.
        return {name: results[name] for name in tasks if name in results}

    def ask_all(self, kind: str, body: Any, names: Collection[str] = ()) -> dict[str, Any]:
        """Sends these sites, or all, the same request. Returns the answers that came in time."""
        return self.gather(dict.fromkeys(names or self.names, lambda ask: ask(kind, body)))

    def among(self, names: Collection[str]) -> "Group":
        return Group([*names], self.gather)

    def tell_all(self, kind: str, body: object) -> None:
        """Sends a request to the sites that are present, and waits for no answer."""
        for name in self._sites.keys() - self.missing():
            self._submit(name, kind, body)

    def tell(self, name: str, kind: str, body: object) -> None:
        """Sends one site a last request, even if it has refused, and waits a little for it."""
        futures.wait([self._submit(name, kind, body)], _NOTICE_SECONDS)

    def wait_for_absent(self) -> None:
        """Gives the absent sites one more timeout in which to come back."""
        if absent := sorted(self.missing() - self.refusals.keys()):
            _log.info("Waiting up to %g s for %s.", self._timeout, self._with_reasons(absent))
        futures.wait(self._absent.values(), self._timeout)

    def missing(self) -> set[str]:
        """Returns the sites that are absent, or have refused."""
        for name in [name for name, ping in self._absent.items() if ping.done()]:
            if not self._absent.pop(name).exception():
                _log.info("The site %s is back.", name)
        return {*self._absent, *self.refusals}

    def traffic(self) -> dict[str, int]:
        """Returns the bytes of all messages so far."""
        names = ("bytes_down", "bytes_up")
        return {name: sum(getattr(site, name) for site in self._sites.values()) for name in names}

    def _submit(self, name: str, kind: str, body: object) -> futures.Future[object]:
        site = self._sites[name]
        return site.thread.submit(site.ask, self.plan, self._closed, kind, body)

    def _wait(self, running: dict[str, futures.Future[T]]) -> dict[str, T]:
        started = noticed = time.monotonic()
        pending, results = dict(running), {}
        while True:
            for name in [name for name, future in pending.items() if future.done()]:
                try:
                    results[name] = pending.pop(name).result()
                except SiteRefused as refusal:
                    is_misfit = self.spares_misfits and not isinstance(refusal, SiteFailed)
                    self.leave_out(name, str(refusal), is_spared=is_misfit)
            missing, now = self.missing(), time.monotonic()
            is_due = now > started + self._timeout or pending.keys() <= missing
            are_present = len(self.names) - len(missing | pending.keys()) >= self.minimum
            asked = len(results) + len(pending)
            needed = {Wait.FOR_PRESENT: 0, Wait.FOR_MINIMUM: self.minimum, Wait.FOR_ALL: asked}
            has_answers = len(results) >= min(needed[self.wait], asked)
            if not pending or (is_due and has_answers and are_present):
                return results
            if now > started + 1:
                self.progress["waiting_for"] = self._with_reasons(pending)
            if now > noticed + min(_NOTICE_SECONDS + noticed - started, _REMINDER_SECONDS):
                _log.info("Waiting for %s.", self._with_reasons(pending))
                noticed = now
            futures.wait(pending.values(), _RETRY_SECONDS, futures.FIRST_COMPLETED)

    def _with_reasons(self, names: Collection[str]) -> str:
        by_reason: dict[str, list[str]] = {}
        for name in names:
            by_reason.setdefault(self._link.why_late(name), []).append(name)
        return "; ".join(f"{', '.join(sites)} ({reason})" for reason, sites in by_reason.items())

    def leave_out(self, name: str, reason: str, *, is_spared: bool = False) -> None:
        """Stops asking a site. Raises if fewer than the minimum are left, or none."""
        self.refusals[name] = reason
        left = len(self.names) - len(self.refusals)
        if is_spared:
            self.minimum = max(min(self.minimum, left), 1)
        if left < self.minimum:
            advice = f" To go on without it, pass --min_sites {left}." if left else ""
            raise InputError(f"The site {name} can't take part: {reason}.{advice}")
        _log.warning("The site %s is left out: %s.", name, reason)
