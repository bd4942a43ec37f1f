"""Reads LEAF's JSON, one client at a time.

The format is `{"users": [...], "user_data": {USER: {"x": [...], "y": [...]}}}`.
"""

import codecs
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import ijson

from keras_models.base.errors import InputError
from pipelines.data.readers.compression import open_plain
from pipelines.data.readers.federated import Example, FederatedSource

_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(users|num_samples|hierarchies|user_data)"\s*:')


def is_leaf(path: Path, start: bytes) -> bool:
    """Looks for a user's `x`, since a record of JSON Lines may have a field `users` too."""
    if not _START.match(start):
        return False
    with contextlib.suppress(ijson.JSONError, UnicodeError), _open(path) as file:
        events = (event for event in ijson.parse(file) if event[1:] == ("map_key", "x"))
        return any(prefix.startswith("user_data.") for prefix, _, _ in events)
    return False


class LeafSource(FederatedSource):
    def _examples(self) -> Iterator[Example]:
        try:
            with _open(self.path) as file:
                for user, data in ijson.kvitems(file, "user_data", use_float=True):
                    columns = list(data.values()) if isinstance(data, dict) else [None]
                    lengths = {len(one) if isinstance(one, list) else None for one in columns}
                    if len(lengths) > 1 or None in lengths:
                        raise InputError(
                            f"The user {user!r} in {self.path} needs lists x and y of one length."
                        )
                    for row in zip(*columns, strict=True):
                        yield user, dict(zip(data, row, strict=True))
        except (ijson.JSONError, UnicodeError, RecursionError):
            raise InputError(
                f"{self.path} is not whole JSON in UTF-8. Copy it again, and write null for NaN."
            ) from None


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    with open_plain(path) as file:
        if file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        yield file
