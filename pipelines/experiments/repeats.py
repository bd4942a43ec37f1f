"""Plans the repeats of a comparison. What differs between them is what its intervals cover."""

import dataclasses
import functools
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES, Dataset
from pipelines.experiments.results import VALIDATION
from pipelines.sites.paths import open_dataset
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")
_MAX_LEFT_OUT = 50


@dataclasses.dataclass(frozen=True)
class Repeat:
    """One dataset, on which each variant gets one score: its mean over `seeds`."""

    name: str
    seeds: range
    base: Dataset
    # To the options with which `base` was partitioned. At real sites, those of a new agreement.
    changes: dict[str, Any]
    folder: Path  # of the comparison

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The base dataset, or its input partitioned again with the changed options."""
        if not self.changes:
            return self.base
        if self.base.sites:
            return open_dataset(self.base.coordinator_folder, self.changes)
        manifest = self.base.manifest
        key = folders.sha256_of_json([manifest["fingerprint"], self.changes])[:10]
        path = self.folder / "data" / key
        if not path.exists():
            from pipelines.data.job.stage import partition  # Beam is slow to import

            _log.info("Partitioning the input again, for %s.", self.name)
            task = {"task": manifest["task"]["kind"]}  # so that no other seed infers another
            options = {**manifest["options"], **manifest["source"], **task, **self.changes}
            partition(options.pop("input"), path, **options)
        dataset = Dataset(path)
        checksums = [file["sha256"] for file in manifest["inputs"]]
        if [file["sha256"] for file in dataset.manifest["inputs"]] != checksums:
            shutil.rmtree(path)
            raise InputError(
                f"{manifest['source']['input']} has changed since {self.base.path} was made. "
                "Partition it again."
            )
        return dataset


@dataclasses.dataclass(frozen=True)
class Plan:
    vary: str
    repeats: list[Repeat]
    covers: str  # the end of the sentence "The intervals cover ..."

    @property
    def same_clients(self) -> bool:
        """Tells whether an id means the same client in every repeat."""
        return self.vary != "partition" or self.repeats[0].base.named_clients

    def overlaps(self) -> dict[str, float]:
        """Returns each protocol's ratio of scored rows to training rows, if repeats redraw them.

        With a time column they do not, since every repeat tests on the latest rows.
        """
        dataset = self.repeats[0].dataset
        if self.vary != "partition" or dataset.manifest["options"]["time_column"]:
            return {}
        shares = [
            dataset.clients[number]["shares"] for number in dataset.numbers("anchor", "train")
        ]
        main, test, validation = (sum(sizes[share] for sizes in shares) for share in SHARES)
        tested = dataset.pools["global_test"]["examples"] or test
        ratios = {"own_test": test / main, "global_test": tested / main}
        return ratios if dataset.numbers("validation") else ratios | {VALIDATION: validation / main}


def plan_repeats(
    base: Dataset,
    folder: Path,
    seeds: range,
    vary: str | None,
    use: str,
    *,
    personal: bool,
    run_options: Mapping[str, Any],
) -> Plan:
    """Plans the repeats. `personal` says that some variant has no model for held-out clients.
    `run_options` are those for which real sites agreed on `base`."""

    def on_one_split(why: str = "") -> Plan:
        repeats = [Repeat(f"seed {n}", range(n, n + 1), base, {}, folder) for n in seeds]
        covers = f"the choice of seed and of clients, but only this one split{why}"
        return Plan("training", repeats, covers)

    if vary == "client":
        repeats = [
            Repeat(f"without {name}", seeds, base, changes, folder)
            for name, changes in _each_left_out(base, run_options).items()
        ]
        return Plan("client", repeats, "the choice of seed, and of the client that is left out")
    if vary == "training" or not base.manifest.get("source"):
        if vary == "partition":
            raise _one_split(base)
        return on_one_split()

    base_seed = base.manifest["options"]["seed"]
    for_validation: dict[str, Any] = {}  # so that every variant has validation rows for this use
    if base.numbers("validation"):
        if use == "trained_clients":
            for_validation = {"validation_clients": 0}
        elif personal and not base.manifest["options"]["validation_share"]:
            for_validation = {"validation_share": 0.1}
    repeats = []
    for seed in seeds:  # the first is the dataset's own split, unless --seed says otherwise
        changes = for_validation | ({"seed": base_seed + seed} if seed else {})
        repeats.append(Repeat(f"seed {seed}", range(seed, seed + 1), base, changes, folder))
    try:
        for repeat in repeats:
            _ = repeat.dataset
    except InputError as error:
        if vary:
            raise
        _log.warning("Every repeat uses this one split, since no other could be made: %s", error)
        return on_one_split(", since the input could not be partitioned again")
    return Plan("partition", repeats, "the choice of split, of seed and of clients")


def _one_split(base: Dataset) -> InputError:
    return InputError(
        f"{base.path} was not made from a file, so it has one split. Leave out --vary."
    )


def _each_left_out(base: Dataset, run_options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns, for each client or real site, the `changes` that hold it out."""
    if base.sites:
        if len(base.sites) < 2 or base.manifest["held_out_sites"]:
            raise InputError("--vary client needs two sites or more, and no --unseen_sites.")
        options = {**run_options, "sites": [*base.sites]}
        return {site: options | {"unseen_sites": [site]} for site in sorted(base.sites)}
    if not base.manifest.get("source"):
        raise _one_split(base)
    if not base.named_clients:
        raise InputError(
            f"--vary client needs clients that the input names, and those of {base.path} were "
            "generated. Try --vary partition."
        )
    if not 2 <= len(base.clients) <= _MAX_LEFT_OUT:
        raise InputError(
            f"--vary client is for 2 to {_MAX_LEFT_OUT} clients, not {len(base.clients):,}. "
            "Try --vary partition."
        )
    held_out = {"unseen_clients": None, "validation_clients": 0}
    names = sorted(client["id"] for client in base.clients)
    return {name: held_out | {"unseen_ids": [name]} for name in names}
