"""The `serve` command, which needs neither TFF nor Beam."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_models.base.options import parse_options
from tfx_artifacts.server.listening import listening
from tfx_artifacts.server.options import ServeOptions
from tfx_artifacts.server.versions import Versions

_log = logging.getLogger("fedweave")


def serve(model: str | os.PathLike[str], **options: Any) -> None:
    """Serves a model over REST and gRPC, until SIGTERM or SIGINT.

    Args:
        model: A folder that `export` or `push` wrote, or one version in it.
        **options: The flags of `fedweave serve`, such as `rest_api_port=8501`.
    """
    (settings,) = parse_options(options, ServeOptions)
    # Requests run side by side, a core each. Waking threads for each op would double a row's time.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    with _collecting_rarely():
        asyncio.run(_serve(Versions(Path(model)), settings))


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Keeps Python's garbage collector from slowing requests down.

    It would stop them all to walk TensorFlow's modules, and double the time that JSON's lists take.
    """
    usual = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()


async def _serve(versions: Versions, options: ServeOptions) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with listening(versions, options) as addresses:
        _log.info(
            "Serving version %d at http://%s/v1/models/%s, and gRPC at %s.",
            versions.current.version,
            addresses.rest,
            options.model_name,
            addresses.grpc,
        )
        await stop.wait()
        _log.info("Finishing the requests under way.")
