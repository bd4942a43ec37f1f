"""A dataset as a private run may know it: with no exact figure of any client's rows."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipelines.data.dataset import SERVER_POOLS, SHARES, Dataset, Examples
from pipelines.data.options import Scheme
from pipelines.runs.ledger import Account
from pipelines.runs.run import Run


class Known(NamedTuple):
    """What a private run knows of its dataset, from public rows or from noisy sums."""

    features: list[dict[str, Any]]
    task: dict[str, Any]
    account: Account  # it has the counts of classes and of people, and what they cost
    uses_server_rows: bool
    needs_test_split: bool = False  # an earlier fedweave scored on it, whoever's rows it had

    @classmethod
    def of(cls, run: Run) -> "Known | None":
        """Returns what a run has stored, or None if it is not private."""
        if not (ledger := run.ledger()):
            return None
        manifest = run.manifest
        is_tested = manifest["protocol"] == "global_test" or manifest["options"]["test_by_round"]
        uses = manifest["server_examples"] > 0, is_tested
        return cls(manifest["features"], manifest["task"], ledger.account, *uses)


def has_public_rows(dataset: Dataset) -> bool:
    """Tells whether the server's rows are from `--server_data`. Any others were clients' rows."""
    is_public = dataset.sites or dataset.manifest["options"]["server_data"]
    return bool(is_public and dataset.pools["pretrain"]["parts"])


class PublicDatasetView(Dataset):
    """Replaces all that `partition` took from the clients' rows by what is `known`."""

    def __init__(self, dataset: Dataset, known: Known) -> None:
        self.path, self._whole, self.known = dataset.path, dataset, known
        manifest, names = dataset.manifest, known.task["names"]
        hidden = [] if known.uses_server_rows else [*SERVER_POOLS]
        if (dataset.named_clients or manifest.get("group")) and not known.needs_test_split:
            hidden.append("global_test")  # the same clients or people may be in the test split
        changes = {
            "features": known.features,
            "task": known.task,
            "classes": names,
            "pools": dataset.pools | {name: {"examples": 0, "parts": []} for name in hidden},
            "server_rows_from_clients": dataset.server_rows_from_clients * known.uses_server_rows,
            "noisy_statistics": known.account.statistics,  # for the sites' own accounts
        }
        self._describe(manifest | changes)
        is_whole = names == dataset.classes or not dataset.task.outputs_may_differ
        self._outputs = None if is_whole else np.isin(dataset.classes, names)

    @functools.cached_property
    def clients(self) -> list[dict[str, Any]]:
        if self._outputs is None or not self.task.has_classes:
            return self._whole.clients
        return [
            {**client, "shares": {name: len(self.read(n, share=name).rows) for name in SHARES}}
            for n, client in enumerate(self._whole.clients)
        ]

    def label_counts(self) -> np.ndarray:
        """Returns the noisy counts, or else those of the server's rows."""
        return self._label_counts

    def numbers(self, *roles: str) -> list[int]:
        """Treats an anchor that was picked for its labels like any other training client."""
        options = self.manifest["options"]
        by_labels = Scheme.parse(options["scheme"] or "iid").kind == "labels"
        generated = options["scheme"] or options["clients"]
        if by_labels or (generated and options["domains"]):  # these make anchors before dealing
            return self._whole.numbers(*roles)
        others = [role for role in roles if role != "anchor"]
        return self._whole.numbers(*others, *["anchor"] * ("train" in roles))

    def _examples(self, table: pa.Table, share: str) -> Examples:
        """Leaves out the labels that the run does not list, or the rows of such classes."""
        examples, listed = super()._examples(table, share), self._outputs
        if listed is None:
            return examples
        if examples.labels.ndim == 2:
            return examples._replace(labels=examples.labels[:, listed])
        numbers = np.cumsum(listed, dtype=np.int32) - 1
        if self.task.has_masks:  # such pixels count as not labelled
            numbers = np.append(np.where(listed, numbers, -1), np.int32(-1))
            return examples._replace(labels=numbers[examples.labels])
        kept = listed[examples.labels]
        inputs = {name: cells[kept] for name, cells in examples.inputs.items()}
        labels = numbers[examples.labels[kept]]
        return Examples(inputs, labels, examples.rows[kept], examples.people[kept])

    @functools.cached_property
    def _label_counts(self) -> np.ndarray:
        if not self.task.has_classes:
            return np.ones(len(self.strata), int)  # strata are not stored row by row
        if (noisy := self.known.account.label_counts) is not None:
            return np.array(noisy)
        labels = [self.read(part).labels for part in self.pools["pretrain"]["parts"]]
        return np.bincount(np.concatenate([np.zeros(0, int), *labels]), minlength=len(self.classes))
