"""Anchors without hand-picking: clients are clustered by what each reports of itself."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_models.base.errors import InputError, check_choice
from tff_algos.methods.ddome.clustering import count_clusters, find_clusters
from tff_algos.methods.ddome.queries import ClientSummary


class Kind(NamedTuple):
    clients: list[int]  # by number
    anchors: list[int]


def by_clustering(
    summaries: Mapping[int, ClientSummary], experts: int | None, most: int, seed: int
) -> list[Kind]:
    """Sorts the clients into a kind for each expert. Without `experts` it finds how many kinds of
    client there are, and returns nothing if there is one."""
    numbers, reports = list(summaries), summaries.values()
    counts = np.array([one.label_counts for one in reports], np.float64)
    mixes = counts / counts.sum(axis=1, keepdims=True)
    embeddings = np.array([one.embedding for one in reports], np.float64)
    if not experts:
        experts = count_clusters(embeddings, mixes, seed)
        if experts == 1:
            return []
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
        chosen = _covering(ranked[typical], counts, most)
        groups.append(Kind([numbers[at] for at in members], [numbers[at] for at in chosen]))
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
