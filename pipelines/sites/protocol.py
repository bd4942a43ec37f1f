"""What the coordinator, the sites and `train` must have in common. It imports no TensorFlow."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

PROTOCOL = 9  # it goes up whenever a message changes its meaning
TIMED_LOG = "%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"  # so that their logs can be aligned
_MAX_CHARACTERS = 2000


class SiteRefused(Exception):
    """A site won't do what was asked, or its file does not fit."""


class SiteFailed(SiteRefused):
    """A site would take part, but can't. Only `--min_sites` lets a command go on without it."""


class Link(Protocol):
    """Carries a request to a site, and its answer back."""

    progress: dict[str, Any]  # what the command is doing, which `status` shows

    def ask(self, site: str, content: bytes, seconds: float, stop: threading.Event) -> bytes | None:
        """Returns the site's answer, or None if it can't be reached, is late, or `stop` is set.

        Raises `SiteFailed` if asking again is of no use.
        """

    def why_late(self, site: str) -> str:
        """Says why the site has not answered yet, in a clause such as "it is not connected"."""


# Given the coordinator's folder, opens the link to the sites, and names those that are not revoked.
Connect = Callable[[Path], contextlib.AbstractContextManager[tuple[Link, list[str]]]]


def printable_line(sent: object) -> str:
    """Makes another party's text fit for a log or a terminal."""
    return "".join(filter(str.isprintable, str(sent)[:_MAX_CHARACTERS]))
