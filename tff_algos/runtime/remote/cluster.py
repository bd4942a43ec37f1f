"""Joining a Ray cluster, or starting one that needs a token and sends nothing out."""

import contextlib
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray reads it only once
_SETTINGS = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextlib.contextmanager
def connected(address: str | None, workers: int) -> Iterator[Any]:
    """Yields the module `ray`. Without an address, the cluster ends with the block."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _QUIET))
        if address:
            _require_listening(address)
        else:
            token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
            stack.enter_context(mock.patch.dict(os.environ, token))
            folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
            )
        import ray

        stack.callback(ray.shutdown)
        if address:
            ray.init(address, **_SETTINGS)
        else:
            _start(ray, folder, workers)
        yield ray


def _start(ray: Any, folder: Path, workers: int) -> None:
    # Without this file in its home, Ray asks the metadata servers of three clouds where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with mock.patch.dict(os.environ, HOME=str(folder)):
        ray.init(
            "local",
            num_cpus=workers,
            num_gpus=0,
            include_dashboard=False,
            _temp_dir=str(folder),
            **_SETTINGS,
        )


def _require_listening(address: str) -> None:
    """Ray itself would try for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError):
        raise ConnectionError(f"No Ray cluster answers at {address}") from None
