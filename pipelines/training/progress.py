"""A progress bar on a terminal, and ten plain lines anywhere else."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from rich import progress as bars
from rich.console import Console

from keras_models.tasks.registry import METRICS

_log = logging.getLogger("fedweave")


@contextlib.contextmanager
def progress(
    name: str, done: int, rounds: int, metric: str
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function to call with each round's row of metrics."""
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

        def show(row: dict[str, Any]) -> None:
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
