import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn import metrics

from keras_models.tasks import histogram, ranking


def site(random, rows, spread):
    outcomes = (random.random(rows) < 0.35).astype(int)
    logits = random.laplace(size=rows) + 2 * (outcomes - 0.5) + random.normal(0, 0.3)
    return outcomes, expit(spread * logits).astype(np.float32)


def by_scikit_learn(y, p):
    average_precision = metrics.average_precision_score
    return [metrics.roc_auc_score(y, p), average_precision(1 - y, -p), average_precision(y, p)]


def test_exact_areas_are_scikit_learns_also_with_ties(random):
    y, p = site(random, 200, 1)
    for scores in (p, p.round(1)):
        np.testing.assert_allclose(ranking.exact_areas(y, scores), by_scikit_learn(y, scores))
    assert np.isnan(ranking.exact_areas(np.ones(5), p[:5])).all()


@pytest.mark.parametrize("spread", [0.05, 1, 2])  # a weak, a calibrated and a too sure model
def test_corrected_areas_are_within_0_005_of_those_of_the_pooled_rows(random, spread):
    sites = [site(random, rows, spread) for rows in (120, 200, 350)]
    own = [ranking.blurred(y, p, np.arange(len(y))) for y, p in sites]
    total = sum(own)
    gains = [ranking.correction(total, part, *rows) for part, rows in zip(own, sites, strict=True)]
    y, p = map(np.concatenate, zip(*sites, strict=True))
    np.testing.assert_allclose(ranking.areas(total) + sum(gains), by_scikit_learn(y, p), atol=0.005)
    exact = [[np.sum(p[y == c] >= edge) for edge in histogram.EDGES] for c in (0, 1)]
    if spread >= 1:  # the curves are off by a few rows
        np.testing.assert_allclose(histogram.at_or_above(ranking.coarsened(total)), exact, atol=6)


def test_the_correction_makes_a_single_sites_areas_exact(random):
    y, p = site(random, 40, 1)
    own = ranking.blurred(y, p, np.arange(40))
    assert not np.allclose(ranking.areas(own), by_scikit_learn(y, p), atol=0.005)
    corrected = ranking.areas(own) + ranking.correction(own, own, y, p)
    np.testing.assert_allclose(corrected, by_scikit_learn(y, p), atol=1e-6)


def test_a_histogram_tells_only_the_mean_of_each_five_people():
    logits, y = np.arange(17.0) / 4, np.zeros(17, int)
    moved = logits + np.r_[0.1, -0.05, -0.05, np.zeros(9), -0.1, 0, 0, 0, 0.1]
    first, second = (ranking.blurred(y, expit(z), np.arange(17)) for z in (logits, moved))
    np.testing.assert_allclose(first, second, atol=1e-9)
    assert not np.allclose(first, ranking.blurred(y, expit(logits * 1.1), np.arange(17)), atol=1e-4)


def test_one_persons_many_rows_count_once_in_a_runs_mean():
    people, logits = np.r_[np.zeros(50), 1, 2, 3, 4], np.r_[np.full(50, -3.0), 1, 1, 1, 1]
    counts = ranking.coarsened(ranking.blurred(np.ones(54, int), expit(logits), people))[1]
    middle = histogram.EDGES[np.searchsorted(np.cumsum(counts), 27)]
    assert counts.sum() == pytest.approx(54) and logit(middle) == pytest.approx(0.2, abs=0.11)
