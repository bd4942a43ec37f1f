"""`inspect`: what a dataset, run or export holds."""

from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.data import storage
from pipelines.data.dataset import Dataset
from pipelines.reports.dataset import draw_labels, label_skew, show_dataset
from pipelines.reports.text.commands import show_export
from pipelines.reports.text.run import show_run
from pipelines.reports.text.sites import show_sites
from pipelines.runs.run import Run
from tfx_artifacts.export import saved_model
from tfx_artifacts.store import folders


def inspect_folder(
    folder: str | PathLike[str], *, picture: str | PathLike[str] | None = None
) -> dict[str, Any]:
    """Describes a dataset, a run or an export, for `pipelines.inspect`."""
    path = storage.locate(folder)
    kind = folders.kind_of(path)
    if kind == "dataset" or picture or isinstance(path, storage.BeamPath):
        return _inspect_dataset(path, picture)
    if kind == "run":
        run = Run(path)
        summary = folders.read_result(run.summary_file) if run.summary_file.exists() else None
        return {**run.manifest, "rounds_done": run.last_checkpoint().round, "summary": summary}
    if saved_model.is_export(path) or saved_model.versions(path):
        export = saved_model.Export(path)
        return {**export.manifest, "path": str(export.path)}
    if kind is None and path.exists() and not (path / folders.MANIFEST).exists():
        raise InputError(f"{path} is no dataset, run or export. Pass a folder that fedweave wrote.")
    return _inspect_dataset(path, None)  # this raises an error that says what is wrong


def _inspect_dataset(path: Path, picture: str | PathLike[str] | None) -> dict[str, Any]:
    if (dataset := Dataset(path)).sites:
        raise InputError(f"{path} has no rows: they are at the sites. Read its JSON files instead.")
    if picture:
        draw_labels(dataset, Path(picture))
    return {
        **dataset.manifest,
        "task": dataset.manifest["task"]["kind"],
        "targets": dataset.manifest["task"],
        "strata": dataset.strata,
        "server_rows_from_clients": dataset.server_rows_from_clients,
        "label_skew": label_skew(dataset.clients),
        "clients": dataset.clients,
    }


def show(description: dict[str, Any]) -> None:
    """Prints what `inspect` returned."""
    kind = description["format"].removeprefix("fedweave.")
    shows = {"dataset": show_dataset, "run": show_run, "export": show_export, "sites": show_sites}
    shows[kind](description)


def show_folder(folder: Path) -> None:
    show(inspect_folder(folder))
