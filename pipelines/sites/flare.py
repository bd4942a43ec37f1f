"""Carries messages on NVIDIA FLARE's cell network: mutual TLS, reconnection and streaming.

The coordinator is the only cell that listens. Sites and `train` dial it, and it forwards. This
module has the `coordinator` command, and `train`'s link to it.
"""

import contextlib
import dataclasses
import json
import logging
import os
import queue
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Collection, Iterator
from os import PathLike
from pathlib import Path

from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.core_cell import CellAgent, CoreCell
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, MessagePropKey, ReturnCode
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.drivers.net_utils import get_ssl_context
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.stats_pool import StatsPoolManager
from nvflare.fuel.f3.streaming.stream_types import StreamFuture

from keras_models.base.errors import InputError
from pipelines.sites.kits import CERTIFICATES, ROOT, TRAINER, Kit
from tfx_artifacts.store import folders

SERVER = "server"  # FLARE's name for the cell that listens
CHANNEL, STATUS, REVOKED = "fedweave", "status", "revoked"
_FRAME, _STREAM, _TICKET, _SENDER = "frame", "stream", "ticket", MessageHeaderKey.ORIGIN
_MAX_FRAME_BYTES = 2**21
_POLL_SECONDS, _STATUS_SECONDS, _DIAL_SECONDS = 0.25, 10, 5
_COORDINATOR_SECONDS = 120  # how long a command waits for a coordinator that it has never reached
_log = logging.getLogger("fedweave")


@contextlib.contextmanager
def open_cell(kit: Kit, name: str) -> Iterator[Cell]:
    """Yields a cell that is not started yet, and stops it afterwards."""
    # FLARE logs each lost connection as an error. We say what that means for the run instead.
    logging.getLogger("nvflare").setLevel(logging.CRITICAL)
    host = (kit.loopback or "0") if name == SERVER else (kit.loopback or kit.host)
    url, credentials = f"https://{host}:{kit.port}", _credentials(kit, name)
    cell = Cell(name, url, True, credentials, auth_identity_map={SERVER: kit.host})
    try:
        yield cell
    finally:
        cell.stop()
        # FLARE expects one cell of a name in a process's life, and a command may need several.
        del CoreCell.ALL_CELLS[name]
        for pool in [pool for pool in StatsPoolManager.pools if pool.endswith(f"@{name}")]:
            del StatsPoolManager.pools[pool]


def check_coordinator(kit: Kit) -> None:
    """Raises `InputError` if what answers at the kit's address is not the kit's coordinator."""
    context = get_ssl_context({"scheme": "https", **_credentials(kit, "")}, ssl_server=False)
    try:
        with socket.create_connection((kit.loopback or kit.host, kit.port), _DIAL_SECONDS) as plain:
            context.wrap_socket(plain).close()
    except ssl.SSLCertVerificationError as error:
        raise InputError(
            f"The coordinator at {kit.address} and the kit {kit.path} are not of one federation, "
            f"or their certificates are out of date ({error.verify_message}). Use kits from one "
            "run of `fedweave provision`."
        ) from None
    except OSError:
        return  # nothing is there yet


def _credentials(kit: Kit, name: str) -> dict[str, str]:
    role = "server" if name == SERVER else "client"
    files = {"ca_cert": ROOT, f"{role}_cert": f"{role}.crt", f"{role}_key": f"{role}.key"}
    return {"connection_security": "mtls", **{k: str(kit.file(v)) for k, v in files.items()}}


def post(cell: Cell, target: str, ticket: str, content: bytes) -> None:
    """Sends bytes, which may get lost. An answer has its request's `ticket`."""
    message = Message({_TICKET: ticket}, content)
    if len(content) <= _MAX_FRAME_BYTES:  # a stream's acknowledgements cost more than the message
        cell.core_cell.fire_and_forget(CHANNEL, _FRAME, target, message, optional=True)
    else:
        cell.send_blob(CHANNEL, _STREAM, target, message, optional=True, reliable=True)


def on_post(
    cell: Cell,
    receive: Callable[[str, str, bytes | None], None],
    begin: Callable[[str, str], None] = lambda *_: None,
) -> None:
    """Passes the sender, the ticket and the bytes of each `post` to `receive`. For a stream it
    first calls `begin`, and the bytes are None if the stream breaks."""

    def deliver(message: Message) -> None:
        receive(message.headers[_SENDER], message.headers[_TICKET], payload_of(message))

    def deliver_stream(stream: StreamFuture) -> None:
        begin(stream.headers[_SENDER], stream.headers[_TICKET])
        deliver(Message(stream.headers, None if stream.exception() else stream.result()))

    cell.core_cell.register_request_cb(CHANNEL, _FRAME, deliver)
    cell.register_blob_cb(CHANNEL, _STREAM, deliver_stream)


@dataclasses.dataclass
class _Wait:
    connection: str
    stop: threading.Event
    answers: queue.SimpleQueue[bytes | None]
    is_arriving: bool = False  # a large answer may then take as long as it needs


