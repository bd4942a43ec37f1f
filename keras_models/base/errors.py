"""The error that bad input raises, in every package."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any


class InputError(ValueError):
    """A mistake that the user can mend. The message says what, where and how."""


def one_line(text: object, limit: int) -> str:
    """Shortens another library's message, to quote it in ours. Keras 3's hold terminal codes."""
    return " ".join(re.sub(r"\x1b\[\d+m", "", str(text)).split())[:limit].rstrip(".")


def first_few(names: Sequence[str], limit: int = 10) -> str:
    return ", ".join(names[:limit]) + f" and {len(names) - limit:,} more" * (len(names) > limit)


def check_choice(what: str, name: Any, known: Iterable[str]) -> str:
    """Returns `name` if it is known, and otherwise raises with the nearest known name."""
    known = list(known)
    if name in known:
        return str(name)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    listed = ", ".join(known[:30]) + (", …" if len(known) > 30 else "")
    raise InputError(f"Unknown {what} {name!r}. {hint}Choose from: {listed}.")
