"""`audit`: checks a site's log of messages, sums it up, and writes out what the site has sent."""

import contextlib
import math
import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from pipelines.data.storage import write_csv
from pipelines.sites import message_log
from pipelines.sites.message_log import HEAD, LOG, Entry, Head, content_file
from tfx_artifacts.store import folders

_MAX_FAULTS = 20


def audit(
    state: str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    run: str | None = None,
    head: str | None = None,
) -> dict[str, Any]:
    """Checks the log of all that a site has sent. The site may be running.

    Args:
        state: The site's `--state` folder.
        out: A new folder for the contents, as JSON files and NumPy arrays.
        run: The id of the only run to list and write.
        head: An entry that the log must hold, as the coordinator's `status` shows it.

    Returns:
        Whether the log is `intact`, any `faults`, its `head`, what it has `dropped`, and for each
        of the `runs` the number and size of its messages, by kind.
    """
    folder = Path(state)
    site = folders.read_manifest(folder, "site")["site"]
    if head and not re.fullmatch("[0-9]+:[0-9a-f]{8,64}", head):
        raise InputError(f"--head takes NUMBER:HASH, as `fedweave status` shows it, not {head!r}.")
    check, runs = _Check(folder, head), dict[tuple[str, str], dict[str, Any]]()
    with folders.new_folder(Path(out)) if out else contextlib.nullcontext() as draft:
        entries = (entry for entry in check.entries() if run in (None, entry.run))
        rows = (_listed(entry, runs, folder, draft) for entry in entries)
        if draft:
            draft.chmod(0o700)
            write_csv(draft / LOG, [*Entry._fields, "file"], rows)
        else:
            for _ in rows:
                pass
        if run and not runs:
            raise InputError(f"{folder} has no message for the run {run}. Leave out --run.")
    more = len(check.faults) - _MAX_FAULTS
    return {
        "format": "fedweave.audit",
        "site": site,
        "intact": not check.faults,
        "faults": check.faults[:_MAX_FAULTS] + [f"There are {more:,} more."] * (more > 0),
        "head": describe_head(check.last),
        "messages": sum(of_run["messages"] for of_run in runs.values()),
        "dropped": {"entries": check.first - 1, "contents": check.without_content},
        "runs": [*runs.values()],
        "out": out and str(out),
    }


def describe_head(head: Head) -> str | None:
    return f"{head.number}:{head.hash[:16]}" if head.number else None


class _Check:
    """Reads a log once, and collects its `faults`. `witnessed` is an entry that it must hold."""

    def __init__(self, state: Path, witnessed: str | None) -> None:
        self._state, self.faults = state, list[str]()
        self.first, self.last, self.without_content = 1, Head(), 0
        self._head = message_log.read_head(state)  # first, since a running site adds entries
        self._required = {HEAD: self._head} if self._head and self._head.number else {}
        if witnessed:
            number, _, hash = witnessed.partition(":")
            self._required["--head"] = Head(int(number), hash)
        self._missing: list[Entry] = []

    def entries(self) -> Iterator[Entry]:
        entry, is_chained = None, False
        for line, read in enumerate(message_log.read_entries(self._state), 2):
            if not read:
                self.faults.append(f"Line {line} of {LOG} is no entry.")
                continue
            self._check(entry := read)
            is_chained |= bool(entry.sha256)
            yield entry
        self._check_ends(message_log.last_entry(self._state) or entry, is_chained)

    def _check(self, entry: Entry) -> None:
        number, is_first = entry.head.number, not self.last.number
        if is_first:
            self.first = number
        if entry.hash != entry.expected_hash():
            self.faults.append(f"Entry {number} has been changed.")
        elif number > self.last.number + 1 and not is_first:
            self.faults.append(f"{_entries(self.last.number + 1, number - 1)} missing.")
        elif entry.previous != self.last.hash and not (is_first and number > 1):
            self.faults.append(f"Entry {number} does not follow from the one before it.")
        self.last = entry.head
        self._required = {
            source: head
            for source, head in self._required.items()
            if not (head.number == number and entry.hash.startswith(head.hash))
        }
        try:
            if entry.sha256 != folders.sha256_of(content_file(self._state, number)):
                self.faults.append(f"The content of entry {number} has been changed.")
        except FileNotFoundError:
            self.without_content += 1
            self._missing += [entry._replace(subject="", purpose="")] * bool(entry.sha256)

    def _check_ends(self, latest: Entry | None, is_chained: bool) -> None:
        """Judges what is gone by what the `latest` entry says is kept."""
        if not (latest or self._head):
            self.faults.append(
                f"{LOG} is missing. Either the site never started, or it is removed."
            )
        elif is_chained and not self._head:
            self.faults.append(f"{HEAD} is missing or damaged, so the log's end may be too.")
        marks = latest.marks if latest else {"entries": 1}
        if self.first > marks["entries"]:
            self.faults.append(f"{_entries(marks['entries'], self.first - 1)} missing.")
        for source, head in self._required.items():
            if head.number > self.last.number:
                self.faults.append(f"{_entries(self.last.number + 1, head.number)} missing.")
            elif head.number >= self.first:
                self.faults.append(f"Entry {head.number} is not the one that {source} names.")
            else:
                self.faults.append(
                    f"Entry {head.number}, which {source} names, is too old to check."
                )
        self.faults += [
            f"The content of entry {entry.number} is missing."
            for entry in self._missing
            if entry.head.number >= marks[entry.size_class]
        ]


def _entries(first: int, last: int) -> str:
    return f"Entry {first} is" if first == last else f"The entries {first} to {last} are"


def _listed(
    entry: Entry, runs: dict[tuple[str, str], dict[str, Any]], state: Path, out: Path | None
) -> list[str]:
    """Counts an entry in `runs`, writes its content to `out`, and returns its row there."""
    empty = {"run": entry.run, "purpose": entry.purpose, "first": entry.time, "last": entry.time}
    of_run = runs.setdefault((entry.run, entry.purpose), empty | {"messages": 0, "bytes": 0})
    of_run["last"], name = entry.time, f"{entry.kind} {entry.subject}".strip()
    of_kind = of_run.setdefault("kinds", {}).setdefault(name, {"messages": 0, "bytes": 0})
    for counts in (of_run, of_kind):
        counts["messages"] += 1
        counts["bytes"] += int(entry.bytes)
    return [*entry, _write_content(state, entry, out) if out else ""]


def _write_content(state: Path, entry: Entry, out: Path) -> str:
    """Writes a message as JSON, in which the name of an `.npy` file stands for each array."""
    from tff_algos.runtime.backends.sites import wire  # which imports TensorFlow

    stem = f"{entry.head.number:07}-{re.sub('[^a-z_]', '', entry.kind)[:20]}"
    arrays: list[str] = []

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(plain, value)]
        if isinstance(value, np.ndarray) and value.ndim:
            arrays.append(f"{stem}-{len(arrays)}.npy")
            np.save(out / arrays[-1], value)
            return arrays[-1]
        value = value.item() if isinstance(value, np.ndarray) else value
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        return value.hex() if isinstance(value, bytes) else value

    try:
        message = wire.decode(content_file(state, entry.number).read_bytes())
    except (FileNotFoundError, wire.Malformed, wire.UnknownArray):  # it is dropped, or a fault
        return ""
    about = {name: getattr(entry, name) for name in ("time", "run", "purpose", "kind", "subject")}
    folders.write_json(out / f"{stem}.json", {**about, "message": plain(message)})
    return f"{stem}.json"
