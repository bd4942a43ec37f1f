"""Draws ROC and reliability curves from histograms of probabilities, without TensorFlow."""

import numpy as np

# Bins are even in the log odds, so that a rare class's small probabilities stay apart.
EDGES = 1 / (1 + np.exp(-np.linspace(-8, 8, 161)))  # bin i holds EDGES[i - 1] <= p < EDGES[i]
TEMPERATURES = 2 ** np.linspace(-3, 3, 49)


def at_or_above(histogram: np.ndarray) -> np.ndarray:
    """Counts the negatives and the positives that each of `EDGES` would call positive."""
    return np.cumsum(histogram[:, ::-1], axis=1)[:, ::-1][:, 1:]


def roc(histogram: np.ndarray) -> np.ndarray:
    """Returns the false and the true positive rates, from 1 down to 0."""
    rates = at_or_above(histogram) / histogram.sum(axis=1, keepdims=True)
    return np.hstack([np.ones([2, 1]), rates, np.zeros([2, 1])])


def reliability(histogram: np.ndarray, groups: int = 10) -> np.ndarray:
    """Returns the mean probability and the share of positives, in groups of about equal size."""
    rows = histogram.sum(axis=0)
    centres = (np.append(0, EDGES) + np.append(EDGES, 1)) / 2
    group = ((np.cumsum(rows) - rows / 2) / rows.sum() * groups).astype(int)
    sums = np.array(
        [np.bincount(group, weights) for weights in (rows * centres, histogram[1], rows)]
    )
    sums = sums[:, sums[2] > 0]
    return sums[:2] / sums[2]
