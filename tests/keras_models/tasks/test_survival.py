import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from keras_models.tasks.base import RANKED
from keras_models.tasks.censoring import kaplan_meier
from keras_models.tasks.survival import Survival

TASK = Survival(4, {"step": 2.0, "hazard": 0.2})
ENDS = np.array([2.0, 4, 6, 8])


def scores_of(targets, logits):
    prediction = TASK.predict(tf.constant(logits, tf.float32))
    scores = TASK.scores(TASK.measure(tf.constant(targets, tf.float32), prediction))
    return tf.nest.map_structure(np.asarray, (scores, prediction))


def product_limit(times, endings, others, until):
    """At equal times, the `others` have left before the `endings` happen."""
    factors = [
        1 - np.sum(endings & (times == t)) / np.sum((times > t) | ((times == t) & ~others))
        for t in np.unique(times[endings & (times <= until)])
    ]
    return np.prod(factors)


@hypothesis.settings(max_examples=20)
@hypothesis.given(st.integers(0, 999), st.integers(8, 70))
def test_the_metrics_equal_a_count_of_all_pairs_and_a_weighted_sum_over_rows(seed, rows):
    random = np.random.default_rng(seed)
    times, events = random.integers(0, 8, rows).astype(float), random.random(rows) < 0.6
    times[:2], events[:2] = (1, 7), (True, False)
    logits = random.integers(3, size=(rows, 1)) + random.normal(size=4)  # with equal risks
    scores, prediction = scores_of(np.c_[times, events], logits)

    risk, is_later = prediction["risk"], times > times[:, None]
    comparable = events[:, None] & (is_later | ((times == times[:, None]) & ~events))
    concordance = (np.sign(risk[:, None] - risk)[comparable].mean() + 1) / 2
    assert scores["concordance"] == pytest.approx(concordance)

    def brier(end, survival):
        weights = [product_limit(times, ~events, events, min(time, end)) for time in times]
        errors = np.where(times > end, (1 - survival) ** 2, events * survival**2)
        return np.mean(np.divide(errors, weights, out=np.zeros(rows), where=errors > 0))

    by_time = [*map(brier, ENDS[:3], prediction["survival"].T)]
    assert scores["integrated_brier"] == pytest.approx(np.trapezoid(by_time) / 2, 1e-5)
    observed = [*(product_limit(times, events, events & False, end) for end in ENDS[:3]), np.nan]
    np.testing.assert_allclose(scores["observed_by_time"], observed, atol=6e-4)
    np.testing.assert_allclose(kaplan_meier(np.c_[times, events], ENDS), observed)


def test_both_losses_are_the_likelihood_of_hazards_that_are_constant_in_each_interval(random):
    targets, logits = np.float32([[3, 1], [3, 0], [11, 1], [0, 1]]), random.normal(size=(4, 4))
    a, b, c, d = 0.2 * np.exp(logits)
    exposed = [a[0] + a[1] / 2, b[0] + b[1] / 2, c[:3].sum() + 2.5 * c[3], 0]
    losses = TASK.default_loss(tf.constant(targets), tf.constant(logits, tf.float32))
    at_event = [logits[0, 1], 0, logits[2, 3], logits[3, 0]]
    np.testing.assert_allclose(losses, np.subtract(exposed, at_event), rtol=1e-5)

    ending = [np.exp(-a[0]) - np.exp(-a[:2].sum()), 1 - np.exp(-d[0])]
    nats = -np.log(ending).sum() + exposed[1] + c.sum()
    assert scores_of(targets, logits)[0]["log_loss"] == pytest.approx(nats / 4, 1e-5)


def test_without_rows_the_pairs_are_those_within_each_client():
    states = []
    for targets, risks in (([[1, 1], [5, 0], [6, 0]], [2, 1, 3]), ([[2, 1], [3, 0]], [9, 8])):
        prediction = TASK.predict(np.float32(risks)[:, None] * np.ones(4, np.float32))
        states.append(TASK.measure(tf.constant(targets, tf.float32), prediction))
    sums = {name: states[0][name] + states[1][name] for name in states[0] if name != RANKED}
    assert float(TASK.scores({**sums, RANKED: tf.zeros([0, 7])})["concordance"]) == 2 / 3


def test_a_site_shows_no_time_and_no_score_that_few_events_stand_behind():
    def withheld(event_times):
        targets = np.float32([[time, 1] for time in event_times] + [[9, 0]] * 10)
        return TASK.withheld(targets, np.arange(len(targets)))

    assert set(withheld([1, 1, 3, 3]).metrics) == set(TASK.metrics)
    many = withheld([1] * 5 + [3] + [5] * 4 + [7] * 5)
    assert (many.outputs.tolist(), many.metrics) == ([False, True, False, False], ())


def test_a_site_trains_on_no_time_that_fewer_than_five_people_have(random):
    targets, people = np.c_[random.exponential(5, 83), np.arange(83) < 23], np.arange(83)
    blurred = TASK.blurred(targets, people)
    assert np.unique(blurred, axis=0, return_counts=True)[1].min() >= 5
    np.testing.assert_allclose(blurred[:23].sum(axis=0), targets[:23].sum(axis=0))
    assert np.corrcoef(blurred[:, 0], targets[:, 0])[0, 1] > 0.9
