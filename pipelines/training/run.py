"""A run on disk. It grows in place, and renaming a checkpoint is its only commit."""

import contextlib
import csv
import dataclasses
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_models.options import InputError
from pipelines.data.dataset import Dataset
from tfx_artifacts import arrays, folders

Row = dict[str, Any]
_KEPT_CHECKPOINTS = 2  # and round 0's
_log = logging.getLogger("fedweave")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    state_file: Path
    history: list[Row]  # the rows of metrics.csv, from round 0

    @property
    def round(self) -> int:
        return len(self.history) - 1


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = folders.read_manifest(path, "run")
        self.start_file = path / "start.npz"
        self.fixed_file = path / "fixed.npz"
        self.summary_file = path / "summary.json"
        self._checkpoints = path / "checkpoints"

    @classmethod
    def create(
        cls, path: Path, manifest: dict[str, Any], *, start: Any, fixed: Any, state: Any, row: Row
    ) -> "Run":
        with folders.new_folder(path) as draft:
            folders.write_manifest(draft, "run", manifest)
            run = cls(draft)
            arrays.save(run.start_file, start)
            arrays.save(run.fixed_file, fixed)
            run.commit(state, [row])
        return cls(path)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Makes this process the only writer. The kernel lets go when it dies."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another process is writing {self.path}. Wait for it, or stop it."
                ) from None
            folders.remove_drafts(self.path)
            folders.remove_drafts(self._checkpoints)
            yield
        finally:
            os.close(descriptor)

    def amend(self, changes: dict[str, Any]) -> None:
        self.manifest = {**self.manifest, **changes}
        with folders.new_file(self.path / folders.MANIFEST) as draft:
            folders.write_json(draft, self.manifest)

    def dataset(self) -> Dataset:
        """Looks beside the run first, so that the two can be moved together."""
        link = self.manifest["dataset"]
        for path in (self.path.resolve() / link["relative_path"], Path(link["path"])):
            if folders.kind_of(path) == "dataset":
                dataset = Dataset(path)
                if dataset.manifest["fingerprint"] == link["fingerprint"]:
                    return dataset
        raise InputError(
            f"The dataset of {self.path} is no longer at {link['path']}. Put it back, or name its "
            f"new place with `fedweave train DATA --out {self.path} --resume`."
        )

    def commit(self, state: Any, history: list[Row]) -> None:
        folder = self._checkpoints / f"{len(history) - 1:07}"
        shutil.rmtree(folder, ignore_errors=True)  # only a damaged one can be in the way
        with folders.new_folder(folder) as draft:
            arrays.save(draft / "state.npz", state)
            self._write_history(draft / "metrics.csv", history)
            checksums = {file.name: folders.sha256_of(file) for file in sorted(draft.iterdir())}
            folders.write_manifest(draft, "checkpoint", {"sha256": checksums})
        earlier = [old for old in self._checkpoint_folders() if old <= folder]
        for old in earlier[1:-_KEPT_CHECKPOINTS]:
            shutil.rmtree(old)
        self.write_metrics(history)

    def first_checkpoint(self) -> Checkpoint:
        return _read_checkpoint(self._checkpoints / f"{0:07}")

    def last_checkpoint(self) -> Checkpoint:
        """The newest one that is whole."""
        for folder in reversed(self._checkpoint_folders()[1:]):
            try:
                return _read_checkpoint(folder)
            except InputError:
                _log.warning("%s is damaged. Using the checkpoint before it.", folder)
        return self.first_checkpoint()

    def parameters(self, checkpoint: Checkpoint, spec: Any) -> Any:
        """A predictor's `Parameters`, in the shape of its `parameter_spec`."""
        model = arrays.load(checkpoint.state_file, {"model": spec.model})["model"]
        return spec._replace(model=model, fixed=arrays.load(self.fixed_file, spec.fixed))

    def write_metrics(self, history: list[Row]) -> None:
        with folders.new_file(self.path / "metrics.csv") as draft:
            self._write_history(draft, history)

    def write_summary(self, summary: dict[str, Any]) -> None:
        with folders.new_file(self.summary_file) as draft:
            folders.write_json(draft, summary)

    def _checkpoint_folders(self) -> list[Path]:
        return sorted(self._checkpoints.glob("[0-9]*"))

    @staticmethod
    def _write_history(path: Path, history: list[Row]) -> None:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list({name: None for row in history for name in row}))
            writer.writeheader()
            writer.writerows(history)


def link_to(dataset: Dataset, run: Path) -> dict[str, str]:
    return {
        "path": str(dataset.path.resolve()),
        "relative_path": os.path.relpath(dataset.path.resolve(), run.resolve()),
        "fingerprint": dataset.manifest["fingerprint"],
    }


def _read_checkpoint(folder: Path) -> Checkpoint:
    for name, checksum in folders.read_manifest(folder, "checkpoint")["sha256"].items():
        if not (folder / name).is_file() or folders.sha256_of(folder / name) != checksum:
            raise folders.damaged(folder / name)
    with (folder / "metrics.csv").open(newline="") as file:
        history = [
            {name: _number(cell) for name, cell in row.items()} for row in csv.DictReader(file)
        ]
    return Checkpoint(folder / "state.npz", history)


def _number(cell: str) -> float | None:
    return None if not cell else int(cell) if cell.isdecimal() else float(cell)
