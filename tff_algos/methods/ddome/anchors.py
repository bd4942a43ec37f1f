"""Chooses each expert's anchors: by name, from the dataset, or by clustering the clients.

An embedding mostly reveals the class, so plain clustering would group clients by their labels, and
routing gains nothing from that. Here a cluster is a linear regression from a client's label mix to
its mean embedding, and each client joins the cluster that predicts it best. This is a mixture of
regressions, and it finds kinds of client that see the same labels differently.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans

from keras_models.base.errors import InputError, check_choice
from tff_algos.methods.ddome.options import AUTO, CLUSTER, DATASET
from tff_algos.methods.ddome.queries import ClientSummary, Survey

MIN_CLIENTS_PER_CLUSTER = 4
_MAX_CLUSTERS = 16
_MIN_SILHOUETTE = 0.25  # the usual threshold for any structure at all
_MAX_UNEXPLAINED = 0.85  # times the error of a single cluster
_TOLERANCE = 1.15  # times the error of the best number of clusters
_STARTS, _MAX_STEPS = 30, 30
_EMBEDDING_AXES, _MIX_AXES = 30, 16
_RIDGE = 0.02


class Kind(NamedTuple):
    """Similar clients, by their numbers, and those of them that are tied to their expert."""

    clients: list[int]
    anchors: list[int]


def find_kinds(survey: Survey, count: int | None) -> list[Kind]:
    """Returns the kinds of client as `--anchors` asks. `count` is the number of clusters."""
    options, population = survey.options, survey.setting.population
    if uses_dataset_anchors(survey):
        return [Kind([number], [number]) for number in population.anchors]
    if options.anchors in (AUTO, CLUSTER):
        return cluster_clients(survey, count)
    return [Kind(numbers, numbers) for numbers in by_name(options.anchors, population.ids)]


def uses_dataset_anchors(survey: Survey) -> bool:
    """With `auto`, they are used if clients must stay hidden, or if there is one a domain."""
    options, setting = survey.options, survey.setting
    if options.anchors != AUTO:
        return options.anchors == DATASET
    one_a_domain = setting.population.domains and setting.population.anchors and not options.experts
    return bool(setting.training.aggregation.hides_clients or one_a_domain)


def by_name(names: Sequence[str], ids: Mapping[int, str]) -> list[list[int]]:
    """Returns the numbers of each expert's anchors, given the entries of `--anchors`."""
    numbers = {name: number for number, name in ids.items()}

    def number_of(name: str) -> int:
        return numbers[check_choice("training client in --anchors:", name.strip(), numbers)]

    anchors = [[*map(number_of, [name] if name in numbers else name.split("+"))] for name in names]
    if len(set().union(*anchors)) < sum(map(len, anchors)):
        raise InputError("--anchors names a client twice. An anchor is tied to one expert.")
    return anchors


def cluster_clients(survey: Survey, count: int | None) -> list[Kind]:
    """Asks the clients for their summaries, and clusters them."""
    max_anchors, seed = survey.options.anchors_per_expert, survey.setting.training.seed
    return by_clustering(survey.summaries, count, max_anchors, seed)


