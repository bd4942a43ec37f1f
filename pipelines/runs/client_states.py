"""The list of clients' state files. Each round that changes a client's state adds a new file.

A checkpoint lists the files that belong to it, so renaming the checkpoint commits them too. A file
that no checkpoint lists is ignored, and later removed.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from keras_models.base.errors import InputError
from tfx_artifacts.store import folders


class Entry(NamedTuple):
    """Where one client's state is stored."""

    id: str
    file: str  # empty if the client's site keeps the state
    sha256: str


def state_file(number: int, round_number: int, digest: str) -> str:
    return f"{number // 1000:04}/{number:07}-{round_number}-{digest[:8]}.npz"


class ClientStates:
    """The states as one checkpoint lists them, and as later rounds change them."""

    def __init__(self, folder: Path, listed: Mapping[int, Entry]) -> None:
        self.folder = folder
        self.entries = dict(listed)
        self._uncommitted: set[int] = set()

    def require_intact(self) -> None:
        for entry in self.entries.values():
            if entry.file:
                checked_content(self.folder, entry)

    def record(self, number: int, entry: Entry) -> None:
        """Lists a client's new file, and removes its last one unless a checkpoint lists that."""
        if number in self._uncommitted:
            (self.folder / self.entries[number].file).unlink()
        self.entries[number] = entry
        if entry.file:
            self._uncommitted.add(number)

    def seal(self) -> None:
        """Flushes the files written since the last call. `record` no longer removes them."""
        files = [self.folder / self.entries[number].file for number in self._uncommitted]
        self._uncommitted = set()
        folders.flush(*files, *{above for file in files for above in file.parents[:3]})

    def remove_all_but(self, kept: Iterable[Entry]) -> None:
        names = {entry.file for entry in kept}
        for path in self.folder.glob("*/*.npz"):
            if f"{path.parent.name}/{path.name}" not in names:
                path.unlink()


def checked_content(folder: Path, entry: Entry) -> bytes:
    """Returns the bytes of a state's file, and raises if they don't have the listed checksum."""
    path = folder / entry.file
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != entry.sha256:
        raise InputError(
            f"The state of the client {entry.id!r}, {path}, is missing or damaged. Restore it "
            "from a copy, or go back to before it was written: remove the checkpoints that "
            "list it, and train with --resume."
        )
    return content
