"""Copies a blessed export into the folder that a server polls, and takes it out again."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_models.base.errors import InputError
from tfx_artifacts.export import saved_model
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.release import blessing
from tfx_artifacts.store import folders

_FOLDER = "push"  # in the version that was pushed


class Push(NamedTuple):
    id: str
    version: Path
    store: Path  # the lineage store that recorded it


def served_in(serving: Path) -> Export | None:
    """Returns the highest version in `serving`, or None before the first push."""
    return None if folders.is_empty(serving) else Export(serving)


@contextlib.contextmanager
def pushed(export: Export, serving: Path, store: Path) -> Iterator[tuple[Push, dict[str, Any]]]:
    """Yields the push and the export's blessing. The version appears if the block ends well."""
    verdict = blessing.read(export)
    if verdict is None:
        raise InputError(f"{export.path} is not blessed. Run `fedweave bless` on it first.")
    if not verdict["blessed"]:
        raise InputError(
            f"{export.path} is not blessed: it failed {blessing.failures(verdict)}. "
            "Train a better model, or bless it with other thresholds."
        )
    saved_model.next_version(serving, "--to")  # refuses a folder that holds something else
    if export.path.resolve().parent == serving.resolve():
        raise InputError(f"{export.path} is in {serving} already. Pass another folder for --to.")
    with folders.locked(serving, wait=True):
        served, against = served_in(serving), verdict["against"]
        if served and against and served.digest not in (against["export_sha256"], export.digest):
            raise InputError(
                f"{export.path} was not compared with {served.path}, which is served now. "
                f"Bless it again with --against {serving}."
            )
        version = saved_model.next_version(serving, "--to")
        with folders.new_folder(version) as draft:
            shutil.copytree(export.path, draft, dirs_exist_ok=True)
            if Export(draft).digest != verdict["export_sha256"]:
                raise InputError(f"{export.path} has changed since its blessing. Bless it again.")
            push = Push(uuid.uuid4().hex, version, store.resolve())
            link = os.path.relpath(push.store, version.resolve())
            record = {"id": push.id, "metadata": str(push.store), "relative_metadata": link}
            folders.write_manifest(draft / _FOLDER, "push", record)
            yield push, verdict


def roll_back(serving: Path) -> tuple[Path, Path]:
    """Moves the highest version aside. Returns where it went, and the version that now leads."""
    if Export(serving).path == serving:
        raise InputError(f"{serving} is one version. Pass the folder above it.")
    with folders.locked(serving, wait=True):
        last = saved_model.numbered(serving)[-1]
        earlier = [version for version in saved_model.versions(serving) if version != last]
        if not earlier:
            raise InputError(f"{serving} has no version before {last.name}. Push another model.")
        restored = Export(earlier[-1])
        if (verdict := blessing.read(restored)) and verdict["export_sha256"] != restored.digest:
            raise folders.damaged(restored.path)
        (serving / saved_model.ROLLED_BACK).mkdir(exist_ok=True)
        return last.rename(serving / saved_model.ROLLED_BACK / last.name), restored.path


def was_rolled_back(export: Export, serving: Path) -> bool:
    withdrawn = map(Export, saved_model.versions(serving / saved_model.ROLLED_BACK))
    return any(old.manifest == export.manifest and old.digest == export.digest for old in withdrawn)


def read(export: Export) -> Push | None:
    """Returns the record of a pushed copy, or None for any other export.

    It looks for the lineage store by its relative path first, so that both can be moved together.
    """
    if not (export.path / _FOLDER).exists():
        return None
    record = folders.read_manifest(export.path / _FOLDER, "push")
    beside = (export.path / record["relative_metadata"]).resolve()
    return Push(record["id"], export.path, beside if beside.exists() else Path(record["metadata"]))
