"""One checkpoint's folder: the server's state, the metrics so far, and its clients' files.

Each round that changes a client's state adds a new file. A checkpoint lists the files that belong
to it, so renaming the checkpoint commits them too. A file that none lists is later removed.
"""

import csv
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keras_models.base.errors import InputError
from pipelines.runs.versioned_rows import ROWS_FOLDER, RowFiles
from tfx_artifacts.store import arrays, folders

Row = dict[str, Any]
CLIENTS = "clients"  # the run's folder of client states
_CLIENT_LIST, _EXPERT_LIST = "clients.json", "experts.json"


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


class Snapshot(NamedTuple):
    """All that evaluation needs of a run at one round."""

    parameters: Any
    client_states: ClientStates


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A run as it was after one round."""

    state_file: Path
    history: list[Row]  # the rows of metrics.csv, from round 0
    client_states: ClientStates
    peak_megabytes: int | None

    @property
    def round(self) -> int:
        return len(self.history) - 1

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        manifest = folders.read_manifest(folder, "checkpoint")
        folders.require_intact(folder, manifest["sha256"])
        RowFiles(folder.parents[1] / ROWS_FOLDER).require_intact(listed_experts(folder))
        with (folder / "metrics.csv").open(newline="") as file:
            history = [
                {name: _number(cell) for name, cell in row.items()} for row in csv.DictReader(file)
            ]
        states = ClientStates(folder.parents[1] / CLIENTS, listed_clients(folder))
        return cls(folder / "state.npz", history, states, manifest["peak_megabytes"])


def write_checkpoint(
    folder: Path,
    state: Any,
    history: list[Row],
    states: ClientStates,
    store: Path,
    peak: int,
    experts: Sequence[str] = (),
) -> None:
    """Writes a checkpoint's folder. Frozen weights stay in the file `store`, and versioned rows in
    the files `experts`, so the saved state only names them."""
    with folders.new_folder(folder) as draft:
        arrays.save(draft / "state.npz", state, store)
        write_history(draft / "metrics.csv", history)
        if states.entries:
            states.seal()
            (draft / _CLIENT_LIST).write_text(json.dumps(sorted(states.entries.items())))
        if experts:
            (draft / _EXPERT_LIST).write_text(json.dumps(experts))
        checksums = folders.checksums(draft, draft.iterdir())
        folders.write_manifest(draft, "checkpoint", {"sha256": checksums, "peak_megabytes": peak})


def write_history(path: Path, history: list[Row]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: None for row in history for name in row}))
        writer.writeheader()
        writer.writerows(history)


def listed_clients(folder: Path) -> dict[int, Entry]:
    """Returns the state file that a checkpoint lists for each client, by the client's number."""
    file = folder / _CLIENT_LIST
    try:
        return {n: Entry(*entry) for n, entry in (folders.read_json(file) if file.exists() else ())}
    except (TypeError, ValueError):
        raise folders.damaged(file) from None


def listed_experts(folder: Path) -> list[str]:
    return folders.read_json(file) if (file := folder / _EXPERT_LIST).exists() else []


def _number(cell: str) -> float | None:
    return None if not cell else int(cell) if cell.isdecimal() else float(cell)
