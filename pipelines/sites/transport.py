"""Replaces FLARE's driver for WebSockets, whose links fail without a word.

This one dials through a proxy, says why a dial failed, and cuts a link that has fallen silent. It
also lets the coordinator turn a caller away, with a reason, before FLARE would let that caller
push out another of the same name.
"""

import asyncio
import contextlib
import dataclasses
import datetime
import json
import os
import secrets
import socket
import ssl
import time
from collections.abc import Callable
from concurrent import futures
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import aiohttp
from aiohttp import web
from nvflare.fuel.f3 import communicator
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.drivers.aio_http_driver import WS_PATH, AioHttpDriver, WsConnection
from nvflare.fuel.f3.drivers.driver import ConnectorInfo
from nvflare.fuel.f3.drivers.net_utils import get_ssl_context
from nvflare.fuel.hci.security import get_certificate_common_name

from pipelines.sites.kits import TRAINER
from pipelines.sites.protocol import PROTOCOL, printable_line

BEAT_SECONDS, SILENCE_SECONDS = 2, 30
_DIAL_SECONDS = 25  # with time for the coordinator to check on another caller of that name
_PARTY = "fedweave"  # among a connector's parameters: its `Dialer` or its `Door`
_VERSION, _PROTOCOL, _PROCESS, _REASON = (
    f"Fedweave-{name}" for name in ("Version", "Protocol", "Process", "Reason")
)
_MAX_MESSAGE_BYTES, _MAX_REPORT_BYTES = 2**23, 2**14
_EXPIRED = 10  # OpenSSL's code


class Obstacle(NamedTuple):
    """Why there is no link. If it `is_final`, dialling again is of no use."""

    reason: str
    is_final: bool = False


@dataclasses.dataclass
class Line:
    """One end of a link, and what it has heard from the other."""

    raw: Any  # its socket
    heard: float = dataclasses.field(default_factory=time.monotonic)
    report: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the last heartbeat
    was_silent: bool = False

    def cut(self) -> None:
        """Ends the link at once. A polite close would wait for the other end."""
        with contextlib.suppress(OSError):
            self.raw.shutdown(socket.SHUT_RDWR)


@dataclasses.dataclass
class Caller:
    """A party that has dialled the coordinator. Its certificate vouches for the first three."""

    name: str
    serial: str
    certificate_ends: str
    address: str
    version: str | None
    protocol: str | None
    process: str | None
    line: Line
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(4))


class Door(Protocol):
    """The coordinator's part."""

    async def admit(self, caller: Caller) -> Obstacle | None: ...

    def leave(self, caller: Caller) -> None: ...

    def describe(self) -> dict[str, Any]: ...


class Dialer:
    """The part of a site or of `train`. `report` gives the content of each heartbeat."""

    def __init__(self, report: Callable[[], dict[str, Any]], *, uses_proxy: bool) -> None:
        self.report, self.uses_proxy = report, uses_proxy
        self.process = secrets.token_hex(8)
        self.obstacle = Obstacle("it has not answered yet")
        self.line: Line | None = None
        self.has_connected = False


def load_certificates(cell: Cell, root: Path, certificate: Path, key: Path) -> None:
    """Makes a cell that listens use these files for new links. Those that are open stay."""
    for connector in cell.core_cell.communicator.conn_manager.connectors.values():
        if context := connector.driver.ssl_context:
            context.load_verify_locations(root)
            context.load_cert_chain(certificate, key)


def parameters_for(party: Dialer | Door) -> dict[str, Any]:
    """Installs the driver, and returns what a cell's credentials must also hold."""
    communicator.driver_mgr.drivers["https"] = _Driver
    return {_PARTY: party}


