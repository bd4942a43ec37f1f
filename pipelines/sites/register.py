"""The coordinator's register of its runs and of their models, for `status` and for withdrawals."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.runs.run import Run
from pipelines.sites.kits import revoked_in
from tfx_artifacts.store import folders

_FOLDER = "register"
_log = logging.getLogger("fedweave")


def enter(kit: Path | None, kind: str, path: Path, sites: list[str] | None, **facts: Any) -> None:
    """Lists a run, export or served version at `path`, whose model has learnt from `sites`.

    The entry stays when the folder is moved or removed, since a copy of the model may live on.
    """
    if not (kit and sites and folders.kind_of(kit) == "kit"):
        return
    entry = {"kind": kind, "path": str(path.resolve()), "sites": sites, **facts}
    folder = kit / _FOLDER / folders.sha256_of_json(entry)[:16]
    try:
        if not folders.kind_of(folder):
            folders.write_manifest(folder, "register", entry)
    except (InputError, PermissionError):
        _log.warning("Can't write to %s, so `revoke` will not list %s.", kit / _FOLDER, path)


def entries(kit: Path) -> list[dict[str, Any]]:
    """Returns the register, oldest first. Each entry names those of its sites that are revoked."""
    files, revoked = [*kit.glob(f"{_FOLDER}/*/{folders.MANIFEST}")], revoked_in(kit)
    found = []
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
        entry = folders.read_manifest(file.parent, "register")
        del entry["format"], entry["version"]
        withdrawn = [site for site in entry["sites"] if site in revoked]
        found.append({**entry, "withdrawn": withdrawn, "exists": Path(entry["path"]).exists()})
    return found


def progress_of_runs(kit: Path, command: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Says how far each run is that still exists. `command` is what a connected one reports."""
    for entry in (entry for entry in entries(kit) if entry["kind"] == "run"):
        with contextlib.suppress(InputError, OSError):  # it is gone, or is being written
            run = Run(Path(entry["path"]))
            if run.manifest.get("run_id") != entry["run_id"]:
                continue
            done, is_running = run.rounds_saved(), command.get("run") == entry["run_id"]
            ended = "finished" if run.summary_file.exists() else "interrupted"
            yield {
                **{key: entry[key] for key in ("path", "run_id", "sites", "withdrawn")},
                "method": run.manifest["options"]["method"],
                "state": "running" if is_running else ended,
                "round": max(done, command.get("round", 0) * is_running),
                "rounds": run.manifest["options"]["rounds"],
            }
