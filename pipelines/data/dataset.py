"""A federated dataset on disk, read a client at a time. docs/formats.md describes it."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError, check_choice
from keras_models.tasks.base import Task
from keras_models.tasks.registry import stored_task
from pipelines.data.parts import PartReader
from pipelines.data.readers.source import LABEL, array_column, arrays_of
from tfx_artifacts.store import folders, upgrade

SHARE, ROW = "_share", "_row"
PERSON = "_person"  # a part has it only if a group column names people
SHARES = ("main", "test", "validation")  # a held-out client has only the first
ROLES = ("anchor", "train", "validation", "unseen")
SERVER_POOLS = ("pretrain", "validation", "public")
_SMALL_BYTES = 2**24
CLIENTS_FILE = "clients.json"


class Examples(NamedTuple):
    inputs: dict[str, np.ndarray]  # raw, as an export takes them
    labels: np.ndarray  # int32 [rows] for classes, or float32 [rows, targets] with NaN for missing
    # Masks are int32 [rows, height, width], with -1 for a pixel that is not labelled.
    rows: np.ndarray  # each example's number among all that were read
    people: np.ndarray  # each example's person, numbered by that person's first row


def raw_inputs(table: pa.Table, features: Sequence[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Returns the features of `table` by input name, as an export takes them."""
    return {
        feature["input"]: arrays_of(table[feature["input"]], feature["shape"])
        if "shape" in feature
        else table[feature["input"]].to_numpy()
        for feature in features
    }


def target_column(targets: np.ndarray) -> pa.Array:
    """Packs labels, as `Examples` holds them, into the column that `labels_of` reads."""
    if targets.ndim != 2:
        return pa.array(targets) if targets.ndim == 1 else array_column(targets)
    return pa.FixedSizeListArray.from_arrays(pa.array(targets.ravel()), targets.shape[1])


def mask_column(masks: pa.ChunkedArray, pixel_classes: np.ndarray) -> pa.Array:
    """Does what `target_column` does for a reader's MASK, given the class of each value."""
    return array_column(pixel_classes[arrays_of(masks, [masks.type.byte_width])])


def labels_of(table: pa.Table, features: Sequence[dict[str, Any]]) -> np.ndarray:
    """Returns the labels of `table`, as `Examples` holds them."""
    labels = table[LABEL]
    if pa.types.is_fixed_size_binary(labels.type):
        return arrays_of(labels, features[0]["shape"][:2]).view(np.int8).astype(np.int32)
    if not pa.types.is_fixed_size_list(labels.type):
        return labels.to_numpy()
    return labels.combine_chunks().flatten().to_numpy().reshape(-1, labels.type.list_size)


class Dataset:
    """A dataset's manifest, and its rows by part. A part is one client's, or the server's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._describe(folders.read_manifest(path, "dataset"))

    def _describe(self, manifest: dict[str, Any]) -> None:
        self.manifest = manifest
        self.sites: dict[str, str] = manifest.get("sites", {})  # the fingerprint of each real site
        self.classes: list[str] = manifest["classes"]  # the names of a model's outputs
        self.strata: list[str] = manifest.get("strata", self.classes)  # of `label_counts`
        self.features: list[dict[str, Any]] = manifest["features"]
        self.pools: dict[str, dict[str, Any]] = manifest["pools"]
        self.named_clients: bool = manifest["named_clients"]  # False if they were generated
        self.server_rows_from_clients: int = manifest["server_rows_from_clients"]  # of named ones

    @property
    def task(self) -> Task:
        return stored_task(self.manifest)

    @property
    def training_sites(self) -> list[str]:
        return [site for site in self.sites if site not in self.manifest["held_out_sites"]]

    @property
    def split_id(self) -> str:
        """Hashes what decides each row's share, but for the row. It stays as the file grows."""
        given = {name: value for name, value in self.manifest["options"].items() if value}
        return folders.sha256_of_json([given, self.manifest["group"]])[:16]

    @property
    def coordinator_folder(self) -> Path:
        """For a dataset that real sites agreed on, the kit or folder under which it is stored."""
        return self.path.resolve().parents[1]

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets none of the rows that this one has cached."""
        return {name: value for name, value in vars(self).items() if name != "_parts"}

    @functools.cached_property
    def clients(self) -> list[dict[str, Any]]:
        folders.require_intact(self.path, self.manifest["sha256"])
        return upgrade.upgraded_clients(folders.read_json(self.path / CLIENTS_FILE))

    @property
    def rows_overlap(self) -> bool:
        """Whether rows are windows that share values, and still count as a person each."""
        return self.task.reads_series and not self.features[0]["group_column"]

    def numbers(self, *roles: str) -> list[int]:
        """Returns the numbers of the clients with these roles. They also number their parts."""
        return [number for number, client in enumerate(self.clients) if client["role"] in roles]

    def ids(self, roles: Sequence[str], share: str) -> dict[str, int]:
        """Maps id to number, for the clients that have one of these roles and rows in `share`."""
        check_choice("share", share, SHARES)
        numbers = self.numbers(*(check_choice("role", role, ROLES) for role in roles))
        return {self.clients[n]["id"]: n for n in numbers if self.clients[n]["shares"][share]}

    def label_counts(self) -> np.ndarray:
        """Counts the training clients' rows in each stratum, without their test shares."""
        if self.sites:
            return np.array(self.manifest["label_counts"])
        training = self.numbers("anchor", "train")
        return np.sum([self.clients[number]["label_counts"] for number in training], axis=0)

    def read(self, *parts: int, share: str = "main") -> Examples:
        """Reads one share of the rows of these parts."""
        groups = [*self.row_groups(*parts)]
        table = pa.concat_tables(groups)
        # Filtering goes chunk by chunk, which is slow for many small ones.
        many_small = len(groups) > 1 and table.get_total_buffer_size() < _SMALL_BYTES
        return self._examples(table.combine_chunks() if many_small else table, share)

    def stream(self, part: int, share: str = "main") -> Iterator[Examples]:
        """Yields the rows of one part in pieces of a bounded size."""
        return (self._examples(group, share) for group in self.row_groups(part))

    def _examples(self, table: pa.Table, share: str) -> Examples:
        table = table.filter(pa.array(table[SHARE].to_numpy() == SHARES.index(share)))
        rows = table[ROW].to_numpy()
        people = table[PERSON].to_numpy() if PERSON in table.schema.names else rows
        return Examples(
            raw_inputs(table, self.features), labels_of(table, self.features), rows, people
        )

    def row_groups(self, *parts: int) -> Iterator[pa.Table]:
        """Yields the rows of these parts as they are stored."""
        if self.sites and any(part < len(self.clients) for part in parts):
            raise InputError(f"This needs the rows of {self.path}, which never leave its sites.")
        return self._parts.row_groups(parts)

    @functools.cached_property
    def _parts(self) -> PartReader:
        return PartReader(self.path, self.manifest.get("packs", ()))  # a coordinator's has none
