"""Joining a Ray cluster, or starting one that needs a token and sends nothing out."""

import contextlib
import importlib.util
import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from tff_algos.runtime.contexts import ClusterError

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# One for the process, since Ray reads it only once.
_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
_SETTINGS = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextlib.contextmanager
def connected(address: str | None, workers: int) -> Iterator[Any]:
    """Yields the module `ray`. Without an address, the cluster ends with the block."""
    if "ray" not in sys.modules and not importlib.util.find_spec("ray"):
        raise ClusterError("Ray is not installed. Install fedweave with its extra [ray].")
    if address:
        _require_listening(address)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _QUIET if address else _QUIET | _TOKEN))
        # Short, as Ray's sockets lie under it.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        import ray

        stack.callback(ray.shutdown)
        if address:
            _join(ray, address)
        else:
            _start(ray, home, workers)
        yield ray


def _start(ray: Any, home: Path, workers: int) -> None:
    if ray._raylet.get_authentication_mode() != ray._raylet.AuthenticationMode.TOKEN:
        raise ClusterError("Ray was imported without RAY_AUTH_MODE=token. Set that first.")
    # Without this file in its home, Ray asks the metadata servers of three clouds where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    alone = {"num_cpus": workers, "num_gpus": 0, "include_dashboard": False}
    with mock.patch.dict(os.environ, HOME=str(home)):
        ray.init("local", _temp_dir=str(home), **alone, **_SETTINGS)


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, **_SETTINGS)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ClusterError(
            f"Can't join the Ray at {address}: {reason}. This machine must be one of its nodes, "
            "with its RAY_AUTH_MODE and RAY_AUTH_TOKEN."
        ) from None


def _require_listening(address: str) -> None:
    """Ray itself would try for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError):
        raise ClusterError(f"No Ray answers at {address}. Give its head's HOST:PORT.") from None
