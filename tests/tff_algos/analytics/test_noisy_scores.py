import keras
import numpy as np
import pytest

from keras_models.core.network import Network
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel
from tff_algos.analytics.noisy_scores import build_noisy_score, score_from


def test_each_person_counts_once_and_each_client_adds_the_noise(random):
    network = Network(keras.Sequential([keras.Input([3]), keras.layers.Dense(2)]))
    predictor, weights = SingleModel(network, adapt=False), network.get_weights()
    parameters = Parameters(weights, {"label_mix": np.float32([0.5, 0.5])})
    x, y = np.float32(random.normal(size=(330, 3))), np.int32(random.integers(0, 2, 330))
    people = np.int32(np.r_[random.integers(0, 12, 30), np.full(300, 99)])
    is_right = network.model(x).numpy().argmax(axis=1) == y

    exact = build_noisy_score(predictor, noise=0.0, by_person=True)
    for end in (30, 330):  # without and with a person who has 300 rows
        figures = [is_right[people == person].mean() for person in np.unique(people[:end])]
        sums = exact(parameters, [((x[:end], y[:end]), people[:end])])["sums"]
        np.testing.assert_allclose(sums, [sum(figures), len(figures) - sum(figures)])
    assert score_from(predictor.task, sums) == pytest.approx(np.mean(figures))

    noisy = build_noisy_score(predictor, noise=5.0, by_person=True)
    nobody = [((x[:0], y[:0]), people[:0])] * 4
    draws = [noisy(parameters, nobody)["sums"] for _ in range(100)]
    assert np.std(draws) == pytest.approx(5 * 4**0.5, rel=0.25)
