"""Deals kinds of client into groups of equal size, so that similar kinds share a group."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from keras_models.experts.routing import CommonExpert
from tff_algos.methods.ddome.discriminant import fit_discriminant
from tff_algos.methods.ddome.queries import Moments

_STEPS = 10


def order_by_group(
    kinds: Sequence[Moments], common: CommonExpert, groups: int, seed: int
) -> np.ndarray:
    """Returns the kinds' numbers, group after group. Two kinds are similar if the discriminant
    gives them similar logits. This is k-means, with an assignment that fills each group equally."""
    affine = fit_discriminant(kinds, common)
    means = np.stack([(kind.sums / kind.rows - common.mean) / common.scale for kind in kinds])
    points, size = means @ affine[:-1], len(kinds) // groups
    centres = KMeans(groups, n_init=10, random_state=seed).fit(points).cluster_centers_
    for _ in range(_STEPS):
        _, order = linear_sum_assignment(cdist(centres.repeat(size, 0), points, "sqeuclidean"))
        centres = points[order].reshape(groups, size, -1).mean(axis=1)
    return order


def fit_two_levels(
    kinds: Sequence[Moments], common: CommonExpert, groups: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the discriminant of the groups, and that of each group's own kinds."""
    size = len(kinds) // groups
    members = [kinds[start : start + size] for start in range(0, len(kinds), size)]
    merged = [Moments._make(map(sum, zip(*own, strict=True))) for own in members]
    within = [fit_discriminant(own, common) for own in members]
    return fit_discriminant(merged, common), np.stack(within)
