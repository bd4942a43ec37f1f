"""Measures how a dataset's clients differ in their labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipelines.data.dataset import ROLES

Client = dict[str, Any]


def mixes(clients: Sequence[Client]) -> np.ndarray:
    """Returns each client's share of each label, [clients, classes]."""
    counts = np.array([client["label_counts"] for client in clients])
    return counts / counts.sum(axis=1, keepdims=True)


def label_skew(clients: Sequence[Client]) -> float:
    """Returns the mean total variation distance from a client's label mix to the pooled one."""
    shares = mixes(clients)
    pooled = np.average(shares, axis=0, weights=[client["examples"] for client in clients])
    return float(np.abs(shares - pooled).sum(axis=1).mean() / 2)


def spread(clients: Sequence[Client], most: int) -> list[Client]:
    """Sorts the clients by role and commonest label, and picks up to `most` at even steps."""
    ordered = sorted(clients, key=lambda c: (ROLES.index(c["role"]), np.argmax(c["label_counts"])))
    return [
        ordered[index]
        for index in np.linspace(0, len(ordered) - 1, min(most, len(ordered)), dtype=int)
    ]
