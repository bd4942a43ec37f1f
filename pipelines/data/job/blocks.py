"""Reads the input into blocks of rows, in a scratch folder that all Beam workers share.

Bad rows are set aside as rejects.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from keras_models.base.errors import InputError
from pipelines.data import storage
from pipelines.data.dataset import target_column
from pipelines.data.job.draft import REJECTS_FILE
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.source import FAULT, TIME, Reject, Source
from pipelines.data.schema import columns, parsers
from pipelines.data.splitting.plan import PLACEMENT
from pipelines.data.spreadsheets import write_csv

POSITION = "_position"  # a row's position in its source, counting bad rows too
_MAX_LISTED_FILES = 100
_NO_TIME = "the row's time is neither a date nor a number. Mend it, or remove the row."


@dataclasses.dataclass(frozen=True)
class Block:
    """Names a file of rows, and the plan that says where each row goes."""

    path: Path
    source: int  # an index into `Inputs.sources`
    rows: int
    plans: int = 0  # how many plans have been stored for it

    @classmethod
    def write(cls, table: pa.Table, path: Path, source: int) -> "Block":
        """Writes the rows of `table` that have no fault."""
        good = table.filter(table[FAULT].is_null()).drop_columns(FAULT)
        with storage.create(path) as file:
            feather.write_feather(good, file, "uncompressed")
        return cls(path, source, len(good))

    def read(self, *names: str) -> pa.Table:
        with self.path.open("rb") as file:
            return feather.read_table(file, names or None, use_threads=False)

    def with_plan(self, placements: np.ndarray, targets: np.ndarray | None) -> "Block":
        """Stores where each row goes. Each plan gets a new file, so a retried step spoils none."""
        block = dataclasses.replace(self, plans=self.plans + 1)
        plan = {name: placements[name].copy() for name in PLACEMENT.names or ()}
        if targets is not None:
            plan["label"] = target_column(targets)
        with storage.create(block._plan_file) as file:
            feather.write_feather(pa.table(plan), file, "uncompressed")
        return block

    def plan(self) -> pa.Table:
        """Reads the fields of PLACEMENT, with the label as it is to be stored."""
        with self._plan_file.open("rb") as file:
            return feather.read_table(file, use_threads=False)

    def without(self, is_bad: np.ndarray) -> "Block":
        """Writes a copy of the block without the rows that `is_bad` marks."""
        if not is_bad.any():
            return self
        table = self.read().append_column(FAULT, pc.if_else(is_bad, "bad", None))
        return Block.write(table, self.path.with_name(f"{self.path.name}.kept"), self.source)

    @property
    def _plan_file(self) -> Path:
        return self.path.with_name(f"{self.path.name}.plan{self.plans}")


class Staged(NamedTuple):
    blocks: list[Block]
    rejects: list[Reject]
    counts: Mapping[str, int] = {}  # `Source.counts`, which only this worker has seen


def stage(source: Source, number: int, scratch: Path, tolerance: float) -> Staged:
    """Reads a source into blocks. It stops early once it has found too many bad rows."""
    staged, start = Staged([], []), 0
    for table in source.blocks():
        path = scratch / f"{number}-{start}.arrow"
        table = table.append_column(POSITION, [np.arange(start, start := start + len(table))])
        table = _mark_unreadable_times(table) if TIME in table.column_names else table
        staged.rejects.extend(source.rejects_in(table))
        staged.blocks.append(Block.write(table, path, number))
        if len(staged.rejects) > tolerance and not 0 < tolerance < 1:
            break
    return staged._replace(counts=source.counts)


def profile(block: Block, names: Sequence[str]) -> columns.Profiles:
    """Profiles the columns `names`. Only training rows count as evidence for their types."""
    return columns.profile_block(block.read(), names, block.plan()["fit"].to_numpy())


def sift(block: Block, styles: columns.Styles, source: Source) -> Staged:
    """Sets aside the rows that have a cell which does not fit its column's type."""
    table = columns.mark_failures(block.read(), styles, source)
    sifted = Block.write(table, block.path.with_suffix(".sifted"), block.source)
    return Staged([sifted], source.rejects_in(table))


def require_tolerable(rejects: list[Reject], rows: int, tolerance: float) -> None:
    """Refuses more rejects than `tolerance`: a count or, below 1, a share of all `rows`."""
    if rejects and not tolerance:
        raise InputError(f"{rejects[0]} To set such rows aside, pass --max_rejects.")
    if len(rejects) > (tolerance if tolerance >= 1 else tolerance * rows):
        raise InputError(
            f"More rows are bad than --max_rejects {tolerance:g} allows: at least "
            f"{len(rejects):,}. The first is {rejects[0]}"
        )


def write_rejects(folder: Path, rejects: list[Reject]) -> None:
    rows = ((reject.file, reject.line, reject.reason) for reject in rejects)
    write_csv(folder / REJECTS_FILE, ["file", "line", "reason"], rows)


def digests_of(files: Sequence[Path]) -> list[dict[str, Any]]:
    """Returns each file's path, size and checksum, which the manifest records for lineage."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            digests.append({"path": text_of(path), "bytes": file.tell(), "sha256": sha256})
    return digests


def listed(digests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replaces very many digests by one for their folder, which covers names and contents."""
    if len(digests) <= _MAX_LISTED_FILES:
        return digests
    folder = str(storage.locate(os.path.commonpath([file["path"] for file in digests])))
    content = json.dumps([[file["path"].removeprefix(folder), file["sha256"]] for file in digests])
    sha256 = hashlib.sha256(content.encode()).hexdigest()
    size = sum(file["bytes"] for file in digests)
    return [{"path": folder, "bytes": size, "sha256": sha256, "files": len(digests)}]


def _mark_unreadable_times(table: pa.Table) -> pa.Table:
    styles = (style for kind in parsers.STYLES.values() for style in kind)
    timed = np.isfinite([parsers.parse(table[TIME], style) for style in styles]).any(axis=0)
    faults = pc.coalesce(table[FAULT], pc.if_else(timed, None, _NO_TIME))
    return table.drop_columns(FAULT).append_column(FAULT, faults)
