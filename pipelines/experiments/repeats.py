"""What differs between the repeats of a comparison, and so what its intervals cover."""

import dataclasses
import functools
import logging
import shutil
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES, Dataset
from pipelines.experiments.results import VALIDATION
from pipelines.options.commands import CompareOptions
from tfx_artifacts.store import folders

_COVERS = {
    "training": "the seed and the clients, but only this one split",
    "partition": "the split, the seed and the clients",
    "client": "which client is left out, and the seed",
}
_log = logging.getLogger("fedweave")
_MAX_LEFT_OUT = 50


@dataclasses.dataclass(frozen=True)
class Repeat:
    """A repeat gives one figure for each method: the mean over `seeds`, on one dataset."""

    name: str
    seeds: range
    base: Dataset
    changes: dict[str, Any]  # to the options of `partition`
    folder: Path

    @functools.cached_property
    def dataset(self) -> Dataset:
        if not self.changes:
            return self.base
        manifest = self.base.manifest
        key = folders.sha256_of_json([manifest["fingerprint"], self.changes])[:10]
        path = self.folder / "data" / key
        if not path.exists():
            from pipelines.data.job.stage import partition  # Beam is slow to import

            _log.info("Dealing the input out again, for %s.", self.name)
            task = {"task": self.base.task["kind"]}  # format 1 has classes, whatever they look like
            options = {**manifest["options"], **manifest["source"], **task, **self.changes}
            partition(options.pop("input"), path, **options)
        dataset = Dataset(path)
        if _checksums(dataset) != _checksums(self.base):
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
    covers: str  # what the intervals do, as the end of a sentence

    @property
    def same_clients(self) -> bool:
        """Tells whether an id means the same client in every repeat."""
        return self.vary != "partition" or self.repeats[0].base.named_clients

    def overlaps(self) -> dict[str, float]:
        """Returns `Results.overlaps`. A time column gives every repeat the same test rows."""
        dataset = self.repeats[0].dataset
        if self.vary != "partition" or dataset.manifest["options"].get("time_column"):
            return {}
        shares = [
            dataset.clients[number]["shares"] for number in dataset.numbers("anchor", "train")
        ]
        main, test, validation = (sum(own[share] for own in shares) for share in SHARES)
        tested = dataset.pools["global_test"]["examples"] or test
        found = {"own_test": test / main, "global_test": tested / main}
        return found if dataset.numbers("validation") else {**found, VALIDATION: validation / main}


def plan_repeats(
    base: Dataset,
    options: CompareOptions,
    folder: Path,
    *,
    first_seed: int,
    usual_count: int,
    use: str,
    personal: bool,
) -> Plan:
    """`personal` says that some variant has no model for a held-out client."""
    count = options.seeds or (1 if options.vary == "client" else usual_count)
    seeds = range(first_seed, first_seed + count)

    def on_one_split(why: str = "") -> Plan:
        repeats = [Repeat(f"seed {n}", range(n, n + 1), base, {}, folder) for n in seeds]
        return Plan("training", repeats, _COVERS["training"] + why)

    if options.vary == "training" or not base.manifest.get("source"):
        if options.vary in ("partition", "client"):
            raise InputError(f"{base.path} was not made from a file. Leave out --vary.")
        return on_one_split()
    if options.vary == "client":
        held_out = {"unseen_clients": None, "validation_clients": 0}
        repeats = [
            Repeat(f"without {name}", seeds, base, {**held_out, "unseen_ids": [name]}, folder)
            for name in _named_clients(base)
        ]
        return Plan("client", repeats, _COVERS["client"])

    given, validating = base.manifest["options"], _validation_changes(base, use, personal)
    repeats = []
    for seed in seeds:  # the first is the dataset's own split, unless --seed says otherwise
        changes = {**validating, **({"seed": given["seed"] + seed} if seed else {})}
        repeats.append(Repeat(f"seed {seed}", range(seed, seed + 1), base, changes, folder))
    try:
        for repeat in repeats:
            _ = repeat.dataset
    except InputError as error:
        if options.vary:
            raise
        _log.warning("Every repeat uses this one split, since no other could be made: %s", error)
        return on_one_split(", since the input could not be dealt out again")
    return Plan("partition", repeats, _COVERS["partition"])


def _validation_changes(base: Dataset, use: str, personal: bool) -> dict[str, Any]:
    """Returns the options of `partition` that give every variant validation rows for this use."""
    if not base.numbers("validation"):
        return {}
    if use == "trained_clients":
        return {"validation_clients": 0}
    has_shares = base.manifest["options"].get("validation_share")
    return {"validation_share": 0.1} if personal and not has_shares else {}


def _named_clients(base: Dataset) -> list[str]:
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
    return sorted(client["id"] for client in base.clients)


def _checksums(dataset: Dataset) -> list[str]:
    return [one["sha256"] for one in dataset.manifest["inputs"]]
