"""Finds the test rows of a dataset that an earlier run has trained on.

With the same seed and options, `partition` never makes any. Another seed, scheme or column does.
"""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from pipelines.data.dataset import PERSON, ROW, SHARE, SHARES, Dataset, labels_of
from pipelines.data.readers.source import LABEL, canonical
from pipelines.data.splitting import copies, keys
from pipelines.runs.carried import CarriedDataset
from pipelines.runs.run import Run

_SAMPLE_ROWS = 50_000
_MOSTLY_NEW = 0.1  # a held-out client with more of its rows seen is no new client
_log = logging.getLogger("fedweave")


def seen_rows(earlier: Run, dataset: Dataset) -> np.ndarray:
    """Returns the numbers of those rows, with the other rows of their people."""
    if not (before := earlier.dataset_if_there()):
        _log.warning(
            "The dataset of %s is gone. The test rows are new to it only if both datasets were "
            "partitioned with the same options.",
            earlier.path,
        )
        return np.zeros(0, int)
    hidden = before.seen_rows if isinstance(before, CarriedDataset) else np.zeros(0, int)
    before = before.stored if isinstance(before, CarriedDataset) else before
    if before.manifest["fingerprint"] == dataset.manifest["fingerprint"] or before.sites:
        return hidden
    inputs = _shared_inputs(before, dataset)
    trained = _Rows(before, {name: old for name, (old, _) in inputs.items()})
    for part, table in _tables(before):
        trained.add(part, table.filter(_trains(before, part, table) | np.isin(table[ROW], hidden)))
    scored = _Rows(dataset, {name: new for name, (_, new) in inputs.items()})
    for part, table in _tables(dataset):
        scored.add(part, table.filter(~_trains(dataset, part, table)))
    if not (inputs and trained.tables and scored.tables):
        return np.zeros(0, int)

    old, new = trained.table(), scored.table()
    both = pa.concat_tables([old, new])
    sample = pa.concat_tables([*trained.sample, *scored.sample])
    columns = dict(zip(sample.column_names, sample.columns, strict=True))
    are_copies = copies.are_copies(
        both["content"].to_numpy(), both["label"].to_numpy(), lambda: columns
    )
    is_equal, parts = np.isin(new["content"], old["content"]), new["part"].to_numpy()
    is_seen = is_equal & are_copies
    if before.named_clients and dataset.named_clients:
        ids = {before.clients[number]["id"] for number in before.numbers("anchor", "train")}
        for number in dataset.numbers("validation", "unseen"):
            if dataset.clients[number]["id"] in ids:
                is_own = parts == number
                is_seen |= is_own & (is_equal[is_own].mean() > _MOSTLY_NEW)
    people = new["person"].to_numpy()
    return new["row"].to_numpy()[np.isin(people, people[is_seen])]


def _shared_inputs(*datasets: Dataset) -> dict[str, tuple[str, str]]:
    """Names the inputs of the columns that both datasets store alike."""
    old, new = (
        {(canonical(f["column"]), f["type"], str(f.get("shape"))): f["input"] for f in d.features}
        for d in datasets
    )
    return {key[0]: (name, new[key]) for key, name in old.items() if key in new}


def _tables(dataset: Dataset) -> Iterator[tuple[int, pa.Table]]:
    pooled = (dataset.pools[name]["parts"] for name in ("pretrain", "public", "global_test"))
    for part in (*range(len(dataset.clients)), *(part for parts in pooled for part in parts)):
        yield from ((part, table) for table in dataset.row_groups(part))


def _trains(dataset: Dataset, part: int, table: pa.Table) -> np.ndarray:
    if part >= len(dataset.clients):
        return np.full(len(table), part not in dataset.pools["global_test"]["parts"])
    is_main = table[SHARE].to_numpy() == SHARES.index("main")
    return is_main & (dataset.clients[part]["role"] in ("anchor", "train"))


class _Rows:
    """Collects the keys of some rows of a dataset, and the features of the first."""

    def __init__(self, dataset: Dataset, inputs: dict[str, str]) -> None:
        self._dataset, self._inputs = dataset, inputs
        self.tables: list[pa.Table] = []
        self.sample: list[pa.Table] = []
        self._sampled = 0

    def add(self, part: int, rows: pa.Table) -> None:
        if not (len(rows) and self._inputs):
            return
        columns = {column: rows[name] for column, name in self._inputs.items()}
        found = {
            "content": keys.of_rows(columns),
            "label": self._label_keys(rows),
            "row": rows[ROW],
            "person": rows[PERSON if PERSON in rows.column_names else ROW],
            "part": np.full(len(rows), part),
        }
        self.tables.append(pa.table(found))
        if self._sampled < _SAMPLE_ROWS:
            self.sample.append(pa.table(columns))
            self._sampled += len(rows)

    def _label_keys(self, rows: pa.Table) -> np.ndarray:
        task = self._dataset.task
        if task.has_masks:
            return keys.of_cells(rows[LABEL])
        return keys.of_labels(task.target_names, labels_of(rows, self._dataset.features))

    def table(self) -> pa.Table:
        return pa.concat_tables(self.tables).combine_chunks()
