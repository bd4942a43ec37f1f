"""Drops the lines about oneDNN that TensorFlow's import writes whatever its log level is."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator

_BANNER = re.compile(rb"absl::InitializeLog|oneDNN custom operations")


@contextlib.contextmanager
def without_banner() -> Iterator[None]:
    """Holds back what is written to stderr in the block, and then passes on all other lines."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not _BANNER.search(line))
