"""Opens a user's file as bytes, as an archive or as lines of text, within the size limits.

The file may be gzipped. Its encoding is the one that the user gave, or that chardet detects.
"""

import contextlib
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet

from keras_models.base.errors import InputError
from pipelines.data.options import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_LINE_CHARACTERS

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CHUNK = 2**18  # more than chardet examines
_UNDECODED = re.compile("[\udc80-\udcff]")
_ADVICE = "Pass its --encoding, such as cp1251 or gbk, or save all of it as UTF-8."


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
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise InputError(
            f"{path} expands to over {MAX_EXPANSION} times its size, which is the limit. "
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


def choose_encoding(path: Path, asked: str | None) -> tuple[str, list[str]]:
    """Returns the file's encoding, and a note if that is a guess which may be wrong."""
    if asked:
        return asked, []
    sample = _first_non_ascii(path)
    # A table holds too few words to tell single-byte code pages apart, so only one is a candidate.
    detected = chardet.detect(sample, include_encodings=[*_UNICODE, "cp1252"])["encoding"]
    if not detected and b"\0" in sample:
        raise InputError(
            f"{path} has NUL bytes, and is in no format that fedweave reads. See `fedweave "
            "partition --help` for those. If it is text, pass its --encoding."
        )
    if detected != "Windows-1252":
        return detected or "utf-8", []
    if re.search(rb"[\xc0-\xff]{4}", sample):  # no western word has four accents in a row
        raise InputError(f"{path} is neither UTF-8 nor Windows-1252. {_ADVICE}")
    for number, line in enumerate(text_lines(path, "latin-1"), 1):
        if not line.isascii() and _is_utf8(line.encode("latin-1")):
            raise InputError(
                f"{path}, line {number} is UTF-8, and an earlier one is not. {_ADVICE}"
            )
    return detected, ["Text that is not UTF-8 is read as Windows-1252. --encoding names another."]


def text_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yields each line with its line end, and without a byte-order mark or NUL padding."""
    with open_plain(path) as file:
        text, number = io.TextIOWrapper(file, encoding, "surrogateescape", newline=""), 1
        try:
            while line := text.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}, line {number} is longer than the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters. Write one row on each line."
                    )
                if not line.isascii() and _UNDECODED.search(line):
                    raise UnicodeError
                yield line.removeprefix("\ufeff").replace("\0", "")
                number += 1
        except UnicodeError:
            raise InputError(f"{path}, line {number} is not {encoding} text. {_ADVICE}") from None


def _is_utf8(content: bytes) -> bool:
    return content.decode(errors="ignore").encode() == content


def _first_non_ascii(path: Path) -> bytes:
    """Returns a sample that ends with the first line that is not ASCII, however late that is."""
    with open_plain(path) as file:
        first = chunk = file.read(_CHUNK)
        while chunk and chunk.isascii():
            chunk = file.read(_CHUNK)
        start = re.search(rb"[\x80-\xff]", chunk)
        if not start or b"\0" in first[:64]:  # UTF-16 and UTF-32 can't be cut at any byte
            return first[:4096]
        rest = chunk[start.start() :] + file.read(_CHUNK)
    before = chunk[max(start.start() // 4 * 4 - 4096, 0) : start.start()]  # keeps UTF-16 aligned
    return before + re.split(rb"[\r\n]", rest, maxsplit=1)[0] + b"\n"
