"""`coordinator`: decides who may connect, and forwards messages between `train` and the sites."""

import asyncio
import contextlib
import json
import logging
import math
import os
import socket
import time
from collections.abc import Collection
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, MessagePropKey, ReturnCode
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.message import Message

from keras_models.base.errors import InputError
from pipelines.sites import certificates, flare, presence, transport
from pipelines.sites.kits import ROOT, TRAINER, Kit
from pipelines.sites.protocol import PROTOCOL, printable_line
from pipelines.sites.transport import Caller, Obstacle
from tfx_artifacts.store import folders

_POLL_SECONDS, _SAVE_SECONDS, _NOTICE_SECONDS = 0.25, 60, 24 * 3600
_PROBE_SECONDS = 5 * transport.BEAT_SECONDS  # a link that is silent for so long gives way
_log = logging.getLogger("fedweave")


def coordinator(kit: str | PathLike[str]) -> None:
    """Forwards messages until it is interrupted. It can be restarted at any time.

    It notices when `provision` or `revoke` changes its kit.

    Args:
        kit: The folder `coordinator` that `provision` wrote.
    """
    opened = Kit(Path(kit), of_site=False)
    _require_free_port(opened)
    door = Door(opened)

    def links(_: Message) -> Message:
        return make_reply(ReturnCode.OK, body=json.dumps(door.links(cell)).encode())

    def screen(message: Message) -> Message | None:
        """Returns a reply for a message that may not pass, which makes FLARE drop it."""
        peer = message.get_prop(MessagePropKey.COMMON_NAME)
        origin = message.get_header(MessageHeaderKey.ORIGIN)
        if may_pass(peer, origin, message.get_header(MessageHeaderKey.DESTINATION), door.sites):
            return None
        return make_reply(ReturnCode.UNAUTHENTICATED)

    with (
        flare.open_cell(opened, flare.SERVER, door) as cell,
        contextlib.suppress(KeyboardInterrupt),
    ):
        cell.core_cell.add_incoming_filter("*", "*", screen)
        cell.core_cell.register_request_cb(flare.CHANNEL, flare.LINKS, links)
        cell.start()
        where = "this machine only" if opened.loopback else "every network interface"
        _log.info("Listening at %s, on %s, for %s.", opened.address, where, ", ".join(door.sites))
        while True:
            time.sleep(_POLL_SECONDS)
            door.keep_up(cell)


def may_pass(peer: str, origin: str, destination: str, sites: Collection[str]) -> bool:
    """Allows a message only under the name in its sender's certificate, and only between `train`
    and a site that is not revoked. So one site can never ask anything of another."""
    if peer == TRAINER:
        return origin == peer and destination in (*sites, flare.SERVER)
    return origin == peer and peer in sites and destination == TRAINER


