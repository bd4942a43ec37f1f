"""A checkpoint: the server's state, the metrics so far, and the files that it lists.

A client's state and an expert's weights each get a new file whenever they change. A checkpoint
lists its files, so renaming its folder commits them too. A file that none lists is later removed.
"""

import csv
import dataclasses
import hashlib
import io
import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tree

from keras_models.base.errors import InputError
from tfx_artifacts.store import arrays, folders

Row = dict[str, Any]
State = dict[str, np.ndarray]
VersionedRows = Sequence[tuple[Sequence[np.ndarray], np.ndarray]]  # stacks, each row's version
CLIENTS = "clients"  # the run's folder of client states
_CLIENT_LIST, _EXPERT_LIST = "clients.json", "experts.json"
# NumPy parses an array's header with `ast`, which fails now and then if two threads of Python 3.11
# use it at once (CPython's gh-106905).
_LOADING = threading.Lock()


class Entry(NamedTuple):
    """Says where a client's state is stored."""

    id: str
    file: str  # empty if the client's site keeps the state
    sha256: str


def state_file(number: int, round_number: int, digest: str) -> str:
    return f"{number // 1000:04}/{number:07}-{round_number}-{digest[:8]}.npz"


class ClientStates:
    """Holds the clients' states as a checkpoint lists them, and as later rounds change them."""

    def __init__(self, folder: Path, listed: Mapping[int, Entry]) -> None:
        self.folder = folder
        self.entries = dict(listed)
        self._uncommitted: set[int] = set()

    def require_intact(self) -> None:
        for entry in self.entries.values():
            if entry.file:
                _checked_content(self.folder, entry)

    def save(self, number: int, id: str, round_number: int, state: State) -> None:
        """Writes and lists a client's state. Threads may save different clients at once."""
        content = arrays.to_bytes(state)
        digest = hashlib.sha256(content).hexdigest()
        entry = Entry(id, state_file(number, round_number, digest), digest)
        if entry != self.entries.get(number):
            path = self.folder / entry.file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            self.record(number, entry)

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


def load_state(folder: Path, entry: Entry) -> State:
    """Reads the state that `entry` lists, after checking its checksum."""
    if not entry.file:
        raise InputError(
            f"The model of {entry.id!r} is at its site, and never leaves it. Export it there, with "
            "`fedweave export STATE --client ID --out MODEL`."
        )
    with _LOADING, np.load(io.BytesIO(_checked_content(folder, entry)), allow_pickle=False) as file:
        return dict(file)


def _checked_content(folder: Path, entry: Entry) -> bytes:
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


class RowFiles:
    """Stores the arrays of `Method.versioned_rows` row by row, so that a checkpoint writes only the
    rows that changed. A file holds one row of each array in a group, and is named by its SHA-256.
    """

    def __init__(self, run: Path) -> None:
        self._folder = run / "experts"
        self._written: dict[tuple[int, int], tuple[int, str]] = {}  # version and name, by row

    def store(self, state: Any, versioned: VersionedRows) -> tuple[Any, list[str]]:
        """Writes the rows whose version is new. Returns the state with the files' names, as bytes,
        in place of the stacked arrays, and a list of all those names."""
        paths = {id(array): arrays.name_of(path) for path, array in tree.flatten_with_path(state)}
        listed: dict[int, np.ndarray] = {}
        for group, (stacks, versions) in enumerate(versioned):
            for row, version in enumerate(versions.tolist()):
                if self._written.get((group, row), [None])[0] != version:
                    content = {paths[id(stack)]: stack[row] for stack in stacks}
                    self._written[group, row] = version, self._write(arrays.to_bytes(content))
            names = np.array([self._written[group, row][1] for row in range(len(versions))], bytes)
            listed |= dict.fromkeys(map(id, stacks), names)
        needed = sorted({name for _, name in self._written.values()})
        return tree.map_structure(lambda array: listed.get(id(array), array), state), needed

    def resolve(self, loaded: Any) -> Any:
        """Undoes `store`, for any part of a state."""

        def stacked(path: tuple[Any, ...], array: np.ndarray) -> np.ndarray:
            if path[0] not in ("model", "optimizer") or array.dtype.kind != "S":
                return array
            names, places = np.unique(array.astype(str), return_inverse=True)
            like = {arrays.name_of(path): 0}
            rows = [tree.flatten(arrays.load(self._file(name), like))[0] for name in names]
            return np.stack([rows[place] for place in places])

        return tree.map_structure_with_path(stacked, loaded)

    def require_intact(self, names: Iterable[str]) -> None:
        folders.require_intact(self._folder, {self._file(name).name: name for name in names})

    def remove_all_but(self, lists: Iterable[list[str]]) -> None:
        kept = {self._file(name) for names in lists for name in names}
        for path in {*self._folder.glob("*")} - kept:
            path.unlink()

    def _write(self, content: bytes) -> str:
        path = self._file(name := hashlib.sha256(content).hexdigest())
        if not path.exists() or folders.sha256_of(path) != name:
            with folders.new_file(path) as draft:
                draft.write_bytes(content)
        return name

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.npz"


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
        RowFiles(folder.parents[1]).require_intact(listed_experts(folder))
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
