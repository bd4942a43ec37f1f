"""A site's log of every message that it has sent. Each entry holds the hash of the one before.

The log stays within a size by dropping the oldest contents, whose entries keep their hashes, and in
the end the oldest entries, whose hash the first remaining one keeps. Each entry says what is still
kept, so that nothing can be removed as if it had been dropped.
"""

import collections
import contextlib
import csv
import datetime
import hashlib
import io
import itertools
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pipelines.data.storage import escape
from pipelines.sites.protocol import printable_line
from tfx_artifacts.store import folders

LOG, HEAD, CONTENTS = "messages.csv", "messages.head", "messages"
_LARGE_BYTES = 2**18  # such contents are dropped apart, or updates would push out all the others
_SHARES = {"entries": 0.25, "small": 0.25, "large": 0.5}  # of the log's size
_BLOCK_BYTES, _HEAD_BYTES, _TAIL_BYTES = 4096, 256, 2**16
_log = logging.getLogger("fedweave")


class Entry(NamedTuple):
    """A line of `messages.csv`."""

    time: str
    kind: str
    subject: str
    bytes: str
    number: str = "0"
    run: str = ""
    purpose: str = ""
    sha256: str = ""  # of the content. An entry from before contents were kept has none
    kept_from: str = "1 1 1"  # the first entry, small content and large content that are kept
    previous: str = ""
    hash: str = ""

    def expected_hash(self) -> str:
        return hashlib.sha256(json.dumps(self[:-1]).encode()).hexdigest()

    def after(self, last: "Head") -> "Entry":
        entry = self._replace(number=str(last.number + 1), previous=last.hash)
        return entry._replace(hash=entry.expected_hash())

    @property
    def head(self) -> "Head":
        return Head(int(self.number), self.hash)

    @property
    def marks(self) -> dict[str, int]:
        return dict(zip(_SHARES, map(int, self.kept_from.split()), strict=True))

    @property
    def size_class(self) -> str:
        return _size_class(int(self.bytes))


class Head(NamedTuple):
    """The last entry. It is kept apart, so that the loss of the log's end shows too."""

    number: int = 0
    hash: str = ""


def read_head(state: Path) -> Head | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((state / HEAD).read_bytes())
        return Head(int(stored["number"]), str(stored["hash"]))
    return None


def read_entries(state: Path) -> Iterator[Entry | None]:
    """Yields each entry, or None for a line that is none. It skips a line that is not finished."""
    if not (state / LOG).exists():
        return
    with (state / LOG).open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines, last = (line for line in file if line.endswith("\n")), Head()
        is_unchained = _cells(next(lines, "")) == [*Entry._fields[:4]]  # an earlier release's
        for cells in map(_cells, lines):
            if is_unchained and len(cells) == 4:
                cells = [*Entry(*cells).after(last)]
                last = Entry(*cells).head
            yield _parsed(cells)


def last_entry(state: Path) -> Entry | None:
    with contextlib.suppress(OSError, IndexError), (state / LOG).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return _parsed(_cells(file.read().split(b"\n")[-2].decode(errors="replace")))
    return None


def content_file(state: Path, number: int | str) -> Path:
    return state / CONTENTS / f"{int(number):09}.msgpack"


