"""What differs between the repeats of a comparison, and so what its intervals cover."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.options.commands import CompareOptions
from tfx_artifacts.store import folders

COVERS = {
    "training": "the seed of training (start, cohorts, batches), on this one partition. They say "
    "nothing of other clients or another split",
    "partition": "the partition and the seed of training, on this one input",
    "client": "which client is left out. The repeats share most of their training rows, so they "
    "are too narrow under any protocol but unseen_clients",
}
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

            task = {"task": self.base.task["kind"]}  # format 1 has classes, whatever they look like
            options = {**manifest["options"], **manifest["source"], **task, **self.changes}
            partition(options.pop("input"), path, **options)
        dataset = Dataset(path)
        if _checksums(dataset) != _checksums(self.base):
            raise InputError(
                f"{manifest['source']['input']} has changed since {self.base.path} was made. "
                "Partition it again."
            )
        return dataset


def plan_repeats(base: Dataset, options: CompareOptions, first: int, folder: Path) -> list[Repeat]:
    count = options.seeds or (1 if options.vary == "client" else 3)
    seeds = range(first, first + count)
    if options.vary != "training" and not base.manifest.get("source"):
        raise InputError(f"{base.path} was not made from a file. Leave out --vary.")
    if options.vary == "client":
        held_out = {"unseen_clients": None, "validation_clients": 0}
        return [
            Repeat(f"without {name}", seeds, base, {**held_out, "unseen_ids": [name]}, folder)
            for name in _named_clients(base)
        ]
    repartition = options.vary == "partition"
    return [
        Repeat(
            f"seed {seed}",
            range(seed, seed + 1),
            base,
            {"seed": seed} if repartition else {},
            folder,
        )
        for seed in seeds
    ]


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