class _Driver(AioHttpDriver):
    def __init__(self) -> None:
        super().__init__()
        self._lines: dict[int, Line] = {}  # by the id of the WebSocket
        self._dialling: futures.Future[None] | None = None

    @property
    def _party(self) -> Any:
        return self.connector.params[_PARTY]

    def connect(self, connector: ConnectorInfo) -> None:
        """Dials, and returns when the link has ended. FLARE then calls it again."""
        self.connector = connector
        try:
            self.ssl_context = get_ssl_context(connector.params, False)
            self._dialling = self.aio_context.run_coro(self._dial())
            self._dialling.result()
        except (aiohttp.ClientError, OSError, ValueError) as error:
            self._party.obstacle = _obstacle(error, self._party.has_connected)

    def shutdown(self) -> None:
        if self._dialling and not self._lines:
            self._dialling.cancel()
        for line in self._lines.copy().values():
            line.cut()
        super().shutdown()

    async def _dial(self) -> None:
        dialer, parameters = self._party, self.connector.params
        url = f"https://{parameters['host']}:{parameters['port']}/{WS_PATH}"
        headers = {
            _VERSION: version("fedweave"),
            _PROTOCOL: str(PROTOCOL),
            _PROCESS: dialer.process,
        }
        async with aiohttp.ClientSession(trust_env=dialer.uses_proxy) as session:
            async with asyncio.timeout(_DIAL_SECONDS):
                websocket = await session.ws_connect(
                    url, ssl=self.ssl_context, headers=headers, max_msg_size=_MAX_MESSAGE_BYTES
                )
            dialer.line, dialer.has_connected = Line(websocket.get_extra_info("socket")), True
            dialer.obstacle = Obstacle("it does not answer, and may be of an earlier release")
            await self._hold(websocket, dialer.line)
        silence = f"it has been silent for {SILENCE_SECONDS} s"
        dialer.obstacle = Obstacle(silence if dialer.line.was_silent else "the link was closed")

    async def _websocket_handler(self, request: web.Request) -> web.StreamResponse:
        door, caller = self._party, _caller(request)
        websocket = web.WebSocketResponse(max_msg_size=_MAX_MESSAGE_BYTES)
        if not websocket.can_prepare(request).ok:  # a plain request, from `status`
            if caller.name != TRAINER:
                raise web.HTTPForbidden
            return web.json_response(door.describe())
        if obstacle := await door.admit(caller):
            status = web.HTTPConflict if obstacle.is_final else web.HTTPForbidden
            raise status(headers={_REASON: obstacle.reason})
        try:
            await websocket.prepare(request)
            await self._hold(websocket, caller.line)
        finally:
            door.leave(caller)
        return websocket

    async def _hold(self, websocket: Any, line: Line) -> None:
        """Gives FLARE the link until it ends. Both ends send heartbeats unasked, since an answer
        to one could be stuck behind a large message."""

        async def beat() -> None:
            report = getattr(self._party, "report", dict)
            with contextlib.suppress(aiohttp.ClientError, OSError):
                while True:
                    await websocket.send_json(report())
                    await asyncio.sleep(BEAT_SECONDS)

        self._lines[id(websocket)], beating = line, asyncio.create_task(beat())
        try:
            await self._connection_handler(websocket)
        finally:
            beating.cancel()
            self._lines.pop(id(websocket)).cut()

    async def _read_loop(self, connection: WsConnection) -> None:
        line = self._lines[id(connection.websocket)]
        # If this raised, FLARE would go on listing the party as connected.
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError, TypeError):
            while not connection.closing:
                try:
                    message = await connection.websocket.receive(SILENCE_SECONDS)
                except TimeoutError:
                    line.was_silent = True
                    return
                if message.type == aiohttp.WSMsgType.BINARY:
                    connection.process_frame(message.data)
                elif message.type == aiohttp.WSMsgType.TEXT:
                    is_brief = len(message.data) <= _MAX_REPORT_BYTES
                    line.report = dict(json.loads(message.data)) if is_brief else line.report
                else:
                    return
                line.heard = time.monotonic()


def _caller(request: web.Request) -> Caller:
    certificate = request.get_extra_info("peercert")
    seconds = ssl.cert_time_to_seconds(certificate["notAfter"])
    told = (request.headers.get(name) for name in (_VERSION, _PROTOCOL, _PROCESS))
    version, protocol, process = (text and printable_line(text[:40]) for text in told)
    return Caller(
        name=get_certificate_common_name(certificate),
        serial=f"{int(certificate['serialNumber'], 16):x}",
        certificate_ends=datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(),
        address=str(request.remote),
        version=version,
        protocol=protocol,
        process=process,
        line=Line(request.get_extra_info("socket")),
    )


def _obstacle(error: Exception, has_connected: bool) -> Obstacle:
    """Explains a failed dial, in a clause about the coordinator."""
    match error:
        case aiohttp.WSServerHandshakeError(headers=headers) if headers and _REASON in headers:
            reason = f"it turns this party away, since {printable_line(headers[_REASON])}"
            return Obstacle(reason, error.status == web.HTTPConflict.status_code)
        case aiohttp.ClientHttpProxyError():
            return Obstacle(
                f"the proxy in HTTPS_PROXY refuses the tunnel with status {error.status}. Have it "
                "allow this port, or name the host in NO_PROXY"
            )
        case aiohttp.ClientProxyConnectionError():
            return Obstacle(
                f"the proxy {error.host}:{error.port} in HTTPS_PROXY can't be reached. Mend it, or "
                "name the coordinator's host in NO_PROXY"
            )
        case aiohttp.ClientConnectorCertificateError(certificate_error=cause):
            if getattr(cause, "verify_code", None) == _EXPIRED:
                return Obstacle("its certificate has ended, and its operator must renew it")
            # A site that has worked waits, in case the network or a new kit is the cause.
            return Obstacle(
                f"it and this kit are not of one federation ({getattr(cause, 'verify_message', '')}"
                "). Use the latest kit from its operator, and exempt it from any TLS inspection",
                not has_connected,
            )
        case aiohttp.ClientConnectorError(os_error=socket.gaierror()):
            return Obstacle(
                f"the name {error.host} does not resolve. Check the DNS, or name a proxy in "
                "HTTPS_PROXY"
            )
        case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
            return Obstacle("nothing listens on that port")
        case TimeoutError():
            return Obstacle(f"nothing answered in {_DIAL_SECONDS} s. A firewall may be in the way")
        case aiohttp.ClientConnectorError(errno=int(code)) if code > 1:
            return Obstacle(os.strerror(code).lower())
        case aiohttp.ClientConnectionError():
            return Obstacle("it hung up, as it does if this kit's certificate has ended")
    return Obstacle(f"the dial failed ({type(error).__name__})")
