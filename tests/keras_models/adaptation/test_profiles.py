import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax

from keras_models.adaptation import profiles
from keras_models.adaptation.profiles import Adaptation, Rows, Strengths
from keras_models.adaptation.statistics import ClientVariation
from support import models, styled

MEANS, VARIANCE = np.float32(styled.CENTERS), np.linspace(0.1, 1, 6, dtype=np.float32)
VARIATION = ClientVariation(None, None, MEANS, VARIANCE, np.float32(5))
POPULATION = np.float32([0.5, 0.3, 0.2])
STRONG = Strengths(temperature=2, label_mix=1, class_means=0.3, model=0.5, final_temperature=1.5)
X, Y = styled.client(0, shift=1, concentration=2, rows=60)
LOGITS = X @ MEANS.T


def adapted(strengths, order=slice(None)):
    rows = Rows(*map(tf.constant, (LOGITS[order], X[order], POPULATION)))
    strengths = Strengths._make(np.float32(strengths))
    profile = profiles.estimate_profile(Adaptation(VARIATION, strengths), rows)
    return profiles.adapted_logits(strengths, rows, profile).numpy()


def test_adapting_agrees_with_numpy():
    def evidence(mix, means, trust):
        weight = 1 - trust / 2
        distances = np.sum((X[:, None] - means) ** 2, axis=2)
        likelihood = weight * (LOGITS / 2 - np.log(POPULATION)) - trust * 0.3 * distances / 2
        return likelihood + np.log(mix)

    mix, means, trust = POPULATION, MEANS, 0
    for _ in range(6):
        shares = softmax(evidence(mix, means, trust), axis=1)
        mix = (shares.sum(0) * 59 / 60 + 5 * POPULATION) / (59 + 5)
        means = (shares.T @ X + MEANS / VARIANCE) / (shares.sum(0)[:, None] + 1 / VARIANCE)
        trust = 59 / (59 + 20)
    expected = softmax(evidence(mix, means, trust) / (1 + trust / 2), axis=1)
    models.assert_close(softmax(adapted(STRONG), axis=1), expected)


def test_with_no_strength_the_logits_are_the_models_bit_for_bit():
    np.testing.assert_array_equal(adapted(Strengths()), LOGITS)


def test_a_lone_row_is_only_calibrated():
    np.testing.assert_array_equal(adapted(STRONG, slice(1)), LOGITS[:1] / 2)


def test_shuffling_the_rows_only_reorders_the_answers(random):
    order = random.permutation(len(X))
    models.assert_close(adapted(STRONG, order), adapted(STRONG)[order], 1e-4)


@pytest.mark.parametrize("stated", [[0.1, 0.1, 0.8], [0.5, 0.5, 0]])
def test_predictions_come_near_a_stated_mix(stated):
    x, _ = styled.client(1, rows=600)
    rows = Rows(*map(tf.constant, (x @ MEANS.T, x, POPULATION)))
    adaptation = Adaptation(VARIATION, Strengths._make(np.float32(STRONG)))
    logits = profiles.logits_for_stated_mix(adaptation, rows, tf.constant(stated, tf.float32))
    np.testing.assert_allclose(softmax(1.5 * logits, axis=1).mean(0), stated, atol=0.04)
