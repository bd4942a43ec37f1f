"""What clients keep between rounds: an immutable file for each client and round that changed it.

A checkpoint lists the files that belong to it, so renaming the checkpoint commits them too. A file
that no checkpoint lists is ignored, and later removed.
"""

import functools
import hashlib
import io
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_models.base.errors import InputError
from tfx_artifacts.store import arrays, folders


class Entry(NamedTuple):
    id: str
    file: str
    sha256: str


class ClientStates:
    """The states as one checkpoint lists them, and as later rounds change them."""

    def __init__(self, folder: Path, listed: Mapping[int, Entry]) -> None:
        self._folder = folder
        self.entries = dict(listed)
        self._uncommitted: set[int] = set()

    def load(self, number: int) -> dict[str, np.ndarray] | None:
        """None only for a client that has never had a state."""
        if (entry := self.entries.get(number)) is None:
            return None
        with np.load(io.BytesIO(self._content(entry)), allow_pickle=False) as file:
            return dict(file)

    def loader(self, number: int, new: Callable[[], Any]) -> Callable[[], Any]:
        """Gives that client's state, or else `new()`. It knows of no other client."""
        if (entry := self.entries.get(number)) is None:
            return new
        return functools.partial(
            ClientStates(self._folder.absolute(), {number: entry}).load, number
        )

    def require_intact(self) -> None:
        for entry in self.entries.values():
            self._content(entry)

    def save(self, number: int, id: str, round_number: int, state: Any) -> None:
        """Threads may save different clients at once."""
        content = arrays.to_bytes(state)
        digest = hashlib.sha256(content).hexdigest()
        entry = Entry(
            id, f"{number // 1000:04}/{number:07}-{round_number}-{digest[:8]}.npz", digest
        )
        if entry == (earlier := self.entries.get(number)):
            return
        path = self._folder / entry.file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if earlier and number in self._uncommitted:
            (self._folder / earlier.file).unlink()
        self.entries[number] = entry
        self._uncommitted.add(number)

    def seal(self) -> None:
        """Flushes the files written since the last call, which `save` never removes again."""
        files = [self._folder / self.entries[number].file for number in self._uncommitted]
        self._uncommitted = set()
        folders.flush(*files, *{above for file in files for above in file.parents[:3]})

    def remove_all_but(self, kept: Iterable[Entry]) -> None:
        names = {entry.file for entry in kept}
        for path in self._folder.glob("*/*.npz"):
            if f"{path.parent.name}/{path.name}" not in names:
                path.unlink()

    def _content(self, entry: Entry) -> bytes:
        path = self._folder / entry.file
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != entry.sha256:
            raise InputError(
                f"The state of the client {entry.id!r}, {path}, is missing or damaged. Restore it "
                "from a copy, or go back to before it was written: remove the checkpoints that "
                "list it, and train with --resume."
            )
        return content
