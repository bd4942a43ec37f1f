"""One checkpoint's folder: the server's state, the metrics so far, and its clients' files."""

import csv
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipelines.runs.client_states import ClientStates, Entry
from pipelines.runs.expert_files import EXPERTS, ExpertFiles
from tfx_artifacts.store import arrays, folders

Row = dict[str, Any]
CLIENTS = "clients"  # the run's folder of client states
_CLIENT_LIST, _EXPERT_LIST = "clients.json", "experts.json"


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
        ExpertFiles(folder.parents[1] / EXPERTS).require_intact(listed_experts(folder))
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
