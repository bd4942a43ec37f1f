"""Keeps a dataset out of sight while it is written, and then commits or discards it.

On a disk the draft is a hidden folder that is renamed. An object store can't rename a folder, so
there the files are written in place, and the manifest, written last, is the commit.
"""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from pipelines.data import storage
from pipelines.data.dataset import CLIENTS_FILE, SHARES, Dataset, Examples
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


def replace_dataset(path: Path, new: Dataset) -> bool:
    """Moves `new` to `path`, and returns whether the dataset there held the same clients and rows.

    If so, `new` gets its fingerprint. A fingerprint hashes Parquet files, whose bytes change with
    PyArrow's version, so no run could otherwise be resumed after an upgrade.
    """
    same = False
    with contextlib.suppress(InputError):  # there is none, or it is damaged
        earlier = Dataset(path)
        fingerprint = earlier.manifest["fingerprint"]
        same = fingerprint == new.manifest["fingerprint"] or _same_clients(earlier, new)
    if same:
        folders.write_manifest(new.path, "dataset", {**new.manifest, "fingerprint": fingerprint})
    storage.remove(path)
    new.path.rename(path)
    return same


def without_people(client: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in client.items() if key != "people"}


def _same_clients(old: Dataset, new: Dataset) -> bool:
    """Where `old` named no people, `new` may: that moves no row, and only counts them better."""
    rosters = [list(map(without_people, dataset.clients)) for dataset in (old, new)]
    had_group = bool(old.manifest["group"])
    return (old.classes, rosters[0]) == (new.classes, rosters[1]) and all(
        _same_rows(old.read(part, share=share), new.read(part, share=share), had_group)
        for part in range(len(old.clients))
        for share in SHARES
    )


def _same_rows(old: Examples, new: Examples, compares_people: bool) -> bool:
    if compares_people and not np.array_equal(old.people, new.people):
        return False
    arrays = ([rows.labels, rows.rows, *rows.inputs.values()] for rows in (old, new))
    return [*old.inputs] == [*new.inputs] and all(
        a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        for a, b in zip(*arrays, strict=True)
    )
