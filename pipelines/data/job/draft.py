"""Keeps a dataset out of sight while it is written, and then commits or discards it.

On a disk the draft is a hidden folder that is renamed. An object store can't rename a folder, so
there the files are written in place, and the manifest, written last, is the commit.
"""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from pathlib import Path

from keras_models.base.errors import InputError
from pipelines.data import storage
from pipelines.data.dataset import CLIENTS_FILE
from tfx_artifacts.store import folders

REJECTS_FILE = "rejects.csv"
_CLAIM = "fedweave-claim"
_PARTS = f"parts/{'[0-9]' * 4}/{'[0-9]' * 7}.parquet"


@dataclasses.dataclass(frozen=True)
class Draft:
    out: Path
    folder: Path  # where the dataset's files are written
    token: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))

    @property
    def workspace(self) -> Path:
        """The folder for this job's temporary files. No other job or user writes there."""
        return self.folder / f"job-{self.token}"

    @property
    def scratch(self) -> Path:
        return self.workspace / "scratch"

    @property
    def is_whole(self) -> bool:
        return (self.folder / folders.MANIFEST).exists()

    def claim(self) -> None:
        """Makes this job the only writer of a bucket's folder. Of two at once, both may lose."""
        if not isinstance(self.folder, storage.BeamPath):
            return
        claim = self.workspace / _CLAIM
        with storage.create(claim) as file:
            file.write(self.token.encode())
        if self.folder.matches(f"job-*/{_CLAIM}") != [claim] or self.is_whole:
            storage.remove(self.workspace)
            raise InputError(f"Another job is writing {self.out}. Choose another --out.")

    def commit(self) -> None:
        """Removes the temporary files and moves the dataset into place. It may be repeated."""
        storage.remove(self.workspace)
        if self.folder != self.out and self.folder.exists():
            folders.commit(self.folder, self.out)

    def discard(self) -> None:
        """Removes what this job wrote, and nothing else."""
        if not isinstance(self.folder, storage.BeamPath):
            storage.remove(self.folder)
            return
        if (self.workspace / _CLAIM).exists():
            for pattern in (folders.MANIFEST, CLIENTS_FILE, REJECTS_FILE, _PARTS):
                self.folder.remove_files(pattern)
        storage.remove(self.workspace)


@contextlib.contextmanager
def new_draft(out: Path) -> Iterator[Draft]:
    """Yields a draft that is committed if the block ends well, and discarded otherwise."""
    storage.require_empty(out)
    in_place = isinstance(out, storage.BeamPath)
    with contextlib.nullcontext(out) if in_place else folders.new_folder(out) as folder:
        draft = Draft(out, folder)
        try:
            draft.claim()
            yield draft
        except BaseException:
            with contextlib.suppress(OSError):  # the first fault is the one to report
                draft.discard()
            raise
        storage.remove(draft.workspace)
