"""Anchors without hand-picking: clients are clustered by what each reports of itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from sklearn.cluster import KMeans

from keras_models.options import InputError, choose
from tff_algos import rounds


class SelfReport(NamedTuple):
    embedding: Any  # the mean of its rows'
    label_counts: Any


def collect_reports(
    clients: Sequence[Callable[[], Any]], width: int, classes: int
) -> list[SelfReport]:
    """Each client loads as `(embeddings, labels)`. The server sees every report on its own."""
    spec = (tf.TensorSpec([None, width]), tf.TensorSpec([None], tf.int32))

    @tff.tensorflow.computation(*spec)
    def report(embeddings: tf.Tensor, labels: tf.Tensor) -> SelfReport:
        counts = tf.reduce_sum(tf.one_hot(labels, classes), axis=0)
        return SelfReport(tf.reduce_mean(embeddings, axis=0), counts)

    gather = tff.federated_computation(
        lambda rows: tff.federated_map(report, rows), rounds.at_clients(spec)
    )
    return gather(list(clients))


def by_clustering(
    reports: Sequence[SelfReport], experts: int, most: int, seed: int
) -> list[list[int]]:
    """For each expert, the positions of its anchors among `reports`."""
    counts = np.array([one.label_counts for one in reports], np.float64)
    mixes = counts / counts.sum(axis=1, keepdims=True)
    points = _unexplained(np.array([one.embedding for one in reports], np.float64), mixes)
    found = KMeans(experts, n_init=30, random_state=seed).fit(points)
    distances = found.transform(points)
    groups = []
    for cluster in range(experts):
        members = np.flatnonzero(found.labels_ == cluster)
        # The typical two thirds, by how much nearer each is to its own centre than to any other.
        others = np.delete(distances[members], cluster, axis=1).min(axis=1, initial=1e30)
        ranked = members[np.argsort(distances[members, cluster] / (others + 1e-12), kind="stable")]
        groups.append(_covering(ranked[: (2 * len(ranked) + 2) // 3], counts, most))
    return groups


def _unexplained(embeddings: np.ndarray, mixes: np.ndarray) -> np.ndarray:
    """What is left of mean embeddings when label mixes have explained all they can. An embedding
    mostly tells the class, so clients would else cluster by labels, where routing can't pay."""
    ridge = mixes.T @ mixes + 1e-3 * len(mixes) / mixes.shape[1] ** 2 * np.eye(mixes.shape[1])
    return embeddings - mixes @ np.linalg.solve(ridge, mixes.T @ embeddings)


def _covering(candidates: np.ndarray, counts: np.ndarray, most: int) -> list[int]:
    """Greedily, those that together hold the most labels, the most evenly."""
    chosen: list[int] = []
    for _ in range(min(most, len(candidates))):
        left = [int(one) for one in candidates if one not in chosen]
        held = counts[chosen].sum(axis=0) + counts[left]
        chosen.append(left[int(np.log1p(held).sum(axis=1).argmax())])
    return chosen


def by_name(names: Sequence[str], ids: Mapping[int, str]) -> list[list[int]]:
    """For each expert, the numbers of its anchors."""
    numbers = {name: number for number, name in ids.items()}
    groups = [[name] if name in numbers else name.split("+") for name in names]
    found = [
        [numbers[choose("training client in --anchors:", one.strip(), numbers)] for one in group]
        for group in groups
    ]
    if len({number for group in found for number in group}) < sum(map(len, found)):
        raise InputError("--anchors names a client twice. An anchor is tied to one expert.")
    return found
