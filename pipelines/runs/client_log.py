"""`client_metrics.csv`: with `--log_clients`, a row for each client in each round."""

import csv
import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pipelines.data.spreadsheets import escape, write_csv
from tfx_artifacts.store import folders

_HEADER = ("round", "client", "examples", "loss", "update_norm")


class ClientLog:
    """Appends to the log. Opening it drops the rounds that a resumed run will train again."""

    def __init__(self, run: Path, ids: Mapping[int, str], rounds_done: int) -> None:
        self._file, self._ids = run / "client_metrics.csv", ids
        self._file.touch()
        with (
            self._file.open(encoding="utf-8", errors="replace", newline="") as file,
            folders.new_file(self._file) as draft,
        ):
            rows = itertools.islice(csv.reader(file), 1, None)
            whole = (row for row in rows if len(row) == len(_HEADER))  # a crash may cut the last
            write_csv(draft, _HEADER, (row for row in whole if int(row[0]) <= rounds_done))

    def add(self, round_number: int, by_client: np.ndarray) -> None:
        """Logs a round. `by_client` has a row for every client, of zeros unless it trained."""
        with self._file.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            for number in np.flatnonzero(by_client[:, 0]):
                _, examples, loss, norm = by_client[number]
                name = escape(self._ids[int(number)])
                csv.writer(file).writerow([round_number, name, int(examples), loss, norm])
