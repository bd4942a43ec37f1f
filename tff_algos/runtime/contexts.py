"""Selects the runtime that computations run on, and how their clients are loaded and streamed."""

import abc
import atexit
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow_federated as tff

from tff_algos.runtime.clients import ClientStore

Sink = Callable[[int, Any], Any]  # (position in the cohort, that client's result) -> what to keep


class ClusterError(RuntimeError):
    """A cluster can't be started or used. The message says why, and what to do."""


@dataclasses.dataclass(frozen=True)
class CallOptions:
    """What the enclosing `stream`, `serving` and `missing_clients` ask of a computation's call."""

    sink: Sink = lambda _, value: value
    store: ClientStore | None = None
    reopen: Callable[[], ClientStore] | None = None
    report_missing: Callable[[Iterable[int]], None] = lambda _: None


_options = contextvars.ContextVar("call_options", default=CallOptions())  # noqa: B039  (frozen)


@contextlib.contextmanager
def _with_options(**changes: Any) -> Iterator[None]:
    token = _options.set(dataclasses.replace(_options.get(), **changes))
    try:
        yield
    finally:
        _options.reset(token)


class Runtime(tff.framework.SyncContext):
    """A TFF context whose `CLIENTS` arguments may hold handles and loaders as well as values."""

    devices: Sequence[str] = ()  # the devices that clients are spread over, if any

    def invoke(self, comp: tff.Computation, arg: object) -> Any:
        # The empty context keeps these options from a computation that a sink or a loader calls.
        return contextvars.Context().run(self.run, comp, arg, _options.get())

    @abc.abstractmethod
    def run(self, computation: tff.Computation, argument: object, options: CallOptions) -> Any:
        """Returns the computation's result, as NumPy values."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the runtime's threads and processes."""


@contextlib.contextmanager
def using(runtime: Runtime) -> Iterator[None]:
    """Runs computations on `runtime` inside a `with` block, and closes it afterwards."""
    with contextlib.closing(runtime), installed(runtime):
        yield


def installed(runtime: Runtime) -> contextlib.AbstractContextManager[object]:
    """Runs this thread's computations on `runtime` inside a `with` block, and leaves it open."""
    return tff.framework.get_context_stack().install(runtime)


def current() -> Any:
    """Returns this thread's TFF context: a `Runtime`, or one of TFF's own."""
    return tff.framework.get_context_stack().current


def current_options() -> CallOptions:
    """Returns what the enclosing `with` blocks ask of a call."""
    return _options.get()


def serving(
    store: ClientStore, reopen: Callable[[], ClientStore] | None
) -> contextlib.AbstractContextManager[None]:
    """Loads every `ClientHandle` through `store` inside a `with` block.

    `reopen` is a picklable function that a Ray worker calls once to open its own store. Without
    it, clients run on this process's threads even under Ray.
    """
    return _with_options(store=store, reopen=reopen)


@contextlib.contextmanager
def missing_clients() -> Iterator[set[int]]:
    """Yields a set that collects the cohort positions of unavailable clients in a `with` block.

    Such a client is left out of the pass in which it failed to load and of the call's later
    passes. Its `CLIENTS` results from those passes are None, and do not reach the sink.
    """
    missing: set[int] = set()
    with _with_options(report_missing=missing.update):
        yield missing


def stream(sink: Sink, computation: Callable[..., Any], *arguments: object) -> Any:
    """Calls `computation`, and puts `sink(position, value)` in place of each client's results.

    The local runtime calls the sink from its worker threads, as each client finishes.
    """
    if not isinstance(current(), Runtime):
        raise RuntimeError("Streaming needs a fedweave runtime: call use_local_runtime() first.")
    with _with_options(sink=sink):
        return computation(*arguments)


# TFF's default context prints an AttributeError if it is still alive when Python shuts down.
@atexit.register
def _drop_default_context() -> None:
    class Closed(tff.framework.SyncContext):
        def invoke(self, comp: tff.Computation, arg: object) -> None:
            raise RuntimeError("Python is shutting down.")

    tff.framework.set_default_context(Closed())
