"""Adam in NumPy, as TFF defines it."""

import numpy as np

from support import models


def adam(loss, weights, steps, rate):
    """Returns a list of arrays after some steps on `loss`."""
    first, second = [0] * len(weights), [0] * len(weights)
    for step in range(1, steps + 1):
        slopes = models.gradient(loss, weights)
        first = [0.9 * m + 0.1 * g for m, g in zip(first, slopes, strict=True)]
        second = [0.999 * v + 0.001 * g**2 for v, g in zip(second, slopes, strict=True)]
        size = rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        moments = zip(weights, first, second, strict=True)
        weights = [w - size * m / (np.sqrt(v) + 1e-7) for w, m, v in moments]
    return weights
