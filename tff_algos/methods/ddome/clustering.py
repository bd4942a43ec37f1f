"""Sorts clients into kinds that see the same labels differently.

An embedding mostly tells the class, so plain clustering would group clients by their labels, where
routing can't pay. Here a kind is a linear map from a client's label mix to its mean embedding, and
each client goes to the kind that predicts it best: a mixture of regressions.
"""

import numpy as np
from sklearn.cluster import KMeans

_STARTS, _MAX_STEPS = 30, 30
_EMBEDDING_AXES, _MIX_AXES = 30, 16
_RIDGE = 0.02


def find_clusters(
    embeddings: np.ndarray, mixes: np.ndarray, count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each client's kind, and how badly each kind predicts it, [clients, kinds]."""
    axes, sizes, _ = np.linalg.svd(mixes, full_matrices=False)
    inputs = np.column_stack([(axes * sizes)[:, :_MIX_AXES], np.ones(len(mixes))])
    # What one map for all leaves unexplained, with its strongest axes toned down.
    left = embeddings - inputs @ (_inverse(inputs) @ (inputs.T @ embeddings))
    axes, sizes, _ = np.linalg.svd(left, full_matrices=False)
    points = (axes * np.sqrt(sizes))[:, :_EMBEDDING_AXES]

    random = np.random.RandomState(seed)
    starts = (KMeans(count, n_init=1, random_state=random).fit(points) for _ in range(_STARTS))
    found = (_refined(points, inputs, start.labels_, count) for start in starts)
    return min(found, key=lambda one: one[1].min(axis=1).sum())


def _refined(
    points: np.ndarray, inputs: np.ndarray, kinds: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    for _ in range(_MAX_STEPS):
        errors = np.column_stack([_errors(points, inputs, kinds == kind) for kind in range(count)])
        moved = errors.argmin(axis=1)
        if (moved == kinds).all() or len(set(moved)) < count:
            break
        kinds = moved
    return kinds, errors


def _errors(points: np.ndarray, inputs: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Squared, under the members' map. A member's own is as if it had been left out of the fit."""
    weighing = inputs @ _inverse(inputs[members])
    squares = ((points - weighing @ (inputs[members].T @ points[members])) ** 2).sum(axis=1)
    leverage = (weighing * inputs).sum(axis=1) * members
    return squares / (1 - leverage) ** 2


def _inverse(inputs: np.ndarray) -> np.ndarray:
    return np.linalg.inv(inputs.T @ inputs + _RIDGE * np.eye(inputs.shape[1]))
