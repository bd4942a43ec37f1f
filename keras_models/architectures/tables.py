"""The first layers of the `table` network, which encode each column before the dense layers.

Trees beat plain networks on tables partly because a split treats each range of a column apart.
Piecewise-linear encoding (Gorishniy et al. 2022) gives a network the same freedom. The columns
arrive standardised, so the pieces are fixed, and no client has to tell its quantiles.
"""

import statistics
from typing import Any

import keras
import numpy as np

NOISE, DROPOUT = 0.25, 0.3  # the noise is in standard deviations of a column
_SPREAD = 1.3  # the pieces are equally likely under a normal distribution of this deviation


def encoded_columns(x: Any, values: int) -> Any:
    """Turns each of the columns in `x` into that many `values`, which stay next to each other.

    The first is the column with its tails drawn in. Each other one rises over one piece.
    """
    x = keras.layers.GaussianNoise(NOISE)(x)
    drawn_in = keras.ops.arcsinh(2 * x) / _SPREAD
    if not (pieces := values - 1):
        return drawn_in
    normal = statistics.NormalDist(sigma=_SPREAD)
    edges = np.array([normal.inv_cdf(n / (pieces + 2)) for n in range(1, pieces + 2)], np.float32)
    height = pieces**-0.5  # so that all pieces together weigh as much as the first value
    slopes = 2 * height / np.diff(edges)
    lines = keras.layers.Rescaling(slopes.tolist(), (-height - slopes * edges[:-1]).tolist())
    copies = keras.ops.tile(keras.ops.expand_dims(x, 2), [1, 1, pieces])
    ramps = keras.ops.clip(lines(copies), -height, height)
    together = keras.layers.Concatenate()([keras.ops.expand_dims(drawn_in, 2), ramps])
    return keras.layers.Flatten()(together)
