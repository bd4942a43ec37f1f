"""Runs computations on TFF's own C++ runtime, which the local one is checked against.

Its worker listens on every network interface, without authentication, and can't be told not to.
So `reference_worker.py` starts it where there is no network. TFF's own launcher would also wait for
ever for a dead worker, and can leak a live one.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import portpicker
import tensorflow_federated as tff

from tff_algos.runtime import reference_worker
from tff_algos.runtime.contexts import (
    CallOptions,
    ClientUnavailable,
    ClusterError,
    Runtime,
    client_work,
    load,
)
from tff_algos.runtime.engine import values

_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", 2_000_000_000),
    ("grpc.max_receive_message_length", 2_000_000_000),
    ("grpc.enable_http_proxy", 0),
]


class ReferenceRuntime(Runtime):
    """Takes handles, loaders and sinks as the local runtime does, but holds the whole cohort."""

    def __init__(self) -> None:
        # Only this user may enter the folder. A Unix socket's path must be short.
        self._folder = tempfile.TemporaryDirectory(prefix="tff", dir="/tmp")
        path = f"{self._folder.name}/worker"
        binary = Path(tff.__file__).parent / "data" / "worker_binary"
        launcher = [sys.executable, "-I", "-S", reference_worker.__file__]
        self.worker = subprocess.Popen(
            [*launcher, str(binary), str(portpicker.pick_unused_port()), path],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        assert self.worker.stdout
        with self.worker.stdout as said:
            reason = said.readline().strip()
        if reason:
            self.close()
            raise ClusterError(
                "TFF's own runtime would listen on every network interface, without "
                f"authentication, and this system allows it no network namespace ({reason}). Use "
                "--runtime local, or a container without a network."
            )
        self._channel = grpc.insecure_channel(f"unix:{path}", _CHANNEL_OPTIONS)
        self._stub = tff.framework.RemoteExecutorGrpcStub(self._channel)
        self._context = tff.framework.SyncExecutionContext(
            tff.framework.ResourceManagingExecutorFactory(self._connect),
            compiler_fn=tff.backends.native.desugar_and_transform_to_native,
            transform_args=tff.tensorflow.transform_args,
            transform_result=tff.tensorflow.transform_result,
        )

    def run(self, computation: tff.Computation, argument: object, options: CallOptions) -> Any:
        signature, missing = computation.type_signature, set[int]()

        def load_all(members: list[object]) -> list[object]:
            loaded: list[object] = [None] * len(members)
            for position in sorted(set(range(len(members))) - missing):
                try:
                    with client_work(options.store):
                        loaded[position] = load(members[position])
                except ClientUnavailable:
                    missing.add(position)
            return loaded

        def drop_missing(members: list[object]) -> list[object]:
            return [member for position, member in enumerate(members) if position not in missing]

        def deliver(results: list[object]) -> list[object]:
            remaining, positions = iter(results), range(len(results) + len(missing))
            with client_work(options.store):
                return [
                    None if position in missing else options.sink(position, next(remaining))
                    for position in positions
                ]

        for step in (load_all, drop_missing):
            argument = _map_cohorts(step, argument, signature.parameter)
        result = self._context.invoke(computation, argument)
        options.report_missing(missing)
        return _map_cohorts(deliver, result, signature.result)

    def close(self) -> None:
        self.worker.terminate()
        self.worker.wait()
        self._folder.cleanup()

    def _connect(self, cardinalities: dict[object, int]) -> tff.framework.RemoteExecutor:
        while self.worker.poll() is None and not self._stub.is_ready:
            time.sleep(0.05)
        if self.worker.poll() is not None:
            raise RuntimeError(f"TFF's worker process ended with status {self.worker.returncode}.")
        executor = tff.framework.RemoteExecutor(self._stub)
        executor.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
        return executor


def _map_cohorts(function: Callable[[list], list], value: Any, spec: tff.Type | None) -> Any:
    """Applies `function` to each `CLIENTS` list in `value`."""
    if values.is_per_client(spec):
        return function(value)
    if isinstance(spec, tff.StructType) and tff.types.contains(spec, values.is_per_client):
        pairs = zip(values.fields(value, spec), spec, strict=True)
        return values.contain([_map_cohorts(function, *pair) for pair in pairs], spec)
    return value
