"""Anchors without hand-picking: clients are clustered by what each reports of itself."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError, check_choice
from tff_algos.analytics.queries import map_clients
from tff_algos.core.types import Client
from tff_algos.methods.ddome.clustering import find_clusters
from tff_algos.runtime import ClientHandle


class ClientSummary(NamedTuple):
    embedding: Any  # the mean of its rows'
    label_counts: Any


def summarize_clients(
    clients: Sequence[ClientHandle], member: tff.Type, classes: int
) -> list[ClientSummary]:
    """Asks each client, whose value has the type `member`, for its summary."""

    @tff.tensorflow.computation((), member)
    def summarize(_: tuple[()], client: Client) -> ClientSummary:
        y = client["y"]  # without classes, all rows count as one label
        labels = tf.one_hot(y, classes) if y.shape.rank == 1 else tf.ones([tf.shape(y)[0], 1])
        counts = tf.reduce_sum(labels, axis=0)
        return ClientSummary(tf.reduce_mean(client["embedding"], axis=0), counts)

    return map_clients(summarize, (), clients)


def by_clustering(
    reports: Sequence[ClientSummary], experts: int, most: int, seed: int
) -> list[list[int]]:
    """For each expert, the positions of its anchors among `reports`."""
    counts = np.array([one.label_counts for one in reports], np.float64)
    mixes = counts / counts.sum(axis=1, keepdims=True)
    embeddings = np.array([one.embedding for one in reports], np.float64)
    kinds, errors = find_clusters(embeddings, mixes, experts, seed)
    groups = []
    for kind in range(experts):
        members = np.flatnonzero(kinds == kind)
        # The typical two thirds, by how much better their own kind explains them than any other.
        others = np.delete(errors[members], kind, axis=1).min(axis=1, initial=1e30)
        ranked = members[np.argsort(errors[members, kind] / (others + 1e-12), kind="stable")]
        # And for each label the most typical client that has it.
        needed = (counts[ranked] > 0).argmax(axis=0) if len(ranked) else []
        typical = np.union1d(np.arange((2 * len(ranked) + 2) // 3), needed).astype(int)
        groups.append(_covering(ranked[typical], counts, most))
    return groups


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
        [
            numbers[check_choice("training client in --anchors:", one.strip(), numbers)]
            for one in group
        ]
        for group in groups
    ]
    if len({number for group in found for number in group}) < sum(map(len, found)):
        raise InputError("--anchors names a client twice. An anchor is tied to one expert.")
    return found
