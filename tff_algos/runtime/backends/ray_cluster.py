"""Joins a Ray cluster, or starts one that requires a token and makes no outside request."""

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
from types import ModuleType

import tensorflow as tf

from tff_algos.runtime.contexts import ClusterError

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# The process has one token, since Ray reads it only once.
_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
_SETTINGS = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextlib.contextmanager
def connected(address: str | None, workers: int) -> Iterator[ModuleType]:
    """Yields the module `ray`. Without an address, the cluster ends with the block."""
    if "ray" not in sys.modules and not importlib.util.find_spec("ray"):
        raise ClusterError("Ray is not installed. Install fedweave with its extra [ray].")
    if address:
        _require_listening(address)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment(_QUIET if address else _QUIET | _TOKEN))
        # The path must be short, because Ray puts Unix sockets under it.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        import ray

        stack.callback(ray.shutdown)
        if address:
            _join(ray, address)
        else:
            _start(ray, home, workers)
        yield ray


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """Sets environment variables for Ray's processes. Afterwards it also undoes Ray's changes."""
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _start(ray: ModuleType, home: Path, workers: int) -> None:
    if ray._raylet.get_authentication_mode() != ray._raylet.AuthenticationMode.TOKEN:
        raise ClusterError("Ray was imported without RAY_AUTH_MODE=token. Set that first.")
    # Without this file in its home, Ray asks the metadata servers of three clouds where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    gpus = len(tf.config.get_visible_devices("GPU"))
    resources = {"num_cpus": workers, "num_gpus": gpus, "include_dashboard": False}
    with _environment({"HOME": str(home)}):
        ray.init("local", _temp_dir=str(home), **resources, **_SETTINGS)


def _join(ray: ModuleType, address: str) -> None:
    try:
        ray.init(address, **_SETTINGS)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ClusterError(
            f"Can't join the Ray cluster at {address}: {reason}. This machine must be one of "
            "its nodes, with its RAY_AUTH_MODE and RAY_AUTH_TOKEN."
        ) from None


def _require_listening(address: str) -> None:
    """Fails fast if nothing listens at `address`. Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError):
        raise ClusterError(f"No Ray answers at {address}. Give its head's HOST:PORT.") from None