class MessageLog:
    """Appends to the log in a site's `state`, which that site has locked."""

    def __init__(self, state: Path, megabytes: float) -> None:
        self._state, self._file = state, state / LOG
        self._limits = {name: share * megabytes * 2**20 for name, share in _SHARES.items()}
        (state / CONTENTS).mkdir(exist_ok=True)
        self._chain_earlier_log()
        last, head = last_entry(state), read_head(state)
        self.head, self._marks = head or Head(), (last or Entry("", "", "", "0")).marks
        if head and last and last.previous == head.hash:  # it stopped between the two writes
            self.head = last.head
        elif (last.head if last else Head()) != self.head:
            _log.warning("The end of %s is lost or changed. `fedweave audit` shows it.", self._file)
            self.head = head or Head(last.head.number if last else 0, "lost")
        self._write_head()
        self._kept = {name: collections.deque[tuple[int, int]]() for name in ("small", "large")}
        self._used = collections.Counter[str]()
        for file in sorted((state / CONTENTS).glob("[0-9]*.msgpack")):
            if int(file.stem) <= self.head.number:
                self._count(int(file.stem), file.stat().st_size)

    def add(self, kind: str, subject: str, run: str, purpose: str, content: bytes) -> None:
        """Puts a message on the disk, before it is sent. Raises `OSError` if it can't."""
        number, size_class = self.head.number + 1, _size_class(len(content))
        if _on_disk(len(content)) <= self._limits[size_class]:
            self._write_content(number, content)
            self._count(number, len(content))
        else:
            self._marks[size_class] = number + 1
        dropped = [*self._drop_contents()]
        first_entry = self._marks["entries"]
        if self._file.exists() and self._file.stat().st_size > self._limits["entries"]:
            self._marks["entries"] = (first_entry + number) // 2
        entry = Entry(
            time=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            kind=_cell(kind),
            subject=_cell(subject),
            bytes=str(len(content)),
            run=_cell(run),
            purpose=_cell(purpose),
            sha256=hashlib.sha256(content).hexdigest(),
            kept_from=" ".join(map(str, self._marks.values())),
        ).after(self.head)
        self._append(entry)
        self.head = entry.head
        self._write_head()
        for file in dropped:
            file.unlink(missing_ok=True)
        if self._marks["entries"] > first_entry:
            self._drop_entries()

    def _write_content(self, number: int, content: bytes) -> None:
        with folders.new_file(content_file(self._state, number)) as draft:
            draft.write_bytes(content)

    def _count(self, number: int, size: int) -> None:
        kept = self._kept[size_class := _size_class(size)]
        for name, others in self._kept.items():
            if others and others[-1][0] == number:  # its entry could not be written
                self._used[name] -= others.pop()[1]
        kept.append((number, _on_disk(size)))
        self._used[size_class] += _on_disk(size)

    def _drop_contents(self) -> Iterator[Path]:
        for name, kept in self._kept.items():
            first = max(self._marks[name], self._marks["entries"])
            while kept and (self._used[name] > self._limits[name] or kept[0][0] < first):
                number, size = kept.popleft()
                self._used[name] -= size
                self._marks[name] = max(self._marks[name], number + 1)
                yield content_file(self._state, number)

    def _append(self, entry: Entry) -> None:
        with self._file.open("a+b") as file:
            file.seek(start := max(file.tell() - _TAIL_BYTES, 0))
            if (tail := file.read()) and not tail.endswith(b"\n"):  # a crash or a full disk
                file.truncate(start + tail.rfind(b"\n") + 1)
            file.write(_line(Entry._fields) * (b"\n" not in tail) + _line(entry))
            file.flush()
            os.fsync(file.fileno())

    def _write_head(self) -> None:
        """Overwrites the file in place, which needs no free space and is never half done."""
        text = json.dumps(folders.versioned("messages", self.head._asdict()))
        (path := self._state / HEAD).touch()
        with path.open("r+b") as file:
            file.write(text.encode().ljust(_HEAD_BYTES))

    def _drop_entries(self) -> None:
        def is_dropped(line: bytes) -> bool:
            entry = _parsed(_cells(line.decode(errors="replace")))
            return not entry or entry.head.number < self._marks["entries"]

        with (
            self._file.open("rb") as old,
            folders.new_file(self._file) as draft,
            draft.open("wb") as new,
        ):
            new.write(next(old))
            kept: Iterator[bytes] = itertools.dropwhile(is_dropped, old)
            new.writelines(kept)

    def _chain_earlier_log(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._file.open("rb") as file:
            if file.readline() != _line(Entry._fields[:4]):
                return
            entries = [*filter(None, read_entries(self._state))]
            if not read_head(self._state):
                self.head = entries[-1].head if entries else Head()
                self._write_head()
            with folders.new_file(self._file) as draft:
                draft.write_bytes(b"".join(map(_line, [Entry._fields, *entries])))


def _size_class(size: int) -> str:
    return "large" if size >= _LARGE_BYTES else "small"


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _cell(text: str) -> str:
    return str(escape(printable_line(text)))


def _line(cells: tuple[str, ...]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue().encode()


def _cells(line: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        return next(csv.reader([line]), [])
    return []


def _parsed(cells: list[str]) -> Entry | None:
    if len(cells) != len(Entry._fields):
        return None
    entry = Entry(*cells)
    numbers = [entry.bytes, entry.number, *entry.kept_from.split()]
    return entry if len(numbers) == 2 + len(_SHARES) and all(map(str.isdecimal, numbers)) else None
