"""Opens the dataset or run that a command was given, which may be a kit or a site's state."""

import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.runs.run import Run
from tfx_artifacts.store import folders

SITE_DATA = "data"  # the folder of datasets in a site's state
RUNS = "runs"  # the folder of runs there
_log = logging.getLogger("fedweave")


def dataset_path(data: object) -> Path:
    """Refuses rows in memory, which only `partition` can deal to clients."""
    if not isinstance(data, str | PathLike):
        raise InputError(
            f"data must be a dataset's folder, not a {type(data).__name__}. Pass what "
            "pipelines.partition(rows, folder) returns."
        )
    return Path(data)


def open_dataset(path: Path, options: Mapping[str, Any], resumed: Dataset | None = None) -> Dataset:
    """Returns the dataset that `path` stands for.

    Args:
        path: A dataset, a site's state (for its own rows), or a coordinator's kit.
        options: The options of the run that the dataset is for. Real sites check them first.
        resumed: The dataset of the run that is being resumed, if any.
    """
    if folders.kind_of(path) == "kit":
        from pipelines.sites.agreement import agreed_dataset  # these need the extra `sites`
        from pipelines.sites.flare import connect_with_kit

        return agreed_dataset(path, connect_with_kit, options, resumed)
    dataset = Dataset(path / SITE_DATA / "0" if folders.kind_of(path) == "site" else path)
    if options.get("server_data") and not dataset.sites:
        raise InputError("--server_data is for real sites. Pass it to `partition` instead.")
    if not dataset.sites and (flags := [n for n in ("sites", "unseen_sites") if options.get(n)]):
        raise InputError(
            f"--{flags[0]} is for real sites. To hold clients out, partition with --unseen_ids."
        )
    return dataset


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
