"""A first gate in closed form: linear discriminant analysis of the kinds of client.

Rounds teach a random gate slowly, since each client shows it only one expert.
"""

from collections.abc import Sequence

import numpy as np

from keras_models.core.structures import Tensors
from keras_models.experts.routing import CommonExpert
from tff_algos.methods.ddome.queries import Moments

_RIDGE = 0.01
# The share of the kinds' own spread that joins the covariance. Without it, one very distinct kind
# sets the scale, the others' logits nearly tie, and rounds then merge their experts.
_BETWEEN = 0.3
_LOGITS_PER_RANK = 2.0
_MAX_LOGIT = 6.0  # of a kind's mean embedding. Larger logits would make SGD on the gate unstable


def fit_discriminant(kinds: Sequence[Moments], common: CommonExpert) -> np.ndarray:
    """Returns the map from a standardised embedding to logits, [width + 1, kinds], with the bias
    last. The kinds count as equally likely."""
    rows = sum(kind.rows for kind in kinds)
    within = sum(kind.products - np.outer(kind.sums, kind.sums) / kind.rows for kind in kinds)
    within = within / rows / np.outer(common.scale, common.scale)
    means = np.stack([(kind.sums / kind.rows - common.mean) / common.scale for kind in kinds])
    width = means.shape[1]
    covariance = within + _BETWEEN * np.cov(means.T, bias=True)
    kernel = np.linalg.solve(covariance + (_RIDGE + width / rows) * np.eye(width), means.T)
    affine = np.vstack([kernel, -0.5 * np.diag(means @ kernel)])
    affine -= affine.mean(axis=1, keepdims=True)
    typical = np.diag(means @ affine[:-1] + affine[-1]).mean()
    return (affine * _MAX_LOGIT / max(typical, _MAX_LOGIT)).astype(np.float32)


def as_gate(affine: np.ndarray, gate: Tensors, size_ranks: Sequence[int] = (0,)) -> Tensors:
    """Writes the map into a gate's first hidden units. The others start without effect.

    With several `size_ranks`, each kind has an expert for each, and a higher rank is preferred.
    """
    kernel, bias, output = map(np.array, gate[:3])
    kinds = affine.shape[1]
    kernel[:, :kinds], bias[:kinds] = affine[:-1], affine[-1]
    output = np.eye(len(output), kinds, dtype=np.float32).repeat(len(size_ranks), axis=1)
    return kernel, bias, output, _LOGITS_PER_RANK * np.float32(np.tile(size_ranks, kinds))
