"""Stores nested weights as `.npz` files, with each array under its path, as in `model/gate/0`.

Several files may share one `store` file of frozen arrays. There each array is named by its
SHA-256, and the other files hold that name in place of the array.
"""

import contextlib
import hashlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tree

from tfx_artifacts.store.folders import damaged

_MIN_SHARED_BYTES = 512  # a name takes half of that


def named(structure: Any) -> dict[str, np.ndarray]:
    return {name_of(path): np.asarray(array) for path, array in tree.flatten_with_path(structure)}


def nested(arrays: Mapping[str, np.ndarray], like: Any) -> Any:
    """Reverses `named`: returns the arrays at the paths of `like`, in its structure."""
    return tree.map_structure_with_path(lambda path, _: arrays[name_of(path)], like)


def save(path: Path, structure: Any, store: Path | None = None) -> None:
    """Writes the arrays of `structure`. For those that `store` holds, it writes their names."""
    arrays = named(structure)
    if store and store.exists():
        with _opened(store) as file:
            stored = set(file.files)
        keys = {name: sha256(array) for name, array in arrays.items()}
        arrays |= {name: np.array(key) for name, key in keys.items() if key in stored}
    path.write_bytes(to_bytes(arrays))  # on a full disk, `savez` would print a traceback at exit


def save_store(store: Path, structure: Any) -> None:
    """Writes the large arrays of `structure` as a shared store. Without any, it writes no file."""
    large = [array for array in named(structure).values() if array.nbytes >= _MIN_SHARED_BYTES]
    if large:
        save(store, {sha256(array): array for array in large})


def to_bytes(structure: Any) -> bytes:
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **named(structure))
    return file.getvalue()


def load(path: Path, like: Any, store: Path | None = None) -> Any:
    """Reads the arrays at the paths of `like`, in its structure. The file may hold more."""
    with _opened(path) as file:
        structure = nested(file, like)
    keys = {str(array) for array in tree.flatten(structure) if array.dtype.kind == "U"}
    if not (store and keys):
        return structure
    with _opened(store) as file:
        stored = {key: file[key] for key in keys}
    return tree.map_structure(
        lambda array: stored[str(array)] if array.dtype.kind == "U" else array, structure
    )


def load_named(path: Path) -> dict[str, np.ndarray]:
    with _opened(path) as file:
        return dict(file)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with np.load(path, allow_pickle=False) as file:
            yield file
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise damaged(path) from None


def sha256(structure: Any) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(named(structure).items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def name_of(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))
