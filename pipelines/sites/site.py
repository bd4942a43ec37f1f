"""`site`: dials the coordinator, hands its requests to the `Agent`, and keeps the link up."""

import contextlib
import functools
import logging
import math
import time
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.sites import certificates, flare, status, transport
from pipelines.sites.agent import Agent, open_agent
from pipelines.sites.audit import describe_head
from pipelines.sites.kits import TRAINER, Kit, earlier_secret
from pipelines.sites.protocol import SiteFailed

_POLL_SECONDS, _REMINDER_SECONDS, _NOTICE_SECONDS = 0.25, 600, 24 * 3600
_log = logging.getLogger("fedweave")


def site(
    kit: str | PathLike[str], input: str | PathLike[str], state: str | PathLike[str], **options: Any
) -> None:
    """Works on this site's rows for the coordinator, until it is interrupted.

    A renewed kit that is copied over this one is used at once.

    Args:
        kit: This site's folder from `provision`.
        input: The file or folder with the site's rows, as `partition` takes it.
        state: The folder for all that the site keeps: its rows, private models and messages.
        **options: The flags of `fedweave site`, such as `label="disease"` or `max_epsilon=4`.
    """
    opened, folder = Kit(Path(kit), of_site=True), Path(state)
    flare.require_valid_certificate(opened)
    with open_agent(opened.site, input, folder, options, earlier_secret(opened.path)) as agent:

        def report() -> dict[str, Any]:
            return {"audit": describe_head(agent.log.head), "problem": agent.problem}

        dialer = transport.Dialer(report, uses_proxy=not opened.loopback)
        with (
            flare.open_cell(opened, opened.site, dialer) as cell,
            contextlib.closing(_Watch(opened, folder, agent, dialer)) as watch,
            contextlib.suppress(KeyboardInterrupt),
        ):

            def answer(sender: str, ticket: str, request: flare.Received) -> None:
                if request and sender == TRAINER:
                    send = functools.partial(flare.post, cell, TRAINER, ticket)
                    if isinstance(request, SiteFailed):
                        agent.submit_failure(str(request), send)
                    else:
                        agent.submit(request, send)

            flare.on_post(cell, answer)
            cell.start()
            while True:
                time.sleep(_POLL_SECONDS)
                watch.keep_up(cell.is_cell_connected(flare.SERVER))


class _Watch:
    """Tells the operator how the link and the certificate stand, in the log and for `status`."""

    def __init__(self, kit: Kit, state: Path, agent: Agent, dialer: transport.Dialer) -> None:
        self._kit, self._state, self._agent, self._dialer = kit, state, agent, dialer
        self._ends, self._said = certificates.end_of(kit), ""
        self._health: dict[str, Any] = {}
        self._reminded = self._announced = self._written = -math.inf

    def keep_up(self, is_connected: bool) -> None:
        now, (reason, is_final) = time.monotonic(), self._dialer.obstacle
        if kit := self._kit.replacement():
            self._use(kit)
        if is_final:
            raise InputError(f"Can't use the coordinator at {self._kit.address}: {reason}.")
        if now > self._announced + _NOTICE_SECONDS:
            self._announced = now
            for notice in certificates.notices({self._kit.site: self._ends}):
                _log.warning("%s", notice)
        where = f"the coordinator at {self._kit.address}"
        news = f"Connected to {where}." if is_connected else f"Waiting for {where}: {reason}."
        if news != self._said or (not is_connected and now > self._reminded + _REMINDER_SECONDS):
            self._said, self._reminded = news, now
            _log.info("%s", news)
        health = {
            "running": True,
            "connected": is_connected,
            "coordinator": self._kit.address,
            "waiting_because": None if is_connected else reason,
            "problem": self._agent.problem,
            "certificate_ends": self._ends,
        }
        if health != self._health or now > self._written + status.HEALTH_SECONDS:
            self._health, self._written = health, now
            with self._agent.watching_disk():
                status.write_health(self._state, health)

    def close(self) -> None:
        with self._agent.watching_disk():
            if self._health:
                status.write_health(self._state, self._health | {"running": False})

    def _use(self, kit: Kit) -> None:
        """Dials again, so that the coordinator sees the new certificate."""
        self._kit, self._ends = kit, certificates.end_of(kit)
        _log.info("The kit has changed. Its certificate ends on %s.", self._ends[:10])
        if self._dialer.line:
            self._dialer.line.cut()
