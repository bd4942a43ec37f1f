"""Lets a test compare real sites with a simulation, from which they differ on purpose."""

import contextlib
from unittest import mock

from tff_algos.runtime.backends.sites import blanking


@contextlib.contextmanager
def plain_updates():
    """Makes the sites in this process send their updates without blanking and without noise."""
    with mock.patch.object(blanking, "blanked", lambda update, *_, **__: update):
        yield
