"""`serve`: the model server, until a signal stops it. Needs neither TFF nor Beam."""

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
    """Returns after SIGTERM or SIGINT. `options` are the fields of `ServeOptions`."""
    (settings,) = parse_options(options, ServeOptions)
    # Requests run side by side, a core each. Waking threads for each op would double a row's time.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    with _little_collecting():
        asyncio.run(_serve(Versions(Path(model)), settings))


@contextlib.contextmanager
def _little_collecting() -> Iterator[None]:
    """The collector would stop all requests to walk TensorFlow's modules, and would double the
    time that JSON's many small lists take."""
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
