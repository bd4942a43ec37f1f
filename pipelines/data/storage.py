"""Gives local paths and the URLs of Beam's file systems one interface, and writes CSV to them."""

import contextlib
import csv
import errno
import glob
import importlib.util
import io
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path, PosixPath
from typing import Any, Self

from keras_models.base.errors import InputError
from tfx_artifacts.store import folders

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # one slash, as `Path` drops the second
_WILDCARD = re.compile(r"[*?[]")
_EXTRAS = {"s3:": ("s3", "boto3"), "gs:": ("gcs", "google.cloud.storage")}  # extra, module
_FORMULA = re.compile(r"[\t\r]|\s*([=@]|[+-](?![\w.]*$))")


class BeamPath(PosixPath):
    """A URL such as `gs://bucket/data`, with those methods of `Path` that this package uses."""

    def __str__(self) -> str:
        return f"{self.parts[0]}//{'/'.join(self.parts[1:])}"

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def open(self, mode: str = "r", **text: Any) -> Any:  # type: ignore[override]
        with self._system() as system:
            start = system.create if "w" in mode else system.open
            file = start(str(self), compression_type="uncompressed")
        return file if "b" in mode else io.TextIOWrapper(file, **text)

    def mkdir(self, mode: int = 0o777, parents: bool = False, exist_ok: bool = False) -> None:
        """Beam makes a folder when a file is created in it."""

    def is_file(self) -> bool:
        with self._system() as system:
            return system.exists(str(self)) and not self.is_dir()

    def is_dir(self) -> bool:
        # A console's "Create folder" makes a marker object, which may use up the limit.
        return bool(self.matches("**", limit=100) or self.matches("**"))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def matches(self, pattern: str, limit: int | None = None) -> list[Path]:
        with self._system() as system:
            (result,) = system.match([f"{glob.escape(str(self))}/{pattern}"], [limit])
        return [BeamPath(file.path) for file in result.metadata_list if not file.path.endswith("/")]

    def remove_files(self, pattern: str = "**") -> None:
        if files := self.matches(pattern):
            with self._system() as system:
                system.delete(list(map(str, files)))

    @contextlib.contextmanager
    def _system(self) -> Iterator[Any]:
        # Imported here, as local paths need no Beam.
        from apache_beam.io.filesystems import FileSystems
        from apache_beam.options.pipeline_options import PipelineOptions

        _require_extra(self)
        if FileSystems._pipeline_options is None:  # outside a job; Beam's S3 client needs some
            FileSystems.set_options(PipelineOptions([]))
        try:
            with _naming(self):
                yield FileSystems.get_filesystem(str(self))
        except ValueError as error:
            raise InputError(f"Beam can't reach {self}: {error}") from None


def _require_extra(path: Path) -> None:
    if path.parts[0] not in _EXTRAS:
        return
    extra, module = _EXTRAS[path.parts[0]]
    with contextlib.suppress(ModuleNotFoundError):  # raised if its parent package is missing too
        if importlib.util.find_spec(module):
            return
    raise InputError(f"Reading or writing {path} is an extra. Install fedweave[{extra}].")


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Raises a file system's errors as OSErrors that name `path`."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.startswith(("apache_beam.io", "google.")):
            cause = next(iter((getattr(error, "exception_details", None) or {}).values()), error)
            raise OSError(errno.EIO, str(cause).rstrip("."), str(path)) from None
        if isinstance(error, OSError):
            error.filename = error.filename or str(path)
        raise


def locate(path: str | PathLike[str]) -> Path:
    """Returns a `BeamPath` for a URL, and an ordinary `Path` for anything else."""
    return BeamPath(path) if _URL.match(os.fspath(path)) else Path(path)


def find_files(path: Path) -> tuple[Path, list[Path]]:
    """Returns the top folder and the sorted files of a file, a folder or a glob.

    Hidden files are left out.
    """
    if path.is_file():
        return path.parent, [path]
    root = root_of(path)
    if path.is_dir():
        files = _files_under(path)
    elif root != path:
        files = _matching(root, "/".join(path.parts[len(root.parts) :]))
    else:
        raise InputError(f"{path} does not exist. Pass a file, a folder or a glob.")
    depth = len(root.parts)
    visible = [file for file in files if not any(map(_is_hidden, file.parts[depth:]))]
    if not visible:
        raise InputError(f"No file is {'in' if root == path else 'matched by'} {path}. Check it.")
    return root, sorted(visible, key=str)


def root_of(path: Path) -> Path:
    """Returns the top folder of a file, a folder or a glob."""
    if path.is_dir():
        return path
    plain = itertools.takewhile(lambda part: not _WILDCARD.search(part), path.parts)
    return path.parent if path.is_file() else type(path)(*plain)


def _is_hidden(name: str) -> bool:
    """Tests for the files that editors, archivers and Spark leave beside data."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "_SUCCESS", "_temporary")


def _matching(root: Path, pattern: str) -> list[Path]:
    if isinstance(root, BeamPath):
        return root.matches(pattern)
    paths = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    return list(
        {file for path in paths for file in (_files_under(path) if path.is_dir() else [path])}
    )


def _files_under(root: Path) -> list[Path]:
    if isinstance(root, BeamPath):
        return root.matches("**")

    def fail(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for folder, inner, names in os.walk(root, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links may form a loop
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not _is_hidden(name))
        files += [Path(folder, name) for name in names]
    return files


def require_empty(path: Path) -> None:
    if not isinstance(path, BeamPath):
        folders.require_new_folder(path)
    elif path.exists():
        raise InputError(f"{path} holds files already. Choose another --out, or remove it.")


def new_file(path: Path) -> contextlib.AbstractContextManager[Path]:
    """Yields a path to write. In a bucket it needs no draft, as it appears only when closed."""
    return contextlib.nullcontext(path) if isinstance(path, BeamPath) else folders.new_file(path)


def remove(folder: Path) -> None:
    if isinstance(folder, BeamPath):
        folder.remove_files()
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def create(path: Path) -> Iterator[Any]:
    """Opens a new file for bytes, in a folder that need not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _naming(path), path.open("wb") as file:
        yield file


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Writes CSV that is safe to open in a spreadsheet."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(map(escape, row) for row in rows)


def escape(cell: Any) -> Any:
    """Puts a quote before a cell that looks like a formula, so that no spreadsheet runs it."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
