"""`coordinator`: the one process that listens. It forwards between `train` and the sites."""

import contextlib
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Collection
from os import PathLike
from pathlib import Path

from nvflare.fuel.f3.cellnet.core_cell import CellAgent
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, MessagePropKey, ReturnCode
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.message import Message

from keras_models.base.errors import InputError
from pipelines.sites import flare
from pipelines.sites.kit import TRAINER, Kit

_POLL_SECONDS = 0.5
_log = logging.getLogger("fedweave")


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

    with flare.open_cell(opened, flare.SERVER) as cell, contextlib.suppress(KeyboardInterrupt):
        core = cell.core_cell
        core.set_cell_connected_cb(connected)
        core.set_cell_disconnected_cb(disconnected)
        core.add_incoming_filter("*", "*", screen)
        core.register_request_cb(flare.CHANNEL, flare.STATUS, status)
        cell.start()
        where = "this machine only" if opened.loopback else "every network interface"
        _log.info("Listening at %s, on %s, for %s.", opened.address, where, ", ".join(valid))
        while True:
            time.sleep(_POLL_SECONDS)
            valid = opened.sites()
            for site in connections.copy().keys() - {*valid, TRAINER}:
                _log.warning("%s is revoked, and is refused.", site)
                core.fire_and_forget(flare.CHANNEL, flare.REVOKED, site, Message(), optional=True)
                connections.pop(site, None)


def may_pass(peer: str, origin: str, destination: str, sites: Collection[str]) -> bool:
    """Allows a message only under the name in its sender's certificate, and only between `train`
    and a site that is not revoked. So one site can never ask anything of another."""
    if peer == TRAINER:
        return origin == peer and destination in (*sites, flare.SERVER)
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