class FlareLink:
    """Carries a `Session`'s messages through the coordinator."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._connections: dict[str, str] = {}  # by site, a name for its current connection
        self._waiting: dict[tuple[str, str], _Wait] = {}  # by site and ticket
        self.reached, self.closed = threading.Event(), threading.Event()
        on_post(cell, self._receive, self._begin)

    def ask(self, site: str, content: bytes, seconds: float, stop: threading.Event) -> bytes | None:
        if not (connection := self._connections.get(site)):
            return None
        ticket = secrets.token_hex(8)
        wait = self._waiting[site, ticket] = _Wait(connection, stop, queue.SimpleQueue())
        try:
            post(self._cell, site, ticket, content)
            return wait.answers.get(timeout=seconds)
        except queue.Empty:
            return wait.answers.get() if wait.is_arriving else None
        finally:
            del self._waiting[site, ticket]

    def _begin(self, site: str, ticket: str) -> None:
        if wait := self._waiting.get((site, ticket)):
            wait.is_arriving = True

    def _receive(self, site: str, ticket: str, answer: bytes | None) -> None:
        if wait := self._waiting.get((site, ticket)):
            wait.answers.put(answer)

    def watch(self) -> None:
        """Asks the coordinator who is connected, and ends each wait that can have no answer."""
        while not self.closed.wait(_POLL_SECONDS):
            status = None
            if self._cell.is_cell_connected(SERVER):
                asked = self._cell.core_cell.send_request
                status = payload_of(asked(CHANNEL, STATUS, SERVER, Message(), _STATUS_SECONDS))
            self._connections = json.loads(status or "{}")
            if status:
                self.reached.set()
            for (site, _), wait in self._waiting.copy().items():
                if wait.stop.is_set() or self._connections.get(site) != wait.connection:
                    wait.answers.put(None)
        for wait in self._waiting.copy().values():
            wait.answers.put(None)


def payload_of(message: Message) -> bytes | None:
    """Returns a message's bytes, or None if it reports an error."""
    is_ok = message.get_header(MessageHeaderKey.RETURN_CODE, ReturnCode.OK) == ReturnCode.OK
    is_bytes = isinstance(message.payload, bytes | bytearray | memoryview)
    return bytes(message.payload) if is_ok and is_bytes else None


@contextlib.contextmanager
def open_link(kit: Kit) -> Iterator[FlareLink]:
    """Yields a link once the coordinator has answered."""
    with open_cell(kit, TRAINER) as cell:
        link, deadline = FlareLink(cell), time.monotonic() + _COORDINATOR_SECONDS
        cell.start()
        threading.Thread(target=link.watch, name="fedweave-watch", daemon=True).start()
        try:
            if not link.reached.wait(3):
                _log.info("Waiting for the coordinator at %s.", kit.address)
            while not link.reached.is_set():
                check_coordinator(kit)
                if not link.reached.wait(3) and time.monotonic() > deadline:
                    raise InputError(
                        f"No coordinator answers at {kit.address}. Start it with `fedweave "
                        f"coordinator {kit.path}`."
                    )
            yield link
        finally:
            link.closed.set()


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


def coordinator(kit: str | PathLike[str]) -> None:
    """Forwards messages until it is interrupted. It stores nothing, so it can be restarted.

    Args:
        kit: The folder `coordinator` that `provision` wrote.
    """
    opened = Kit(Path(kit), of_site=False)
    _require_free_port(opened)
    valid, connections = opened.sites(), dict[str, str]()

    def connected(agent: CellAgent) -> None:
        connections[agent.get_fqcn()] = secrets.token_hex(4)
        _log.info("%s has connected.", agent.get_fqcn())

    def disconnected(agent: CellAgent) -> None:
        connections.pop(agent.get_fqcn(), None)
        _log.info("%s has gone.", agent.get_fqcn())

    def status(_: Message) -> Message:
        online = {site: name for site, name in connections.copy().items() if site in valid}
        return make_reply(ReturnCode.OK, body=json.dumps(online).encode())

    def screen(message: Message) -> Message | None:
        """Returns a reply for a message that may not pass, which makes FLARE drop it."""
        peer = message.get_prop(MessagePropKey.COMMON_NAME)
        origin = message.get_header(MessageHeaderKey.ORIGIN)
        if may_pass(peer, origin, message.get_header(MessageHeaderKey.DESTINATION), valid):
            return None
        return make_reply(ReturnCode.UNAUTHENTICATED)

    with open_cell(opened, SERVER) as cell, contextlib.suppress(KeyboardInterrupt):
        core = cell.core_cell
        core.set_cell_connected_cb(connected)
        core.set_cell_disconnected_cb(disconnected)
        core.add_incoming_filter("*", "*", screen)
        core.register_request_cb(CHANNEL, STATUS, status)
        cell.start()
        where = "this machine only" if opened.loopback else "every network interface"
        _log.info("Listening at %s, on %s, for %s.", opened.address, where, ", ".join(valid))
        while True:
            time.sleep(_POLL_SECONDS)
            valid = opened.sites()
            for site in connections.copy().keys() - {*valid, TRAINER}:
                _log.warning("%s is revoked, and is refused.", site)
                core.fire_and_forget(CHANNEL, REVOKED, site, Message(), optional=True)
                connections.pop(site, None)


def may_pass(peer: str, origin: str, destination: str, sites: Collection[str]) -> bool:
    """Allows a message only under the name in its sender's certificate, and only between `train`
    and a site that is not revoked. So one site can never ask anything of another."""
    if peer == TRAINER:
        return origin == peer and destination in (*sites, SERVER)
    return origin == peer and peer in sites and destination == TRAINER


def _require_free_port(kit: Kit) -> None:
    """Raises if the port is taken, since FLARE would silently retry for ever."""
    try:
        socket.create_server((kit.loopback or "", kit.port)).close()
    except OSError as error:
        raise InputError(
            f"Can't listen on port {kit.port}: {os.strerror(error.errno or 0)}. Stop what uses it, "
            "or provision with another --port."
        ) from None
