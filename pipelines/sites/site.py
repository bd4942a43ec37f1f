"""`site`: holds one file, dials the coordinator, and answers what its operator allows."""

import contextlib
import itertools
import logging
import threading
from concurrent import futures
from os import PathLike
from pathlib import Path
from typing import Any

from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, ReturnCode
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.message import Message

from keras_models.base.errors import InputError
from pipelines.sites import flare
from pipelines.sites.agent import open_agent
from pipelines.sites.kit import TRAINER, Kit

_POLL_SECONDS, _POLLS_A_CHECK = 0.5, 6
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

        def answer(request: Message) -> futures.Future[Message] | Message:
            content, reply = flare.payload_of(request), futures.Future[Message]()
            if not content or request.get_header(MessageHeaderKey.ORIGIN) != TRAINER:
                return make_reply(ReturnCode.INVALID_REQUEST)
            agent.submit(
                content, lambda body: reply.set_result(make_reply(ReturnCode.OK, body=body))
            )
            return reply

        cell.register_request_cb(channel=flare.CHANNEL, topic=flare.REQUEST, cb=answer)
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
