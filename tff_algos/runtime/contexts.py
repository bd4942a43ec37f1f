"""Selects the runtime that computations run on, and how their clients are loaded and streamed.

A client's data is loaded from a handle, through a store, and only inside that client's work.
"""

import abc
import atexit
import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow_federated as tff

_thread = threading.local()
Sink = Callable[[int, Any], Any]  # (position in the cohort, that client's result) -> what to keep


@dataclasses.dataclass(frozen=True)
class ClientHandle:
    """Names one client's value in a `CLIENTS` argument. Only the store interprets the fields."""

    client: int
    kind: str
    split: str = "main"
    arguments: tuple[tuple[str, int | str | None], ...] = ()


@dataclasses.dataclass(frozen=True)
class KeptAtSite:
    """What a sink gets in place of a client's new state, if that client's site keeps the state."""

    sha256: str


class ClientStore(Protocol):
    def load(self, handle: ClientHandle) -> object:
        """Returns the value that `handle` names, or raises `ClientUnavailable`."""


class ClientUnavailable(Exception):
    """A store or a loader raises this to make the computation go on without that client."""


@contextlib.contextmanager
def client_work(store: ClientStore | None) -> Iterator[None]:
    """Marks this thread as running one client's step, with handles resolved by `store`."""
    before = in_client_work(), getattr(_thread, "store", None)
    _thread.working, _thread.store = True, store
    try:
        yield
    finally:
        _thread.working, _thread.store = before


def in_client_work() -> bool:
    """Returns whether this thread is loading a client, running its step or calling its sink."""
    return getattr(_thread, "working", False)


def current_store() -> ClientStore | None:
    """Returns the store of the client's work that this thread is in."""
    return _thread.store


def load(member: object) -> object:
    """Returns the value of a `CLIENTS` member: a handle, a loader function or the value itself."""
    if not isinstance(member, ClientHandle):
        return member() if callable(member) else member
    if _thread.store is None:
        raise RuntimeError(f"No store can load {member}. Make the call inside `serving(...)`.")
    return _thread.store.load(member)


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
