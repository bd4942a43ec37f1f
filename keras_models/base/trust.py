"""Limits which models and losses of a user's own may be built, for a process that takes orders."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator

from keras_models.base.errors import InputError

_trusted = contextvars.ContextVar[Collection[str] | None]("trusted", default=None)


class Untrusted(InputError):
    """A model or loss was asked for that the operator has not named."""


@contextlib.contextmanager
def only(names: Collection[str]) -> Iterator[None]:
    """Refuses every other function or model file in a `with` block. Outside one, all are built."""
    token = _trusted.set(names)
    try:
        yield
    finally:
        _trusted.reset(token)


def require_trusted(name: str) -> None:
    if (names := _trusted.get()) is not None and name not in names:
        raise Untrusted(f"its operator has not allowed {name}, which takes --trust {name}")
