"""A dataset as a run sees it when its model comes from `--init`."""

import base64
import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from keras_models.tasks.registry import stored_task
from pipelines.data.dataset import ROW, SHARES, Dataset, Examples
from pipelines.data.labels import plain_label

_NO_ROLE = "seen"  # of a held-out client that the earlier model trained on


class CarriedDataset(Dataset):
    """Has the model's features and classes, and lacks the test rows that the model has trained on.

    Args:
        dataset: The dataset as it is stored.
        carried: The model's `features` and `task`, which include the dataset's own. `seen_rows`, if
            any, are as `packed_rows` returns them, and `left_out` says so.
    """

    def __init__(self, dataset: Dataset, carried: Mapping[str, Any]) -> None:
        self.path, self.stored, self.carried = dataset.path, dataset, dict(carried)
        manifest, names = dataset.manifest, carried["task"]["names"]
        self._targets = stored_task({**carried, "classes": names}).target_names
        self._places = np.array(places_in(self._targets, dataset.task.target_names), np.int32)
        self.seen_rows = _unpacked(carried.get("seen_rows", ""))
        changes = {
            "features": carried["features"],
            "task": carried["task"],
            "classes": names,
            "left_out": [*manifest["left_out"], *carried.get("left_out", ())],
        }
        if dataset.sites:  # each of which puts its own labels in this order
            changes["schema"] = [manifest["schema"][0], self._targets, manifest["schema"][2]]
            if dataset.task.has_classes:
                changes["label_counts"] = self._reordered(manifest["label_counts"])
        self._describe(manifest | changes)
        if self.seen_rows.size and (parts := self.pools["global_test"]["parts"]):
            sizes = {part: len(self.read(part).rows) for part in parts}
            pool = {"examples": sum(sizes.values()), "parts": [p for p in parts if sizes[p]]}
            self.pools = self.pools | {"global_test": pool}

    @functools.cached_property
    def clients(self) -> list[dict[str, Any]]:
        clients = [dict(client) for client in self.stored.clients]
        for number, client in enumerate(clients):
            if self.task.has_classes and "label_counts" in client:
                client["label_counts"] = self._reordered(client["label_counts"])
            if self.seen_rows.size:
                shares = {share: self.read(number, share=share) for share in SHARES}
                client["shares"] = {share: len(rows.rows) for share, rows in shares.items()}
                client["people"] = {share: len({*rows.people}) for share, rows in shares.items()}
                client["role"] = client["role"] if client["shares"]["main"] else _NO_ROLE
        return clients

    def _reordered(self, counts: list[int]) -> list[int]:
        outputs = len(self.carried["task"]["names"])
        return np.bincount(self._places, counts, outputs).astype(int).tolist()

    def _examples(self, table: pa.Table, share: str) -> Examples:
        if self.seen_rows.size:
            table = table.filter(~np.isin(table[ROW], self.seen_rows))
        examples = super()._examples(table, share)
        if self.task.has_classes or self.task.has_masks:
            return examples._replace(labels=np.append(self._places, np.int32(-1))[examples.labels])
        if not self.task.target_columns:
            return examples
        # A label that no row lists is a no. A target whose column is gone is unknown.
        lacked = 0 * examples.labels[:, :1] + (0 if self.manifest["lists_labels"] else np.nan)
        labels = np.repeat(lacked, len(self._targets), axis=1)
        labels[:, self._places] = examples.labels
        return examples._replace(labels=labels)


def places_in(known: list[str], names: list[str]) -> list[int]:
    """Finds each of `names` among the `known` outputs of a model, or gives -1."""
    places = {plain_label(name): place for place, name in enumerate(known)}
    exact = {name: place for place, name in enumerate(known)}
    return [exact.get(name, places.get(plain_label(name), -1)) for name in names]


def packed_rows(rows: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(np.bincount(rows) > 0).tobytes())).decode()


def _unpacked(text: str) -> np.ndarray:
    bits = zlib.decompress(base64.b64decode(text)) if text else b""
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))
