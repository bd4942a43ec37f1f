"""Stores the arrays of `Method.versioned_rows` row by row, so that a checkpoint writes only the
rows that changed.

A file holds one row of each array in a group, and is named by its SHA-256. In the place of such an
array, a checkpoint's state holds those names as bytes.
"""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tree

from tfx_artifacts.store import arrays, folders

ROWS_FOLDER = "experts"
VersionedRows = Sequence[tuple[Sequence[np.ndarray], np.ndarray]]  # stacks, each row's version


class RowFiles:
    """A run's folder of rows."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: dict[tuple[int, int], tuple[int, str]] = {}  # version and name, by row

    def store(self, state: Any, versioned: VersionedRows) -> tuple[Any, list[str]]:
        """Writes the rows whose version is new.

        It returns the state with names in place of the stacked arrays, and all files that it needs.
        """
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
