"""Carries messages on NVIDIA FLARE's cell network: mutual TLS, reconnection and streaming.

The coordinator is the only cell that listens. Sites and `train` dial it, and it forwards. This
module has what all three use, and `train`'s link.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, ReturnCode
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.stats_pool import StatsPoolManager
from nvflare.fuel.f3.streaming.stream_types import BlobSizeError, StreamFuture

from keras_models.base.errors import InputError
from pipelines.sites import certificates, presence, transport
from pipelines.sites.kits import CERTIFICATES, COORDINATOR, ROOT, TRAINER, Kit
from pipelines.sites.protocol import SiteFailed
from tfx_artifacts.store import folders

SERVER = "server"  # FLARE's name for the cell that listens
CHANNEL, LINKS = "fedweave", "links"
_FRAME, _STREAM, _TICKET, _SENDER = "frame", "stream", "ticket", MessageHeaderKey.ORIGIN
_MAX_FRAME_BYTES = 2**21
_POLL_SECONDS, _LINKS_SECONDS, _NOTICE_SECONDS = 0.25, 10, 3
_COORDINATOR_SECONDS = 120  # how long a command waits for a coordinator that it has never reached
_log = logging.getLogger("fedweave")

Received = bytes | SiteFailed | None  # a message, why it can never arrive, or None if it was lost


@contextlib.contextmanager
def open_cell(kit: Kit, name: str, party: transport.Dialer | transport.Door) -> Iterator[Cell]:
    """Yields a cell that is not started yet, and stops it afterwards."""
    # FLARE logs each lost connection as an error. We say what that means for the run instead.
    logging.getLogger("nvflare").setLevel(logging.CRITICAL)
    host = (kit.loopback or "0") if name == SERVER else (kit.loopback or kit.host)
    role = "server" if name == SERVER else "client"
    files = {"ca_cert": ROOT, f"{role}_cert": f"{role}.crt", f"{role}_key": f"{role}.key"}
    credentials = {key: str(kit.file(file)) for key, file in files.items()}
    credentials |= {"connection_security": "mtls", **transport.parameters_for(party)}
    url = f"https://{host}:{kit.port}"
    cell = Cell(name, url, True, credentials, auth_identity_map={SERVER: kit.host})
    try:
        yield cell
    finally:
        cell.stop()
        # FLARE expects one cell of a name in a process's life, and a command may need several.
        del CoreCell.ALL_CELLS[name]
        for pool in [pool for pool in StatsPoolManager.pools if pool.endswith(f"@{name}")]:
            del StatsPoolManager.pools[pool]


def require_valid_certificate(kit: Kit) -> None:
    if certificates.has_ended(end := certificates.end_of(kit)):
        raise InputError(*certificates.notices({kit.site or COORDINATOR: end}))


def post(cell: Cell, target: str, ticket: str, content: bytes) -> None:
    """Sends bytes, which may get lost. An answer has its request's `ticket`."""
    message = Message({_TICKET: ticket}, content)
    if len(content) <= _MAX_FRAME_BYTES:  # a stream's acknowledgements cost more than the message
        cell.core_cell.fire_and_forget(CHANNEL, _FRAME, target, message, optional=True)
    else:
        stream = cell.send_blob(CHANNEL, _STREAM, target, message, optional=True, reliable=True)
        # A stream and its task refer to each other, which keeps the bytes until a rare collection.
        stream.add_done_callback(setattr, stream, "task_handle", None)


def on_post(
    cell: Cell,
    receive: Callable[[str, str, Received], None],
    begin: Callable[[str, str], None] = lambda *_: None,
) -> None:
    """Passes the sender, the ticket and the content of each `post` to `receive`. For a stream it
    first calls `begin`."""

    def deliver(message: Message) -> None:
        receive(message.headers[_SENDER], message.headers[_TICKET], payload_of(message))

    def deliver_stream(stream: StreamFuture) -> None:
        sender, ticket = stream.headers[_SENDER], stream.headers[_TICKET]
        begin(sender, ticket)
        if isinstance(stream.exception(), BlobSizeError):
            reason = (
                f"a message of {stream.get_size():,} bytes is over FLARE's limit. Train a smaller "
                "model, or raise NVFLARE_STREAMING_MAX_BLOB_SIZE at every party"
            )
            receive(sender, ticket, SiteFailed(reason))
            return
        content = None if stream.exception() else bytes(stream.result())
        stream.value = None  # FLARE keeps each finished stream for a minute
        receive(sender, ticket, content)

    cell.core_cell.register_request_cb(CHANNEL, _FRAME, deliver)
    cell.register_blob_cb(CHANNEL, _STREAM, deliver_stream)


def payload_of(message: Message) -> bytes | None:
    """Returns a message's bytes, or None if it reports an error."""
    is_ok = message.get_header(MessageHeaderKey.RETURN_CODE, ReturnCode.OK) == ReturnCode.OK
    is_bytes = isinstance(message.payload, bytes | bytearray | memoryview)
    return bytes(message.payload) if is_ok and is_bytes else None


@dataclasses.dataclass
class _Wait:
    link: str
    stop: threading.Event
    answers: queue.SimpleQueue[Received]
    is_arriving: bool = False  # a large answer may then take as long as it needs


