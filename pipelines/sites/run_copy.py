"""A site's copy of a run with personal models: the shared parts, and its own clients' states."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.runs.checkpoint import CLIENTS, ClientStates, Entry, write_checkpoint
from pipelines.runs.run import Run
from tfx_artifacts.store import arrays, folders

RUNS = "runs"  # the folder in a site's state
_LEDGER = "privacy"
_log = logging.getLogger("fedweave")


def contents_of(run: Run) -> dict[str, Any]:
    """Returns what a site needs of the run's kept checkpoint, as plain data and arrays."""
    checkpoint = run.kept_checkpoint()
    options = {**run.manifest["options"], "rounds": checkpoint.round}  # the copy ends there
    files = {"state": checkpoint.state_file, "fixed": run.fixed_file, "frozen": run.frozen_file}
    stored = {name: arrays.load_named(file) for name, file in files.items() if file.exists()}
    frozen = stored.pop("frozen", {})

    def with_frozen(named: dict[str, Any]) -> dict[str, Any]:
        """Replaces each reference to a frozen weight, which is a string, by that weight."""
        return {k: frozen[str(v)] if v.dtype.kind == "U" else v for k, v in named.items()}

    return {
        "manifest": {**run.manifest, "options": options},
        "ledger": run.ledger() and folders.read_manifest(run.path / _LEDGER, "ledger"),
        "history": [*map(run.published, checkpoint.history)],
        "states": [(n, entry.sha256) for n, entry in checkpoint.client_states.entries.items()],
        **{name: with_frozen(named) for name, named in stored.items()},
    }


def write_copy(folder: Path, contents: Mapping[str, Any], states: Mapping[int, Entry]) -> None:
    """Writes the copy around the state files that `folder` holds. Its manifest comes last."""
    (folder / folders.MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    arrays.save(folder / "fixed.npz", contents["fixed"])
    if contents["ledger"]:
        folders.write_manifest(folder / _LEDGER, "ledger", contents["ledger"])
    listed = ClientStates(folder / CLIENTS, states)
    last = folder / "checkpoints" / f"{len(contents['history']) - 1:07}"
    write_checkpoint(last, contents["state"], contents["history"], listed, folder / "frozen.npz", 0)
    checksums = folders.checksums(folder, [folder / "fixed.npz"])
    folders.write_manifest(folder, "run", {**contents["manifest"], "sha256": checksums})


def run_at(path: Path) -> Run:
    """Opens the run at `path` or, if that is a site's state, the latest run that it has."""
    if folders.kind_of(path) != "site":
        return Run(path)
    if not (manifests := [*path.glob(f"{RUNS}/*/{folders.MANIFEST}")]):
        raise InputError(
            f"{path} has no finished run with personal models. Export a shared model from the run "
            "folder at the coordinator."
        )
    run = Run(max(manifests, key=lambda file: file.stat().st_mtime).parent)
    _log.info("Using %s, the latest run here: %s.", run.path, run.manifest["options"]["method"])
    return run