class Door:
    """Admits one caller for each name, and remembers what it has seen of each site."""

    def __init__(self, kit: Kit) -> None:
        self._kit, self.sites = kit, kit.sites()
        self._callers: dict[str, Caller] = {}
        self._presence = presence.read_presence(kit)
        self._said: dict[str, str] = {}  # the last complaint about each subject
        self._saved = self._announced = -math.inf

    async def admit(self, caller: Caller) -> Obstacle | None:
        obstacle = self._objection(caller) or await self._twin_of(caller)
        if obstacle:
            who = f"{caller.name}, at {caller.address},"
            self._complain(caller.name, f"{who} is turned away, since {obstacle.reason}.")
            if caller.name in self._kit.members and caller.name not in self._callers:
                self._note(caller, problem=f"it is turned away, since {obstacle.reason}")
            return obstacle
        self._callers[caller.name] = caller
        self._said.pop(caller.name, None)
        self._note(caller, serial=caller.serial, certificate_ends=caller.certificate_ends)
        _log.info("%s has connected, from %s.", caller.name, caller.address)
        return None

    def leave(self, caller: Caller) -> None:
        del self._callers[caller.name]
        silence = f"it was silent for {transport.SILENCE_SECONDS} s"
        self._note(caller, **({"problem": silence} if caller.line.was_silent else {}))
        _log.info("%s has gone%s.", caller.name, f": {silence}" * caller.line.was_silent)

    def describe(self) -> dict[str, Any]:
        """Returns what `status` shows."""
        callers = self._callers.copy()
        command = callers.get(TRAINER)
        return {
            "version": version("fedweave"),
            "sites": presence.describe_sites(self._kit, self._current(), {*callers}),
            "command": command and command.line.report,
        }

    def links(self, cell: Cell) -> dict[str, dict[str, Any]]:
        """Tells `train` each site's current link, or else what is known of its absence."""
        callers, links = self._callers.copy(), {}
        for site in self._kit.members:
            seen = self._presence.get(site, {})
            is_ready = site in callers and cell.is_cell_connected(site)
            links[site] = {
                "id": callers[site].id if is_ready else None,
                "is_revoked": site not in self.sites,
                **{key: seen.get(key) for key in ("last_seen", "problem")},
            }
        return links

    def keep_up(self, cell: Cell) -> None:
        """Follows changes to the kit, and does what is due by now."""
        if kit := self._kit.replacement():
            with contextlib.suppress(OSError):  # it is being replaced once more
                files = map(kit.file, (ROOT, "server.crt", "server.key"))
                transport.load_certificates(cell, *files)
                self._kit = kit
                _log.info("The kit has changed. The sites are %s.", ", ".join(kit.sites()))
        self.sites = self._kit.sites()
        for caller in self._callers.copy().values():
            if self._objection(caller):
                caller.line.cut()  # it will dial again, and hear why
        if time.monotonic() > self._announced + _NOTICE_SECONDS:
            self._announced = time.monotonic()
            for notice in presence.notices(self._kit, self.describe()["sites"]):
                _log.warning("%s", notice)
        if time.monotonic() > self._saved + _SAVE_SECONDS:
            self._saved = time.monotonic()
            try:
                presence.write_presence(self._kit, self._current())
            except (InputError, OSError) as error:  # forwarding needs no disk
                problem = folders.unusable(error) if isinstance(error, OSError) else error
                self._complain("", f"Can't record when the sites were seen: {problem}")

    def _objection(self, caller: Caller) -> Obstacle | None:
        if caller.name != TRAINER and caller.name not in self._kit.members:
            return Obstacle("the coordinator's kit does not list it yet")
        if caller.name != TRAINER and caller.name not in self.sites:
            return Obstacle("it is revoked. Ask the coordinator's operator", is_final=True)
        if caller.protocol != str(PROTOCOL):
            return Obstacle(
                f"it runs another release of fedweave: its protocol is {caller.protocol or 'older'}"
                f", and the coordinator's is {PROTOCOL}. Upgrade the older one",
                is_final=caller.name == TRAINER,
            )
        if certificates.has_ended(caller.certificate_ends):
            return Obstacle("its certificate has ended")
        if self._is_replaced(caller):
            return Obstacle("its kit has been replaced. Install the latest")
        return None

    def _is_replaced(self, caller: Caller) -> bool:
        """A renewed site keeps its certificate until it has connected with the new one."""
        issued = self._kit.issued.get(caller.name)
        if not issued or caller.serial == issued["serial"]:
            return False
        in_use = self._presence.get(caller.name, {}).get("serial")
        if "earlier" in issued and caller.serial not in issued["earlier"]:
            return True  # it is from before a revocation
        return in_use not in (None, caller.serial)

    async def _twin_of(self, caller: Caller) -> Obstacle | None:
        """Keeps the caller that has the name now, if that is another process and still there."""
        arrived = time.monotonic()
        while other := self._callers.get(caller.name):
            if other.process == caller.process or time.monotonic() > arrived + _PROBE_SECONDS:
                other.line.cut()
            elif other.line.heard > arrived + _POLL_SECONDS:
                reason = f"another process, at {other.address}, is connected with the same kit"
                return Obstacle(f"{reason}. Stop one of them", is_final=True)
            await asyncio.sleep(_POLL_SECONDS / 5)
        return None

    def _note(self, caller: Caller, **changes: Any) -> None:
        if caller.name != TRAINER:
            seen = self._presence.get(caller.name, {}) | _seen_now(caller) | changes
            self._presence, self._saved = self._presence | {caller.name: seen}, -math.inf

    def _current(self) -> presence.Presence:
        callers = self._callers.copy()
        return {
            site: seen | (_seen_now(callers[site]) if site in callers else {})
            for site, seen in self._presence.items()
        }

    def _complain(self, subject: str, message: str) -> None:
        """Logs a warning, unless it repeats the last one on that subject."""
        if self._said.get(subject) != message:
            self._said[subject] = message
            _log.warning("%s", message)


def _seen_now(caller: Caller) -> dict[str, Any]:
    told = {key: printable_line(value) for key, value in caller.line.report.items() if value}
    return {
        "version": caller.version,
        "address": caller.address,
        "last_seen": certificates.now().isoformat(),
        "problem": told.get("problem"),
        **({"audit": told["audit"]} if "audit" in told else {}),
    }


def _require_free_port(kit: Kit) -> None:
    """Raises if the port is taken, since FLARE would silently retry for ever."""
    try:
        socket.create_server((kit.loopback or "", kit.port)).close()
    except OSError as error:
        raise InputError(
            f"Can't listen on port {kit.port}: {os.strerror(error.errno or 0)}. Stop what uses it, "
            "or provision with another --port."
        ) from None
