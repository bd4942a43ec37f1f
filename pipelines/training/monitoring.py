"""Watches a run's rounds: stops it if it diverges, shows its progress, and writes its logs."""

import contextlib
import contextvars
import csv
import itertools
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tree
from rich import progress as bars
from rich.console import Console
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from keras_models.base.errors import InputError
from keras_models.tasks.registry import METRICS
from pipelines.data.storage import escape, write_csv
from pipelines.runs.checkpoint import Row
from pipelines.runs.ledger import is_private
from pipelines.runs.run import Run
from tfx_artifacts.store import folders

_PATIENCE = 5  # rounds, since one that fails may only have drawn bad clients
_MAX_LOSS = 1e6
_HEADER = ("round", "client", "examples", "loss", "update_norm")  # of client_metrics.csv
_log = logging.getLogger("fedweave.training")


Callback = Callable[[Row], object]
_callback = contextvars.ContextVar[Callback | None]("callback", default=None)
callback = _callback.get


class _CallbackFailed(BaseException):
    """Carries a callback's error past the code that takes any other for one run's failure."""


@contextlib.contextmanager
def calling(function: Callback | None) -> Iterator[None]:
    """Calls `function` after each round of every run in the `with` block."""
    if not (function is None or callable(function)):
        raise InputError(f"callback must be a function of one round's metrics, not {function!r}.")

    def call(row: Row) -> None:
        try:
            function(row)  # type: ignore[misc]
        except Exception as error:
            raise _CallbackFailed(error) from None

    token = _callback.set(function and call)
    try:
        yield
    except _CallbackFailed as failure:
        raise failure.args[0] from None
    finally:
        _callback.reset(token)


class DivergedError(InputError):
    """The run's own options have failed, and not its data or its sites."""


def require_finite(values: Any, number: int) -> None:
    """Raises if any array in `values`, which are those of round `number`, is not finite."""
    arrays = map(np.asarray, tree.flatten(values))
    if not all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f"):
        raise _diverged(number, "it reached NaN or infinity")


def require_progress(history: list[Row], *, last: bool) -> None:
    """Raises if several rounds in a row failed. A round without any update doesn't count."""
    tried = (row for row in reversed(history) if row.get("examples") or row.get("rejected_updates"))
    recent = [*itertools.islice(tried, _PATIENCE)]
    if any(row["examples"] and row["loss"] < _MAX_LOSS for row in recent):
        return
    if len(recent) == _PATIENCE or (recent and last):
        why = f"the loss passed {_MAX_LOSS:,.0f}, or every update held NaN or infinity"
        raise _diverged(len(history) - 1, f"in {len(recent)} rounds in a row {why}")


def warnings(history: list[Row]) -> list[str]:
    if not any(row.get("rejected_updates") for row in history):
        return []
    return [
        "Updates with NaN or infinity are being left out: see rejected_updates in metrics.csv. "
        "If they are many, lower --learning_rate."
    ]


def _diverged(number: int, sign: str) -> DivergedError:
    return DivergedError(
        f"Training diverged by round {number}: {sign}. Start a new run with a lower "
        "--learning_rate (or any rate of the method's own), or with --update_clip. This one keeps "
        "its checkpoints."
    )


@contextlib.contextmanager
def progress(name: str, done: int, rounds: int, metric: str) -> Iterator[Callable[[Row], None]]:
    """Yields a function that shows a round: as a bar on a terminal, or else in ten lines in all."""
    console = Console(stderr=True)
    columns = [
        bars.TextColumn(name),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    ]
    status = bars.TextColumn("{task.description}")
    validation = ""
    with bars.Progress(*columns, status, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=rounds, completed=done)

        def show(row: Row) -> None:
            nonlocal validation
            if (score := row.get(f"validation_{metric}")) is not None:
                validation = f", validation {metric} {METRICS[metric].format(score)}"
            loss = f", loss {row['loss']:.3f}" if "loss" in row else ""  # a private run has none
            figures = f"{loss}{validation}".removeprefix(", ")
            bar.update(task, advance=1, description=figures)
            tenth = row["round"] * 10 // rounds > (row["round"] - 1) * 10 // rounds
            if tenth and not console.is_terminal:
                _log.info("Round %d of %d%s", row["round"], rounds, figures and f": {figures}")

        yield show


@contextlib.contextmanager
def board(run: Run, history: list[Row]) -> Iterator[Callable[[Row], None]]:
    """Yields a function that logs a round for TensorBoard. The log is first rewritten from
    `history`, so that rounds lost in a crash don't appear twice."""
    folder = run.path / "tensorboard"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    began, private = time.time(), is_private(run.manifest["options"])
    with (folder / f"events.out.tfevents.{time.time_ns()}").open("wb") as file:
        writer = RecordWriter(file)

        def add(row: Row) -> None:
            # The gaps between a private run's times would tell how many clients each round had.
            event = event_pb2.Event(wall_time=began if private else time.time(), step=row["round"])
            for name, value in run.published(row).items():
                if value is not None and name != "round":
                    event.summary.value.add(tag=name, simple_value=value)
            writer.write(event.SerializeToString())
            file.flush()

        writer.write(event_pb2.Event(file_version="brain.Event:2").SerializeToString())
        for row in history:
            add(row)
        yield add


class ClientLog:
    """Writes `client_metrics.csv`. Opening it drops the rounds that a resumed run trains again."""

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
