"""Areas under the ROC and precision-recall curves of all sites' rows, none of which may be shown.

A plain histogram has bins of one person, whose class anyone could look up who has that person's
row and the model. So a site blurs its histogram: it tells only the mean score of each run of five
people. Given the sum of those, each site then works out how the areas would change if its own rows
were exact. The sum of these changes corrects the areas, up to what two sites' blurs do together.

A histogram is [2, bins]: the negatives and the positives, from the lowest score to the highest.
"""

from collections.abc import Sequence

import numpy as np

from keras_models.base.lazy import special
from keras_models.base.screening import runs_of_people
from keras_models.tasks.histogram import EDGES

BINS = 4096
_MAX_LOGIT = 30
# The logits between the bins. They are closest around one half, where a weak model has all rows.
_CUTS = np.sinh(np.linspace(-1, 1, BINS + 1) * np.arcsinh(_MAX_LOGIT))[1:-1]
_YES = {"1", "y", "yes", "true", "pos", "positive"}
_FAR = 8  # standard deviations, beyond which a bell curve has nothing


def positive_class(names: Sequence[str], counts: Sequence[float]) -> int:
    """Returns the place of the class that is called yes or 1, or else of the rarer of the two."""
    yes = [place for place, name in enumerate(names) if name.lower() in _YES]
    return yes[0] if len(yes) == 1 else int(counts[1] <= counts[0])


def areas(histogram: np.ndarray) -> np.ndarray:
    """Returns the AUC, and the average precision of the negative and of the positive class."""
    negatives, positives = histogram
    with np.errstate(invalid="ignore"):  # without one of the classes, all three are NaN
        below = np.cumsum(negatives) - negatives / 2
        auc = positives @ below / (positives.sum() * negatives.sum())
    if np.isnan(auc):
        return np.full(3, np.nan)
    return np.array([auc, _average_precision(*histogram), _average_precision(*np.flip(histogram))])


def _average_precision(hits: np.ndarray, misses: np.ndarray) -> float:
    """Takes the counts in the order in which a class is predicted, as its threshold falls."""
    precision = np.cumsum(hits) / np.maximum(np.cumsum(hits + misses), 1e-12)
    return float(hits @ precision / hits.sum())


def exact_areas(outcomes: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Returns `areas` of rows that are at hand."""
    values, bins = np.unique(probabilities, return_inverse=True)
    return areas(_counted(outcomes, bins, len(values)))


def blurred(outcomes: np.ndarray, probabilities: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Returns a site's histogram. Each outcome must have five people, or none."""
    logits, histogram = _logits(probabilities), np.zeros([2, BINS])
    for outcome in np.unique(outcomes):
        below = _share_below(logits[outcomes == outcome], people[outcomes == outcome])
        histogram[outcome] = np.sum(outcomes == outcome) * np.diff(below, prepend=0, append=1)
    return histogram


def correction(
    total: np.ndarray, own: np.ndarray, outcomes: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Returns what the `areas` of `total` gain if these rows replace their blurred `own` part."""
    bins = np.searchsorted(_CUTS, _logits(probabilities))
    sharpened = np.maximum(total - own, 0) + _counted(outcomes, bins, BINS)
    return np.nan_to_num(areas(sharpened) - areas(total))


def coarsened(histogram: np.ndarray) -> np.ndarray:
    """Converts a histogram to the bins of `histogram.EDGES`."""
    below = [np.interp(_logits(EDGES), _CUTS, np.cumsum(row)[:-1]) for row in histogram]
    return np.maximum(np.diff(below, prepend=0, append=histogram.sum(axis=1, keepdims=True)), 0)


def _logits(probabilities: np.ndarray) -> np.ndarray:
    logits = special.logit(np.nan_to_num(probabilities.astype(np.float64), nan=0.5))
    return np.clip(logits, -_MAX_LOGIT, _MAX_LOGIT)


def _share_below(logits: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Estimates the share of the rows below each cut, by bending a bell curve through the runs."""
    means, sizes = runs_of_people(logits, people)
    if len(means) == 1:  # then its spread is told too, to within a factor of two
        return special.ndtr((_CUTS - means[0]) / 2 ** np.round(np.log2(logits.std() + 1e-6)))
    shares = np.append(0, np.cumsum(sizes)) / sizes.sum()
    density = np.exp(-(special.ndtri(shares) ** 2) / 2) / np.sqrt(2 * np.pi)
    usual = -np.diff(density) / np.diff(shares)  # each run's mean under a standard normal
    inner = min(2, len(means) - 1)
    low, high = (
        means[end] + (far - usual[end]) * (means[end] - means[near]) / (usual[end] - usual[near])
        for end, near, far in ((0, inner, -_FAR), (-1, -1 - inner, _FAR))
    )
    return special.ndtr(np.interp(_CUTS, [low, *means, high], [-_FAR, *usual, _FAR]))


def _counted(outcomes: np.ndarray, bins: np.ndarray, width: int) -> np.ndarray:
    cells = outcomes.astype(int) * width + bins
    return np.bincount(cells, minlength=2 * width).reshape(2, width).astype(float)
