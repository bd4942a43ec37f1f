"""The `serve` command: listens on both ports, watches for new versions, and stops gently."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from keras_models.base.errors import InputError
from keras_models.base.options import parse_options
from tfx_artifacts.server.options import ServeOptions
from tfx_artifacts.server.rest import Rest
from tfx_artifacts.server.rpc import grpc_server
from tfx_artifacts.server.service import Service
from tfx_artifacts.server.versions import Versions

_log = logging.getLogger("fedweave")
_GRACE_SECONDS, _EXIT_SECONDS = 25, 27  # Kubernetes waits 30
_CLIENTS_FAULTS = (HttpProcessingError, web.RequestPayloadError)
# aiohttp would log a traceback for each client that does not speak HTTP.
_http_log = logging.getLogger("fedweave.http")
_http_log.addFilter(lambda log: not (log.exc_info and isinstance(log.exc_info[1], _CLIENTS_FAULTS)))


def serve(model: str | os.PathLike[str], **options: Any) -> None:
    """Serves a model over REST and gRPC, until SIGTERM or SIGINT.

    If a call of the model is still running 27 seconds after the signal, it ends the process.

    Args:
        model: A folder that `export` or `push` wrote, or one version in it.
        **options: The flags of `fedweave serve`, such as `rest_api_port=8501`.
    """
    (settings,) = parse_options(options, ServeOptions)
    # Requests run side by side, a core each. Waking threads for each op would double a row's time.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    # The garbage collector would stop all requests to walk TensorFlow's modules, and would double
    # the time that JSON's many small lists take.
    threshold = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(200_000)
    deadline = threading.Timer(_EXIT_SECONDS, _exit_now)
    try:
        asyncio.run(_serve(Versions(Path(model)), settings, deadline))
    finally:
        deadline.cancel()
        gc.set_threshold(*threshold)
        gc.unfreeze()


def _exit_now() -> None:
    """Ends the process. TensorFlow's calls can't be stopped, and Python would wait for them."""
    _log.warning("The server exits without waiting for the work that is still running.")
    os._exit(0)


async def _serve(versions: Versions, options: ServeOptions, deadline: threading.Timer) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with listening(versions, options) as (rest, grpc):
        _log.info(
            "Serving version %d at http://%s/v1/models/%s, and gRPC at %s.",
            versions.current.version,
            rest,
            options.model_name,
            grpc,
        )
        await stop.wait()
        deadline.start()
        _log.info("Finishing the requests under way.")


@contextlib.asynccontextmanager
async def listening(versions: Versions, options: ServeOptions) -> AsyncIterator[tuple[str, str]]:
    """Yields the REST and gRPC addresses and serves. It then finishes the requests under way."""
    with _bound(options.host, options.rest_api_port, "--rest_api_port") as rest_socket:
        with _bound(options.host, options.port, "--port") as probe:  # gRPC's error has no reason
            grpc_address = _address(probe)
        service = Service(versions, options)
        rpc = grpc_server(service)
        rpc.add_insecure_port(grpc_address)
        await rpc.start()
        runner = web.AppRunner(
            Rest(service).application(),
            access_log=None,
            logger=_http_log,
            handler_cancellation=True,  # when the client has gone, as gRPC does
            shutdown_timeout=1,
            keepalive_timeout=options.idle_timeout_seconds,
        )
        await runner.setup()
        site = web.SockSite(runner, rest_socket, backlog=1024)
        await site.start()
        watcher = asyncio.create_task(_watch(versions, options.file_system_poll_wait_seconds))
        try:
            yield _address(rest_socket), grpc_address
        finally:
            service.stopping = True
            watcher.cancel()
            await site.stop()
            await asyncio.gather(rpc.stop(_GRACE_SECONDS), _drain(service))
            await runner.cleanup()
            service.join()


async def _watch(versions: Versions, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        with contextlib.suppress(OSError):  # a version moved while it was looked at: look again
            await asyncio.to_thread(versions.refresh)


async def _drain(service: Service) -> None:
    """Waits for the requests under way. aiohttp's shutdown would cut off an arriving body."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS):
            await asyncio.sleep(0.1)  # for requests that are accepted, and not yet read
            while service.under_way:
                await asyncio.sleep(0.02)
    service.close()


def _bound(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or -1
        reason = os.strerror(number) if number > 0 else "No such host"
        raise InputError(
            f"Can't listen on {host}, port {port}: {reason}. Choose another {flag} or --host."
        ) from None


def _address(bound: socket.socket) -> str:
    host, port, *_ = bound.getsockname()
    return f"[{host}]:{port}" if bound.family == socket.AF_INET6 else f"{host}:{port}"
