"""A run as a report reads it."""

from pathlib import Path

from keras_models.base.errors import InputError
from pipelines.runs.run import Run
from tfx_artifacts.store import folders


class FinishedRun:
    def __init__(self, path: Path) -> None:
        self.run = Run(path)
        if not self.run.summary_file.exists():
            raise InputError(f"{path} has no summary yet. Resume it, or `fedweave evaluate` it.")
        self.summary = folders.read_json(self.run.summary_file)
        self.history = self.run.last_checkpoint().history
