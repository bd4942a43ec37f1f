"""Writes folders and files so that they appear whole or not at all, and reads their manifests."""

import contextlib
import errno
import fcntl
import glob
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from tfx_artifacts.store.upgrade import VERSIONS, upgraded

MANIFEST = "manifest.json"
DISK_FULL = errno.ENOSPC, errno.EDQUOT
_MAX_INDENTED = 1000
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_MADE_BY = {
    "kit": "provision",
    "dataset": "partition",
    "run": "train",
    "export": "export",
    "site": "site",
}


class NewerFormatError(InputError):
    """A later release wrote the folder. Unlike a damaged one, it is never skipped or replaced."""


def is_empty(path: Path) -> bool:
    if path.is_dir():
        return all(entry.match(".*.partial") for entry in path.iterdir())
    return not (path.exists() or path.is_symlink())


def require_empty(path: Path, advice: str = "Choose another --out, or remove it.") -> None:
    if not is_empty(path):
        kind = kind_of(path)
        what = f"already holds a fedweave {kind}" if kind else "exists and holds something else"
        raise InputError(f"{path} {what}. {advice}")


def require_new_folder(path: Path) -> None:
    require_empty(path)
    if path.is_dir() and (path.samefile(".") or path.is_mount() or any(path.iterdir())):
        raise InputError(
            f"{path} can't be replaced in one step. Choose a new folder in it for --out."
        )


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which is renamed to `path` if the block ends well."""
    require_new_folder(path)
    with new_file(path) as draft:
        draft.mkdir()
        yield draft


def draft_path(path: Path) -> Path:
    """Returns a new hidden name beside `path`."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def commit(draft: Path, path: Path) -> None:
    """Renames `draft` to `path` once it is on the disk."""
    flush(draft, *draft.rglob("*"))
    try:
        draft.rename(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        raise InputError(
            f"Another process wrote {path} in the meantime, and that is kept. Run this again, "
            "with another --out if need be."
        ) from None
    flush(path.parent)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` if the block ends well."""
    path = path.resolve()
    draft = draft_path(path)
    with _made(path.parent, path):
        try:
            yield draft
            commit(draft, path)
        except BaseException as error:
            _remove(draft)
            if isinstance(error, OSError):  # the user knows the file by its final name
                error.filename = str(error.filename or draft).replace(str(draft), str(path))
            raise


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Locks a folder, which it creates if need be. The lock also ends if the process dies."""
    with _made(folder, folder), contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(
                f"Another process is writing {folder}. Wait for it, or stop it."
            ) from None
        yield


@contextlib.contextmanager
def locked_output_dir(
    folder: Path, kind: str, content: dict[str, Any], flag: str
) -> Iterator[None]:
    """Locks a command's output folder, and gives a new one a manifest with `content`.

    If the block adds nothing, the manifest is removed again. `flag` is named in the error for a
    folder that holds something else.
    """
    with locked(folder):
        if kind_of(folder) == kind:
            read_manifest(folder, kind)
        else:
            require_empty(folder, f"Choose another {flag}, or remove it.")
            write_manifest(folder, kind, content)
        try:
            yield
        finally:
            if [*folder.iterdir()] == [folder / MANIFEST]:
                (folder / MANIFEST).unlink()


@contextlib.contextmanager
def _made(folder: Path, wanted: Path) -> Iterator[None]:
    """Creates `folder`. If the block fails, it removes those new folders that are still empty."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't create {wanted}: {error.strerror}. Choose another path.") from None
    try:
        yield
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def remove_drafts(folder: Path, of: str | None = None) -> None:
    """Removes the drafts that a killed process left in `folder`: all, or those for the name `of`.
    No other process may be writing them."""
    for draft in folder.glob(f".{glob.escape(of)}.{'?' * 8}.partial" if of else ".*.partial"):
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def flush(*paths: Path) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, content: Any) -> None:
    """Writes indented JSON. A list of whole numbers takes one line, and so does a list or a mapping
    with too many entries to read, since Python indents several times as slowly as it encodes."""
    path.write_text(_indented(content, "\n") + "\n", "utf-8")


def _indented(content: Any, margin: str) -> str:
    inner = margin + " "
    if not isinstance(content, dict | list | tuple) or not 0 < len(content) <= _MAX_INDENTED:
        return _encode(content)
    if isinstance(content, dict):
        # A key is encoded inside a mapping, where a number becomes a string.
        entries = (f"{_encode({k: 0})[1:-2]} {_indented(v, inner)}" for k, v in content.items())
        return f"{{{inner}{f',{inner}'.join(entries)}{margin}}}"
    if all(type(item) is int for item in content):
        return _encode(content)
    return f"[{inner}{f',{inner}'.join(_indented(item, inner) for item in content)}{margin}]"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise damaged(path) from None


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Restore it from a copy, or make it again.")


def unusable(error: OSError) -> InputError:
    where = f"{error.filename}: " if error.filename else ""
    reason = error.strerror or error
    return InputError(f"{where}{reason}. Check the path, its permissions and free space.")


def versioned(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"format": f"fedweave.{kind}", "version": VERSIONS[kind], **content}


def write_manifest(folder: Path, kind: str, content: dict[str, Any]) -> None:
    manifest = versioned(kind, content)
    with new_file(folder / MANIFEST) as draft:
        write_json(draft, {**manifest, "checksum": _checksum(manifest)})


def _checksum(manifest: dict[str, Any]) -> str:
    return sha256_of_json(json.loads(json.dumps(manifest)))


def kind_of(folder: Path) -> str | None:
    """Returns the kind that the folder's manifest names, such as `run`, or None."""
    try:
        prefix, kind = json.loads((folder / MANIFEST).read_bytes())["format"].split(".")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return kind if prefix == "fedweave" else None


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    """Reads and checks the manifest that any release wrote, and returns it in today's format."""
    actual = kind_of(folder)
    if actual not in VERSIONS and (folder / MANIFEST).exists():
        raise damaged(folder / MANIFEST)
    if actual != kind:
        what = f"is a fedweave {actual}, not a {kind}" if actual else f"is not a fedweave {kind}"
        advice = (
            f" Pass a folder that `fedweave {_MADE_BY[kind]}` wrote." if kind in _MADE_BY else ""
        )
        raise InputError(f"{folder} {what if folder.exists() else 'does not exist'}.{advice}")
    manifest: dict[str, Any] = read_json(folder / MANIFEST)
    checksum = manifest.pop("checksum", None)
    _require_readable_version(manifest, kind, folder, folder / MANIFEST)
    if checksum not in (None, _checksum(manifest)):
        raise damaged(folder / MANIFEST)
    return upgraded(kind, manifest)


def read_result(file: Path) -> dict[str, Any]:
    """Reads any release's `summary.json`, `comparison.json` or `sweep.json`, in today's format."""
    content = read_json(file)
    if not isinstance(content, dict):
        raise damaged(file)
    _require_readable_version(content, file.stem, file, file)
    try:
        return upgraded(file.stem, content)
    except (KeyError, TypeError, AttributeError):  # unlike a manifest, it has no checksum
        raise damaged(file) from None


def _require_readable_version(content: dict[str, Any], kind: str, name: Path, file: Path) -> None:
    version = content.get("version")
    if not isinstance(version, int) or version < 1:
        raise damaged(file)
    if version > VERSIONS[kind]:
        raise NewerFormatError(
            f"{name} has {kind} format {version}, and this fedweave reads up to "
            f"{VERSIONS[kind]}. Upgrade fedweave."
        )


def checksums(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    return {str(file.relative_to(folder)): sha256_of(file) for file in sorted(files)}


def require_intact(folder: Path, listed: dict[str, str]) -> None:
    """Raises unless every file in `listed`, a result of `checksums`, still has its checksum."""
    for name, checksum in listed.items():
        if not (folder / name).is_file() or sha256_of(folder / name) != checksum:
            raise damaged(folder / name)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
