"""How a runtime gets a client's data: from a handle, through a store, inside that client's work."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Protocol

_thread = threading.local()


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
