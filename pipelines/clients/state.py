"""Reads and writes the file in which a client keeps its state between rounds."""

import hashlib
import io
import threading
from pathlib import Path

import numpy as np

from keras_models.base.errors import InputError
from pipelines.runs.checkpoint import ClientStates, Entry, checked_content, state_file
from tfx_artifacts.store import arrays

State = dict[str, np.ndarray]

# NumPy parses an array's header with `ast`, which fails now and then if two threads of Python 3.11
# use it at once (CPython's gh-106905).
_LOADING = threading.Lock()


def load_state(folder: Path, entry: Entry) -> State:
    """Reads the state that `entry` lists, after checking its checksum."""
    if not entry.file:
        raise InputError(
            f"The model of {entry.id!r} is at its site, and never leaves it. Export it there, with "
            "`fedweave export STATE --client ID --out MODEL`."
        )
    with _LOADING, np.load(io.BytesIO(checked_content(folder, entry)), allow_pickle=False) as file:
        return dict(file)


def save_state(states: ClientStates, number: int, id: str, round_number: int, state: State) -> None:
    """Writes the state and lists it in `states`. Threads may save different clients at once."""
    content = arrays.to_bytes(state)
    digest = hashlib.sha256(content).hexdigest()
    entry = Entry(id, state_file(number, round_number, digest), digest)
    if entry != states.entries.get(number):
        path = states.folder / entry.file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        states.record(number, entry)
