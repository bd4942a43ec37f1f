"""Nested weights as `.npz` files, with each array under its path, such as `model/gate/0`."""

import hashlib
import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import tree

from tfx_artifacts.folders import damaged


def named(structure: Any) -> dict[str, np.ndarray]:
    return {_name(path): np.asarray(array) for path, array in tree.flatten_with_path(structure)}


def save(path: Path, structure: Any) -> None:
    with path.open("wb") as file:
        np.savez(file, **named(structure))


def to_bytes(structure: Any) -> bytes:
    file = io.BytesIO()
    np.savez(file, **named(structure))
    return file.getvalue()


def load(path: Path, like: Any) -> Any:
    """The arrays at the paths of `like`, in its structure. The file may hold more."""
    try:
        with np.load(path, allow_pickle=False) as file:
            return tree.map_structure_with_path(lambda at, _: file[_name(at)], like)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise damaged(path) from None


def sha256(structure: Any) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(named(structure).items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))
