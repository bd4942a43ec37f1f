"""Finds the real sites whose rows a model has learnt from, through the models it started from."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from keras_models.architectures.names import is_file
from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.options import option_files
from pipelines.runs.run import Run
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")


class Source(NamedTuple):
    """A stored model."""

    path: Path
    sites: list[str] | None  # None if that is not known
    kit: Path | None = None  # of the coordinator whose sites those are
    splits: Mapping[str, str] = {}  # by site, the `split_id` of all its rows that were learnt from


def learnt_from(dataset: Dataset, options: Mapping[str, Any], *later: Path) -> dict[str, Any]:
    """Returns the `sites`, their `splits` and the `kit` of a new run's manifest."""
    sources = [*sources_in(options, *later)]
    kit = next(filter(None, [kit_of_data(dataset.path), *(source.kit for source in sources)]), None)
    uses = [(site, s.splits.get(site)) for s in sources for site in s.sites or ()]
    uses += [(site, dataset.manifest["splits"].get(site)) for site in dataset.training_sites]
    splits = {
        site: split
        for site, split in uses
        if split and all(split == other for name, other in uses if name == site)
    }
    return {"sites": sorted({site for site, _ in uses}), "splits": splits, "kit": kit and str(kit)}


def require_unseen(dataset: Dataset, options: Mapping[str, Any]) -> None:
    """Refuses to hold out a site whose rows the first weights have learnt from."""
    held_out = set(dataset.sites) - set(dataset.training_sites)
    for source in sources_in(options) if held_out else ():
        if seen := sorted(held_out.intersection(source.sites or ())):
            raise InputError(
                f"{source.path} has learnt from the rows of {', '.join(seen)}, so that is no "
                "unseen site. Hold out another, or start from a model without it."
            )


def with_other_splits(model: Mapping[str, Any], splits: Mapping[str, str]) -> list[str]:
    """Lists the sites whose test rows a model may have trained on, since they now have other
    `splits`, or since its manifest does not say."""
    trained = splits if model["sites"] is None else model["sites"]
    return [site for site in trained if splits.get(site, "") not in ("", model["splits"].get(site))]


def sources_in(options: Mapping[str, Any], *later: Path) -> Iterator[Source]:
    """Yields the run and the `.keras` files whose weights these options name.

    `later` are runs that began from these, and so can't be among them.
    """
    for path in option_files.paths_in(options):
        if is_file(path.name):
            from tfx_artifacts.store import keras_files  # which imports Keras

            yield Source(path, keras_files.sites_of(path))
        elif folders.kind_of(path) == "run" and path.resolve() not in later:
            yield source_of_run(Run(path), *later)


def source_of_run(run: Run, *later: Path) -> Source:
    manifest, dataset = run.manifest, run.dataset_if_there()
    if manifest["sites"] is None:  # an earlier release's, so its dataset and `--init` must tell
        if not dataset:
            return Source(run.path, None if "run_id" in manifest else [])
        init = manifest["options"]["init"]
        if init and dataset.sites and not Path(init).exists():
            _log.warning(
                "%s began from %s, whose sites are unknown, as it is gone.", run.path, init
            )
        manifest = learnt_from(dataset, manifest["options"], *later, run.path.resolve())
    kit = (dataset and kit_of_data(dataset.path)) or manifest["kit"]  # both may have been moved
    return Source(run.path, manifest["sites"], Path(kit) if kit else None, manifest["splits"])


def kit_of_data(data: Path) -> Path | None:
    """Returns the coordinator's kit that `data` is, or in which the sites' dataset `data` lies."""
    data = data.resolve()
    holder = data.parents[1] if data.parent.name == "datasets" else data
    return holder if folders.kind_of(holder) == "kit" else None
