"""A run's metrics as TensorBoard logs. They hold what `metrics.csv` does, with the time of day."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from pipelines.runs.checkpoint import Row
from pipelines.runs.ledger import is_private
from pipelines.runs.run import Run


@contextlib.contextmanager
def board(run: Run, history: list[Row]) -> Iterator[Callable[[Row], None]]:
    """Yields a function that logs a round. The log is first rewritten from `history`, so that
    rounds lost in a crash don't appear twice."""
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
