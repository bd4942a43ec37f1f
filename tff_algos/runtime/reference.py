"""TFF's own C++ runtime, which the local one is checked against.

Its worker listens on every network interface, without authentication, and can't be told not to.
TFF would wait for ever for a dead worker and can leave a live one behind, so it is started here.
"""

import ctypes
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

import grpc
import portpicker
import tensorflow_federated as tff

from tff_algos.runtime.contexts import Runtime
from tff_algos.runtime.engine import values

_MESSAGE_LIMITS = [(f"grpc.max_{way}_message_length", 2_000_000_000) for way in ("send", "receive")]
_PR_SET_PDEATHSIG = 1


class ReferenceRuntime(Runtime):
    """Takes loaders and sinks as the local runtime does, but holds the whole cohort."""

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

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        signature = comp.type_signature
        arg = _map_clients(lambda _, client: values.load(client), arg, signature.parameter)
        return _map_clients(self.sink, self._context.invoke(comp, arg), signature.result)

    def close(self) -> None:
        self.worker.kill()
        self.worker.wait()

    def _connect(self, cardinalities: dict[Any, int]) -> tff.framework.RemoteExecutor:
        while self.worker.poll() is None and not self._stub.is_ready:
            time.sleep(0.05)
        if self.worker.poll() is not None:
            raise RuntimeError(f"TFF's worker process ended with status {self.worker.returncode}.")
        executor = tff.framework.RemoteExecutor(self._stub)
        executor.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
        return executor


def _map_clients(function: Any, value: Any, spec: tff.Type | None) -> Any:
    if values.is_per_client(spec):
        return [function(position, member) for position, member in enumerate(value)]
    if isinstance(spec, tff.StructType) and tff.types.contains(spec, values.is_per_client):
        pairs = zip(values.fields(value, spec), spec, strict=True)
        return values.contain([_map_clients(function, *pair) for pair in pairs], spec)
    return value