class FlareLink:
    """Carries a `Session`'s messages through the coordinator."""

    def __init__(self, cell: Cell, dialer: transport.Dialer, progress: dict[str, Any]) -> None:
        self._cell, self._dialer, self.progress = cell, dialer, progress
        self._links: dict[str, dict[str, Any]] = {}  # by site, as the coordinator tells them
        self._waiting: dict[tuple[str, str], _Wait] = {}  # by site and ticket
        self.reached, self.closed = threading.Event(), threading.Event()
        on_post(cell, self._receive, self._begin)

    def ask(self, site: str, content: bytes, seconds: float, stop: threading.Event) -> bytes | None:
        told = self._links.get(site, {})
        if told.get("is_revoked"):
            raise SiteFailed("it is revoked")
        if not told.get("id"):
            return None
        ticket = secrets.token_hex(8)
        wait = self._waiting[site, ticket] = _Wait(told["id"], stop, queue.SimpleQueue())
        try:
            post(self._cell, site, ticket, content)
            answer = wait.answers.get(timeout=seconds)
        except queue.Empty:
            answer = wait.answers.get() if wait.is_arriving else None
        finally:
            del self._waiting[site, ticket]
        if isinstance(answer, SiteFailed):
            raise answer
        return answer

    def why_late(self, site: str) -> str:
        if not (links := self._links):
            return f"the coordinator can't be reached: {self._dialer.obstacle.reason}"
        if not (told := links.get(site)):
            return "the running coordinator's kit does not list it"
        if told["id"]:
            waits = (wait for (name, _), wait in self._waiting.copy().items() if name == site)
            is_arriving = any(wait.is_arriving for wait in waits)
            return "its answer is arriving" if is_arriving else "it is connected, and still at work"
        if not told["last_seen"]:
            return "it has never connected"
        return told["problem"] or f"it has been offline since {told['last_seen']}"

    def _begin(self, site: str, ticket: str) -> None:
        if wait := self._waiting.get((site, ticket)):
            wait.is_arriving = True

    def _receive(self, site: str, ticket: str, answer: Received) -> None:
        if wait := self._waiting.get((site, ticket)):
            wait.answers.put(answer)

    def watch(self) -> None:
        """Asks the coordinator who is connected, and ends each wait that can have no answer."""
        while not self.closed.wait(_POLL_SECONDS):
            told = None
            if self._cell.is_cell_connected(SERVER):
                asked = self._cell.core_cell.send_request
                told = payload_of(asked(CHANNEL, LINKS, SERVER, Message(), _LINKS_SECONDS))
            self._links = json.loads(told or "{}")
            if told:
                self.reached.set()
            for (site, _), wait in self._waiting.copy().items():
                if wait.stop.is_set() or self._links.get(site, {}).get("id") != wait.link:
                    wait.answers.put(None)
        for wait in self._waiting.copy().values():
            wait.answers.put(None)


@contextlib.contextmanager
def open_link(kit: Kit) -> Iterator[FlareLink]:
    """Yields a link once the coordinator has answered."""
    require_valid_certificate(kit)
    _announce_ends(kit)
    progress: dict[str, Any] = {}
    dialer = transport.Dialer(progress.copy, uses_proxy=False)  # it runs beside the coordinator
    with open_cell(kit, TRAINER, dialer) as cell:
        link = FlareLink(cell, dialer, progress)
        cell.start()
        threading.Thread(target=link.watch, name="fedweave-watch", daemon=True).start()
        try:
            _wait_for_coordinator(kit, link, dialer)
            yield link
        finally:
            link.closed.set()


def _wait_for_coordinator(kit: Kit, link: FlareLink, dialer: transport.Dialer) -> None:
    started, said = time.monotonic(), None
    while not link.reached.wait(_POLL_SECONDS):
        (reason, is_final), waited = dialer.obstacle, time.monotonic() - started
        if is_final:
            raise InputError(f"Can't use the coordinator at {kit.address}: {reason}.")
        if waited > _COORDINATOR_SECONDS:
            raise InputError(
                f"No coordinator answers at {kit.address}: {reason}. Start it with `fedweave "
                f"coordinator {kit.path}`."
            )
        if waited > _NOTICE_SECONDS and reason != said:
            said = reason
            _log.info("Waiting for the coordinator at %s: %s.", kit.address, reason)


@functools.lru_cache(64)  # a command opens several links
def _warn_once(notice: str) -> None:
    _log.warning("%s", notice)


def _announce_ends(kit: Kit) -> None:
    sites = presence.describe_sites(kit, presence.read_presence(kit), set())
    for notice in presence.notices(kit, sites):
        _warn_once(notice)


@contextlib.contextmanager
def connect_with_kit(folder: Path) -> Iterator[tuple[FlareLink, list[str]]]:
    """Dials the coordinator whose kit is in `folder`. Only one command at a time can do so."""
    kit = Kit(folder, of_site=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(folders.locked(kit.path / CERTIFICATES))
        except InputError:
            raise InputError(
                f"Another command is using the sites of {folder}. Wait for it, or stop it."
            ) from None
        yield stack.enter_context(open_link(kit)), kit.sites()
