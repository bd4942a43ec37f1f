"""Runs computations on TFF's own C++ runtime, which the local one is checked against.

Its worker listens on every network interface, without authentication, and can't be told not to.
This module starts the worker, because TFF waits for ever for a dead one and can leak a live one.
"""

import ctypes
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import portpicker
import tensorflow_federated as tff

from tff_algos.runtime.contexts import CallOptions, ClientUnavailable, Runtime, client_work, load
from tff_algos.runtime.engine import values

_MESSAGE_LIMITS = [(f"grpc.max_{way}_message_length", 2_000_000_000) for way in ("send", "receive")]
_PR_SET_PDEATHSIG = 1


class ReferenceRuntime(Runtime):
    """Takes handles, loaders and sinks as the local runtime does, but holds the whole cohort."""

    def __init__(self) -> None:
        port = portpicker.pick_unused_port()
        prctl = ctypes.CDLL(None).prctl
        self.worker = subprocess.Popen(
            [Path(tff.__file__).parent / "data" / "worker_binary", f"--port={port}"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        self._channel = grpc.insecure_channel(
            f"localhost:{port}", [*_MESSAGE_LIMITS, ("grpc.enable_http_proxy", 0)]
        )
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
        self.worker.kill()
        self.worker.wait()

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
