"""Bad rows: how many a job tolerates, and the file that lists them."""

from pathlib import Path
from typing import NamedTuple

from keras_models.base.errors import InputError
from pipelines.data.spreadsheets import write_csv

REJECTS_FILE = "rejects.csv"


class Reject(NamedTuple):
    file: str
    line: int | None
    reason: str
    where: str

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}"


def require_tolerable(rejects: list[Reject], rows: int, tolerance: float) -> None:
    """`tolerance` is a count or, below 1, a share of all `rows`."""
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
