"""Sorts clients into kinds that see the same labels differently.

An embedding mostly tells the class, so plain clustering would group clients by their labels, where
routing can't pay. Here a kind is a linear map from a client's label mix to its mean embedding, and
each client goes to the kind that predicts it best: a mixture of regressions.
"""

import numpy as np
from sklearn.cluster import KMeans

MIN_CLIENTS_PER_CLUSTER = 4
_MAX_CLUSTERS = 16
_MIN_SILHOUETTE = 0.25  # the usual bar for any structure at all
_MAX_UNEXPLAINED, _TOLERANCE = 0.85, 1.15  # times the error of one kind, and of the best number
_STARTS, _MAX_STEPS = 30, 30
_EMBEDDING_AXES, _MIX_AXES = 30, 16
_RIDGE = 0.02


def find_clusters(
    embeddings: np.ndarray, mixes: np.ndarray, count: int, seed: int, starts: int = _STARTS
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each client's kind, and how badly each kind predicts it, [clients, kinds]."""
    axes, sizes, _ = np.linalg.svd(mixes, full_matrices=False)
    inputs = np.column_stack([(axes * sizes)[:, :_MIX_AXES], np.ones(len(mixes))])
    # What one map for all leaves unexplained, with its strongest axes toned down.
    left = embeddings - inputs @ (_inverse(inputs) @ (inputs.T @ embeddings))
    axes, sizes, _ = np.linalg.svd(left, full_matrices=False)
    points = (axes * np.sqrt(sizes))[:, :_EMBEDDING_AXES]

    random = np.random.RandomState(seed)
    first = (KMeans(count, n_init=1, random_state=random).fit(points) for _ in range(starts))
    found = (_refined(points, inputs, start.labels_, count) for start in first)
    return min(found, key=lambda one: one[1].min(axis=1).sum())


def count_clusters(embeddings: np.ndarray, mixes: np.ndarray, seed: int) -> int:
    """Returns the fewest kinds that explain the clients nearly as well as any number does, or 1
    if no clustering is distinct."""
    clients, left = len(mixes), {}
    whole = find_clusters(embeddings, mixes, 1, seed, 1)[1].mean()
    most = min(
        _MAX_CLUSTERS, clients // MIN_CLIENTS_PER_CLUSTER, len(np.unique(embeddings, axis=0))
    )
    for count in range(2, most + 1):
        kinds, errors = find_clusters(embeddings, mixes, count, seed, _STARTS // 3)
        is_own = kinds[:, None] == np.arange(count)
        own, other = np.sqrt(errors[is_own]), np.sqrt(np.where(is_own, np.inf, errors).min(axis=1))
        silhouette = np.mean((other - own) / np.maximum(own, other).clip(1e-12))
        if silhouette > _MIN_SILHOUETTE and is_own.sum(axis=0).min() > 1:
            left[count] = np.mean(own**2)
    good = min(_MAX_UNEXPLAINED * whole, _TOLERANCE * min(left.values(), default=0))
    return min((count for count, error in left.items() if error <= good), default=1)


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
