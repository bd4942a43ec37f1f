"""A run on disk. It grows in place, and renaming a checkpoint is its only commit."""

import contextlib
import csv
import dataclasses
import fcntl
import json
import logging
import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_models.options import InputError
from pipelines.data.dataset import Dataset
from pipelines.training.client_states import ClientStates, Entry
from tfx_artifacts import arrays, folders

Row = dict[str, Any]
_CLIENTS, _CLIENT_LIST = "clients", "clients.json"
_KEPT_CHECKPOINTS = 2  # and round 0's
_log = logging.getLogger("fedweave")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    state_file: Path
    history: list[Row]  # the rows of metrics.csv, from round 0
    client_states: ClientStates
    peak_megabytes: int | None

    @property
    def round(self) -> int:
        return len(self.history) - 1


class Snapshot(NamedTuple):
    """All that evaluation needs of a run at one round."""

    parameters: Any
    client_states: ClientStates


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = folders.read_manifest(path, "run")
        self.start_file = path / "start.npz"
        self.fixed_file = path / "fixed.npz"
        self.frozen_file = path / "frozen.npz"
        self.summary_file = path / "summary.json"
        self._checkpoints = path / "checkpoints"
        self._peak = 0  # megabytes, over every process that has trained this run

    @classmethod
    def create(
        cls, path: Path, manifest: dict[str, Any], *, start: Any, fixed: Any, state: Any, row: Row
    ) -> "Run":
        with folders.new_folder(path) as draft:
            folders.write_manifest(draft, "run", manifest)
            run = cls(draft)
            frozen = [weights.frozen for weights in start.values()], fixed.get("common", ())
            arrays.save_store(run.frozen_file, frozen)
            arrays.save(run.start_file, start, run.frozen_file)
            arrays.save(run.fixed_file, fixed, run.frozen_file)
            run.commit(state, [row], ClientStates(draft / _CLIENTS, {}))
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

    def commit(self, state: Any, history: list[Row], states: ClientStates) -> None:
        folder = self._checkpoints / f"{len(history) - 1:07}"
        peak = self._peak = max(
            self._peak, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        )
        shutil.rmtree(folder, ignore_errors=True)  # only a damaged one can be in the way
        with folders.new_folder(folder) as draft:
            arrays.save(draft / "state.npz", state, self.frozen_file)
            self._write_history(draft / "metrics.csv", history)
            if states.entries:
                written = states.seal()
                for path in {
                    *written,
                    *(p.parent for p in written),
                    self.path / _CLIENTS,
                    self.path,
                }:
                    folders._flush(path)
                (draft / _CLIENT_LIST).write_text(json.dumps(sorted(states.entries.items())))
            checksums = {file.name: folders.sha256_of(file) for file in sorted(draft.iterdir())}
            folders.write_manifest(
                draft, "checkpoint", {"sha256": checksums, "peak_megabytes": peak}
            )
        earlier = [old for old in self._checkpoint_folders() if old <= folder]
        for old in earlier[1:-_KEPT_CHECKPOINTS]:
            shutil.rmtree(old)
        with contextlib.suppress(InputError):  # a list that can't be read may yet be restored
            lists = [_listed(kept).values() for kept in self._checkpoint_folders()]
            states.remove_all_but(entry for own in lists for entry in own)
        self.write_metrics(history)

    def first_checkpoint(self) -> Checkpoint:
        return _read_checkpoint(self._checkpoints / f"{0:07}")

    def last_checkpoint(self) -> Checkpoint:
        """The newest one that is whole."""
        for folder in reversed(self._checkpoint_folders()[1:]):
            try:
                found = _read_checkpoint(folder)
                self._peak = max(self._peak, found.peak_megabytes or 0)
                return found
            except InputError:
                _log.warning("%s is damaged. Using the checkpoint before it.", folder)
        return self.first_checkpoint()

    def load(self, file: Path, like: Any) -> Any:
        """From one of this run's `.npz` files, which keep their frozen weights in one place."""
        return arrays.load(file, like, self.frozen_file)

    def parameters(self, checkpoint: Checkpoint, spec: Any) -> Any:
        """A predictor's `Parameters`, in the shape of its `parameter_spec`."""
        model = self.load(checkpoint.state_file, {"model": spec.model})["model"]
        return spec._replace(model=model, fixed=self.load(self.fixed_file, spec.fixed))

    def snapshot(self, checkpoint: Checkpoint, spec: Any) -> Snapshot:
        return Snapshot(self.parameters(checkpoint, spec), checkpoint.client_states)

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
    manifest = folders.read_manifest(folder, "checkpoint")
    for name, checksum in manifest["sha256"].items():
        if not (folder / name).is_file() or folders.sha256_of(folder / name) != checksum:
            raise folders.damaged(folder / name)
    with (folder / "metrics.csv").open(newline="") as file:
        history = [
            {name: _number(cell) for name, cell in row.items()} for row in csv.DictReader(file)
        ]
    states = ClientStates(folder.parents[1] / _CLIENTS, _listed(folder))
    return Checkpoint(folder / "state.npz", history, states, manifest.get("peak_megabytes"))


def _listed(checkpoint: Path) -> dict[int, Entry]:
    file = checkpoint / _CLIENT_LIST
    try:
        return {n: Entry(*entry) for n, entry in (folders.read_json(file) if file.exists() else ())}
    except (TypeError, ValueError):
        raise folders.damaged(file) from None


def _number(cell: str) -> float | None:
    return None if not cell else int(cell) if cell.isdecimal() else float(cell)
