"""Lets a site limit which users' models and losses the coordinator may make it build."""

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
    """Raises inside an `only` block that does not list this function or file."""
    if (names := _trusted.get()) is not None and name not in names:
        raise Untrusted(f"its operator has not allowed {name}, which takes --trust {name}")
