"""Reads and writes the file in which a client keeps its state between rounds."""

import hashlib
import io
from pathlib import Path

import numpy as np

from pipelines.runs.client_states import ClientStates, Entry, checked_content
from tfx_artifacts.store import arrays

State = dict[str, np.ndarray]


def load_state(folder: Path, entry: Entry) -> State:
    with np.load(io.BytesIO(checked_content(folder, entry)), allow_pickle=False) as file:
        return dict(file)


def save_state(states: ClientStates, number: int, id: str, round_number: int, state: State) -> None:
    """Writes the state and lists it in `states`. Threads may save different clients at once."""
    content = arrays.to_bytes(state)
    digest = hashlib.sha256(content).hexdigest()
    entry = Entry(id, f"{number // 1000:04}/{number:07}-{round_number}-{digest[:8]}.npz", digest)
    if entry != states.entries.get(number):
        path = states.folder / entry.file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        states.record(number, entry)