def by_clustering(
    summaries: Mapping[int, ClientSummary], count: int | None, max_anchors: int, seed: int
) -> list[Kind]:
    """Sorts the clients into `count` kinds, or by default into as many as are distinct."""
    numbers = np.array([*summaries])
    embeddings, labels = (np.array(rows, float) for rows in zip(*summaries.values(), strict=True))
    mixes = labels / labels.sum(axis=1, keepdims=True)
    count = count or _count_clusters(embeddings, mixes, seed)
    clusters, errors = _find_clusters(embeddings, mixes, count, seed, _STARTS)
    kinds = []
    for cluster in range(count):
        members = np.flatnonzero(clusters == cluster)
        # A member is typical if its cluster explains it much better than any other does.
        others = np.delete(errors[members], cluster, axis=1).min(axis=1, initial=1e30)
        ranked = members[np.argsort(errors[members, cluster] / (others + 1e-12), kind="stable")]
        # Candidates are the most typical two thirds, and the most typical holder of each label.
        holders = (labels[ranked] > 0).argmax(axis=0) if len(ranked) else []
        typical = np.union1d(np.arange((2 * len(ranked) + 2) // 3), holders).astype(int)
        anchors = _covering(ranked[typical], labels, max_anchors)
        kinds.append(Kind(numbers[members].tolist(), numbers[anchors].tolist()))
    return kinds


def _covering(candidates: np.ndarray, labels: np.ndarray, max_anchors: int) -> list[int]:
    """Greedily picks anchors that cover the labels evenly."""
    chosen: list[int] = []
    for _ in range(min(max_anchors, len(candidates))):
        remaining = [int(candidate) for candidate in candidates if candidate not in chosen]
        held = labels[chosen].sum(axis=0) + labels[remaining]
        chosen.append(remaining[int(np.log1p(held).sum(axis=1).argmax())])
    return chosen


def _count_clusters(embeddings: np.ndarray, mixes: np.ndarray, seed: int) -> int:
    """Returns the fewest distinct clusters that explain the clients nearly as well as any do."""
    error_by_count, distinct = {}, len(np.unique(embeddings, axis=0))
    for count in range(2, min(_MAX_CLUSTERS, len(mixes) // MIN_CLIENTS_PER_CLUSTER, distinct) + 1):
        clusters, errors = _find_clusters(embeddings, mixes, count, seed, _STARTS // 3)
        is_member = clusters[:, None] == np.arange(count)
        inside = np.sqrt(errors[is_member])
        outside = np.sqrt(np.where(is_member, np.inf, errors).min(axis=1))
        silhouette = np.mean((outside - inside) / np.maximum(inside, outside).clip(1e-12))
        if silhouette > _MIN_SILHOUETTE and is_member.sum(axis=0).min() > 1:
            error_by_count[count] = np.mean(inside**2)
    single = _find_clusters(embeddings, mixes, 1, seed, 1)[1].mean()
    limit = min(_MAX_UNEXPLAINED * single, _TOLERANCE * min(error_by_count.values(), default=0))
    return min((count for count, error in error_by_count.items() if error <= limit), default=1)


def _find_clusters(
    embeddings: np.ndarray, mixes: np.ndarray, count: int, seed: int, starts: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each client's cluster, and its error under every cluster, [clients, count]."""
    axes, sizes, _ = np.linalg.svd(mixes, full_matrices=False)
    inputs = np.column_stack([(axes * sizes)[:, :_MIX_AXES], np.ones(len(mixes))])
    # The points are the residuals of one regression for all, with their strongest axes damped.
    residuals = embeddings - inputs @ (_ridge_inverse(inputs) @ (inputs.T @ embeddings))
    axes, sizes, _ = np.linalg.svd(residuals, full_matrices=False)
    points = (axes * np.sqrt(sizes))[:, :_EMBEDDING_AXES]
    random = np.random.RandomState(seed)

    def from_new_start() -> tuple[np.ndarray, np.ndarray]:
        clusters = KMeans(count, n_init=1, random_state=random).fit(points).labels_
        for _ in range(_MAX_STEPS):
            errors = np.column_stack([_errors(points, inputs, clusters == c) for c in range(count)])
            moved = errors.argmin(axis=1)
            if (moved == clusters).all() or len(set(moved)) < count:
                break
            clusters = moved
        return clusters, errors

    results = (from_new_start() for _ in range(starts if count > 1 else 1))
    return min(results, key=lambda result: result[1].min(axis=1).sum())


def _errors(points: np.ndarray, inputs: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Returns each client's squared error under a regression fitted to the cluster.

    A member's error is the leave-one-out error, so that it has no advantage over the others.
    """
    projection = inputs @ _ridge_inverse(inputs[members])
    squares = ((points - projection @ (inputs[members].T @ points[members])) ** 2).sum(axis=1)
    leverage = (projection * inputs).sum(axis=1) * members
    return squares / (1 - leverage) ** 2


def _ridge_inverse(inputs: np.ndarray) -> np.ndarray:
    return np.linalg.inv(inputs.T @ inputs + _RIDGE * np.eye(inputs.shape[1]))
