"""Opens files that may be gzipped or zipped, within the limit on expansion."""

import contextlib
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from keras_models.base.errors import InputError
from pipelines.data import limits


@contextlib.contextmanager
def open_plain(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file for bytes, and decompresses it if its content is gzip."""
    with path.open("rb") as file:
        packed = file.read(3) == b"\x1f\x8b\x08"
        file.seek(0)
        yield io.BufferedReader(_Gunzipped(path, file), 2**16) if packed else file


@contextlib.contextmanager
def open_zip(path: Path) -> Iterator[tuple[IO[bytes], zipfile.ZipFile]]:
    """Yields the file and its archive, once no member is over the limit on expansion."""
    with open_plain(path) as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            check_expansion_limit(path, member.compress_size, member.file_size)
        yield file, archive


@contextlib.contextmanager
def reporting_damage(message: str) -> Iterator[None]:
    """Turns whatever a library raises for a damaged file into an `InputError` with `message`."""
    try:
        yield
    except (InputError, PermissionError, MemoryError):
        raise
    except Exception:
        raise InputError(message) from None


def check_expansion_limit(path: Path, packed: int, unpacked: int) -> None:
    """Refuses a file that would unpack to far more bytes than real data does."""
    if unpacked > max(limits.FREE_EXPANSION_BYTES, limits.MAX_EXPANSION * packed):
        raise InputError(
            f"{path} expands to over {limits.MAX_EXPANSION} times its size, which is the limit. "
            "If it is real data, save it without compression."
        )


class _Gunzipped(gzip.GzipFile):
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        super().__init__(fileobj=file, mode="rb")
        self._path, self._packed = path, file

    def readinto(self, buffer: Any) -> int:
        try:
            count = super().readinto(buffer)
        except (gzip.BadGzipFile, zlib.error, EOFError):
            raise InputError(f"{self._path} is not a whole gzip file. Copy it again.") from None
        check_expansion_limit(self._path, self._packed.tell(), self.tell())
        return count
