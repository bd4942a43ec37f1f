"""Choosing the runtime that computations run on, and streaming their results."""

import abc
import atexit
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow_federated as tff

Sink = Callable[[int, Any], Any]  # (position in the cohort, that client's result) -> what to keep


class ClusterError(RuntimeError):
    """The message says what is wrong with the cluster, and what to do."""


def keep(_: int, value: Any) -> Any:
    return value


class Runtime(tff.framework.SyncContext):
    """A TFF context whose `CLIENTS` arguments may be loaders: functions that return the value."""

    sink: Sink = staticmethod(keep)

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the runtime's threads and processes."""


@contextlib.contextmanager
def using(runtime: Runtime) -> Iterator[None]:
    """Runs computations on `runtime` inside a `with` block, and closes it afterwards."""
    with contextlib.closing(runtime), tff.framework.get_context_stack().install(runtime):
        yield


def current() -> Any:
    return tff.framework.get_context_stack().current


def stream(sink: Sink, computation: tff.Computation, *arguments: Any) -> Any:
    """Calls `computation`, and puts `sink(position, value)` in place of each client's results.

    The local runtime calls the sink from its worker threads, as each client finishes.
    """
    runtime = current()
    if not isinstance(runtime, Runtime):
        raise RuntimeError("Streaming needs a fedweave runtime: call use_local_runtime() first.")
    runtime.sink = sink
    try:
        return computation(*arguments)
    finally:
        runtime.sink = keep


# TFF's default context prints an AttributeError if it is still alive when Python shuts down.
@atexit.register
def _drop_default_context() -> None:
    class Closed(tff.framework.SyncContext):
        def invoke(self, comp: tff.Computation, arg: Any) -> Any:
            raise RuntimeError("Python is shutting down.")

    tff.framework.set_default_context(Closed())
