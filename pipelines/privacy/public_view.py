"""A view of a dataset that tells a private run nothing about the clients' rows."""

import functools

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError
from pipelines.data.dataset import Dataset
from pipelines.data.options import Scheme
from pipelines.data.schema import statistics

_FITTED = ("number", "category")  # images and text are encoded without looking at any row


class PublicDatasetView(Dataset):
    """Replaces every statistic that `partition` took from the clients' rows by the server's."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset.path)
        parts, task = self.pools["pretrain"]["parts"], self.task
        has_fitted = any(feature["type"] in _FITTED for feature in self.features)
        if not has_fitted and not task.target_columns:
            return
        if not parts:
            raise InputError(
                "A private run fits its preprocessing on the server's rows, and this dataset has "
                "none. Pass --server_data FILE to `partition`, or to `train` with real sites."
            )
        inputs, labels, _ = self.read(*parts)
        rows = pa.table(inputs) if has_fitted else None
        settings = task.fit(task.target_columns, labels) if task.target_columns else task.settings
        self.features = [
            statistics.fitted(feature, [statistics.measure(rows, feature)])
            if feature["type"] in _FITTED
            else feature
            for feature in self.features
        ]
        self.manifest = {**self.manifest, "features": self.features, "task": settings}

    def label_counts(self) -> np.ndarray:
        """Counts labels in the server's rows only."""
        return self._server_counts

    def numbers(self, *roles: str) -> list[int]:
        """Treats an anchor that was picked for its labels like any other training client."""
        if self._has_made_anchors:
            return super().numbers(*roles)
        others = [role for role in roles if role != "anchor"]
        return super().numbers(*others, *["anchor"] * ("train" in roles))

    @functools.cached_property
    def _server_counts(self) -> np.ndarray:
        if not self.task.has_classes:
            return np.ones(len(self.strata), int)  # strata are not stored row by row
        labels = [self.read(part).labels for part in self.pools["pretrain"]["parts"]]
        return np.bincount(np.concatenate([np.zeros(0, int), *labels]), minlength=len(self.classes))

    @property
    def _has_made_anchors(self) -> bool:
        """Says whether the scheme made the anchors before any row was dealt, as some do."""
        options = self.manifest["options"]
        by_labels = Scheme.parse(options["scheme"] or "iid").kind == "labels"
        generated = options["scheme"] or options["clients"]
        return bool(by_labels or (generated and options["domains"]))
