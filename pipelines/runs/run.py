"""A run on disk. It grows in place, and renaming a checkpoint is its only commit."""

import contextlib
import logging
import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from keras_models.base.errors import InputError
from keras_models.tasks.registry import METRICS
from pipelines.data.dataset import Dataset
from pipelines.runs.carried import CarriedDataset
from pipelines.runs.checkpoint import (
    CLIENTS,
    Checkpoint,
    ClientStates,
    Entry,
    Row,
    RowFiles,
    Snapshot,
    VersionedRows,
    listed_clients,
    listed_experts,
    write_checkpoint,
    write_history,
)
from pipelines.runs.ledger import Account, Ledger, is_private
from tfx_artifacts.store import arrays, folders

_KEPT_CHECKPOINTS = 2  # beside round 0's and the best
_log = logging.getLogger("fedweave")

SAMPLE = "sample"  # the arrays that hold predictions for the report's pictures


class Run:
    """A run's folder: its manifest, its initial weights and its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = folders.read_manifest(path, "run")
        self.start_file = path / "start.npz"
        self.fixed_file = path / "fixed.npz"
        self.frozen_file = path / "frozen.npz"
        self.summary_file = path / "summary.json"
        self._checkpoints = path / "checkpoints"
        self._row_files = RowFiles(path)
        self._damaged: set[Path] = set()  # the checkpoints that the user has been told of
        self._is_intact = False
        self._peak = 0  # megabytes, over every process that has trained this run

    @classmethod
    def create(
        cls,
        path: Path,
        manifest: dict[str, Any],
        *,
        start: Any,
        fixed: Any,
        state: Any,
        row: Row,
        account: Account | None = None,
        versioned: VersionedRows = (),
    ) -> "Run":
        """Writes a new run, with `state` and `row` as the checkpoint of round 0. A private
        run has an `account`."""
        with folders.new_folder(path) as draft:
            folders.write_manifest(draft, "run", manifest)
            run = cls(draft)
            frozen = [weights.frozen for weights in start.values()], fixed.get("common", ())
            arrays.save_store(run.frozen_file, frozen)
            arrays.save(run.start_file, start, run.frozen_file)
            arrays.save(run.fixed_file, fixed, run.frozen_file)
            run.amend({"sha256": folders.checksums(draft, draft.glob("*.npz"))})
            if account:
                account.write(draft)
            run.commit(state, [row], ClientStates(draft / CLIENTS, {}), versioned)
        return cls(path)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Makes this process the only writer."""
        with folders.locked(self.path):
            self.manifest = folders.read_manifest(self.path, "run")  # as the last writer left it
            folders.remove_drafts(self.path)
            folders.remove_drafts(self._checkpoints)
            yield

    def amend(self, changes: dict[str, Any]) -> None:
        """Replaces these keys of the manifest, on disk too."""
        self.manifest = {**self.manifest, **changes}
        folders.write_manifest(self.path, "run", self.manifest)

    def ledger(self) -> Ledger | None:
        options = self.manifest["options"]
        return Ledger(self.path, options) if is_private(options) else None

    def dataset(self) -> Dataset:
        """Opens the run's dataset. It looks beside the run first, so both can be moved together."""
        link = self.manifest["dataset"]
        for path in (self.path.resolve() / link["relative_path"], Path(link["path"])):
            if folders.kind_of(path) == "dataset":
                dataset = Dataset(path)
                if dataset.manifest["fingerprint"] == link["fingerprint"]:
                    return self.view_of(dataset)
        raise InputError(
            f"The dataset of {self.path} is no longer at {link['path']}. Put it back, or name its "
            f"new place with `fedweave train DATA --out {self.path} --resume`."
        )

    def view_of(self, dataset: Dataset) -> Dataset:
        """Returns the run's stored `dataset` with what the run carried over from `--init`."""
        carried = self.manifest.get("carried")
        return CarriedDataset(dataset, carried) if carried else dataset

    def dataset_if_there(self) -> Dataset | None:
        with contextlib.suppress(InputError):
            return self.dataset()
        return None

    def commit(
        self, state: Any, history: list[Row], states: ClientStates, versioned: VersionedRows = ()
    ) -> None:
        """Writes the checkpoint of the last round in `history`, and prunes older ones."""
        folder = self._checkpoints / f"{len(history) - 1:07}"
        self._peak = max(self._peak, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        state, experts = self._row_files.store(state, versioned) if versioned else (state, [])
        write_checkpoint(folder, state, history, states, self.frozen_file, self._peak, experts)
        # An extended run may lose its last scores, so the best round before them stays too.
        best = {self.best_round(history), self.best_round(history[:-1])}
        for old in self._checkpoint_folders()[1:-_KEPT_CHECKPOINTS]:
            if int(old.name) not in best:
                shutil.rmtree(old)
        with contextlib.suppress(InputError):  # a list that can't be read may yet be restored
            states.remove_all_but(entry for _, entry in self.listed_states())
            self._row_files.remove_all_but(map(listed_experts, self._checkpoint_folders()))
        self.write_metrics(history)

    def listed_states(self) -> list[tuple[int, Entry]]:
        """Returns every client's state that some checkpoint lists, with that client's number."""
        lists = map(listed_clients, self._checkpoint_folders())
        return [pair for listed in lists for pair in listed.items()]

    def best_round(self, history: list[Row]) -> int | None:
        """Returns the first round with the best score on validation data."""
        metric = self.manifest["options"]["metric"]
        column, best = f"validation_{metric}", max if METRICS[metric].higher_is_better else min
        validated = [row for row in history if row.get(column) is not None]
        return best(validated, key=lambda row: row[column])["round"] if validated else None

    def is_finished(self, history: list[Row]) -> bool:
        """Tells whether the last round has been reached, or `--patience` has run out."""
        options = self.manifest["options"]
        if len(history) > options["rounds"]:
            return True
        patience, every = options["patience"], options["validate_every"]
        if not patience or (len(history) - 1) % every:
            return False
        best = self.best_round(history)
        return best is not None and len(history) - 1 - best >= patience * every

    def checkpoint(self, round_number: int) -> Checkpoint:
        return Checkpoint.read(self._checkpoints / f"{round_number:07}")

    def kept_checkpoint(self) -> Checkpoint:
        """Returns the checkpoint of the run's model: the last, or with `--patience` the best."""
        last = self.last_checkpoint()
        best = self.best_round(last.history) if self.manifest["options"]["patience"] else None
        return last if best is None else self.checkpoint(best)

    def last_checkpoint(self) -> Checkpoint:
        """Returns the newest checkpoint that is not damaged."""
        return next(self._whole_checkpoints(), None) or self.checkpoint(0)

    def rounds_saved(self) -> int:
        """Returns the round of the newest checkpoint, without checking it."""
        return max((int(folder.name) for folder in self._checkpoint_folders()), default=0)

    def best_checkpoint(self) -> Checkpoint:
        best = self.best_round(self.last_checkpoint().history)
        if best is None:
            raise InputError(f"{self.path} has no figure on validation data. Leave out --best.")
        return self.checkpoint(best)

    def checkpoint_to_resume(self) -> Checkpoint:
        """Returns the newest checkpoint whose clients' states are whole too.

        It goes back by one checkpoint at most. A damaged state may belong to all of them, and
        giving up that much work is the user's choice.
        """
        self.require_intact()
        self.checkpoint(0)  # which the summary will need
        whole = self._whole_checkpoints()
        last = next(whole)
        try:
            last.client_states.require_intact()
            return last
        except InputError:
            before = next(whole)  # there is one, since round 0 has no client's state
        before.client_states.require_intact()
        _log.warning(
            "A client's state of round %d is damaged. Using round %d.", last.round, before.round
        )
        return before

    def discard_after(self, checkpoint: Checkpoint) -> None:
        """Removes later checkpoints. They are damaged, and would be taken for the newest."""
        for folder in reversed(self._checkpoint_folders()):
            if int(folder.name) > checkpoint.round:
                shutil.rmtree(folder)

    def require_intact(self) -> None:
        """Checks the files that no round changes. They may be large, so it does so only once."""
        if not self._is_intact:
            folders.require_intact(self.path, self.manifest["sha256"])
            self._is_intact = True

    def load(self, file: Path, like: Any) -> Any:
        """Loads one of the run's `.npz` files, whose frozen weights are stored apart, once."""
        self.require_intact()
        return self._row_files.resolve(arrays.load(file, like, self.frozen_file))

    def save_arrays(self, name: str, structure: Any) -> None:
        """Stores nested arrays that the method or the report needs, as `NAME.npz`."""
        with folders.new_file(self.path / f"{name}.npz") as draft:
            arrays.save(draft, structure)

    def load_arrays(self, name: str, like: Any) -> Any:
        """Returns what `save_arrays` stored, in the structure of `like`, or None if it did not."""
        path = self.path / f"{name}.npz"
        return arrays.load(path, like) if path.exists() else None

    def parameters(self, checkpoint: Checkpoint, spec: Any) -> Any:
        """Loads a predictor's `Parameters`, in the structure of its `parameter_spec`."""
        model = self.load(checkpoint.state_file, {"model": spec.model})["model"]
        return spec._replace(model=model, fixed=self.load(self.fixed_file, spec.fixed))

    def snapshot(self, checkpoint: Checkpoint, spec: Any) -> Snapshot:
        return Snapshot(self.parameters(checkpoint, spec), checkpoint.client_states)

    def published(self, row: Row) -> Row:
        """Removes the time from a private run's row, since it would reveal the cohort's size."""
        private = is_private(self.manifest["options"])
        return {k: v for k, v in row.items() if k != "seconds"} if private else row

    def write_metrics(self, history: list[Row]) -> None:
        with folders.new_file(self.path / "metrics.csv") as draft:
            write_history(draft, [*map(self.published, history)])

    def write_summary(self, summary: dict[str, Any]) -> None:
        with folders.new_file(self.summary_file) as draft:
            folders.write_json(draft, summary)

    def _whole_checkpoints(self) -> Iterator[Checkpoint]:
        """Yields the checkpoints that are not damaged, newest first."""
        for folder in reversed(self._checkpoint_folders()):
            try:
                checkpoint = Checkpoint.read(folder)
            except folders.NewerFormatError:
                raise
            except InputError:
                if folder not in self._damaged:
                    _log.warning("%s is damaged. Passing over it.", folder)
                self._damaged.add(folder)
            else:
                self._peak = max(self._peak, checkpoint.peak_megabytes or 0)
                yield checkpoint

    def _checkpoint_folders(self) -> list[Path]:
        paths = [path for path in self._checkpoints.glob("[0-9]*") if path.name.isdecimal()]
        return sorted(paths, key=lambda path: int(path.name))


def link_to(dataset: Dataset, run: Path) -> dict[str, str]:
    """Returns the manifest's entry by which `Run.dataset` finds the dataset again."""
    return {
        "path": str(dataset.path.resolve()),
        "relative_path": os.path.relpath(dataset.path.resolve(), run.resolve()),
        "fingerprint": dataset.manifest["fingerprint"],
    }


class Fitted(NamedTuple):
    adaptation: Any
    report: dict[str, Any]  # how it was chosen


def load_adaptation(run: Path, model: Any, like: Any) -> Fitted | None:
    """Returns what `--adapt` fitted to the weights `model`, in the structure of `like`, or None."""
    if not (folder := _adaptation_folder(run, model)).exists():
        return None
    manifest = folders.read_manifest(folder, "adaptation")
    folders.require_intact(folder, manifest["sha256"])
    return Fitted(arrays.load(folder / "adaptation.npz", like), manifest["report"])


def save_adaptation(run: Path, model: Any, fitted: Fitted) -> None:
    folder = _adaptation_folder(run, model)
    folders.remove_drafts(folder.parent)
    with folders.new_folder(folder) as draft:
        arrays.save(draft / "adaptation.npz", fitted.adaptation)
        checksums = folders.checksums(draft, draft.iterdir())
        folders.write_manifest(draft, "adaptation", {"sha256": checksums, "report": fitted.report})


def _adaptation_folder(run: Path, model: Any) -> Path:
    return run / "adaptations" / arrays.sha256(model)[:16]
