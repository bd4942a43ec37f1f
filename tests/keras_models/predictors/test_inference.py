import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax

from keras_models.adaptation import profiles
from keras_models.core.network import Network
from keras_models.experts.routing import Routing
from keras_models.predictors.routed import RoutedExperts
from support import models

POPULATION = np.float32([0.6, 0.3, 0.1])


def routed(random, mix, adapt):
    networks = Network(models.tiny()), Network(models.tiny())
    predictor = RoutedExperts(*networks, Routing(experts=5, top_k=2, mix=mix), adapt=adapt)
    parameters = tf.nest.map_structure(
        lambda s: np.float32(random.normal(0, 0.5, s.shape)), predictor.parameter_spec
    )
    parameters.fixed["label_mix"] = POPULATION
    return predictor, parameters


def by_numpy(parameters, x, mix):
    common = parameters.fixed["common"]
    embedding = (models.hidden(common.weights.trainable, x) - common.mean) / common.scale
    gate = models.logits(parameters.model.gate, embedding)
    keys = np.argsort(-softmax(gate, axis=1).sum(0))[:2]
    shares = softmax(gate[:, keys], axis=1)
    best = shares.argmax(1)
    by_expert = np.stack(
        [models.logits([w[key] for w in parameters.model.experts.trainable], x) for key in keys], 1
    )
    return ((shares if mix else np.eye(2)[best])[..., None] * by_expert).sum(1), keys[best]


@pytest.mark.parametrize(("mix", "adapt"), [(False, False), (True, False), (True, True)])
def test_routing_agrees_with_numpy(mix, adapt, random):
    predictor, parameters = routed(random, mix=mix, adapt=adapt)
    x = models.rows(40, 0)[0]

    logits, best = by_numpy(parameters, x, mix)
    expected = softmax(logits + adapt * np.log(POPULATION), axis=1)
    prediction = tf.function(predictor.zero_shot)(parameters, x)
    assert len(set(best)) == 2
    models.assert_close(prediction, {"expert": best, "probabilities": expected}, 1e-4)

    logits, best = map(
        np.concatenate, zip(*(by_numpy(parameters, row[None], mix) for row in x), strict=True)
    )
    expected = softmax(logits + adapt * np.log(POPULATION), axis=1)
    prediction = tf.function(predictor.each_row)(parameters, x)
    assert len(set(best)) > 2
    models.assert_close(prediction, {"expert": best, "probabilities": expected}, 1e-4)


def test_experts_that_were_not_chosen_do_not_run(random, monkeypatch):
    predictor, parameters = routed(random, mix=False, adapt=False)
    calls, infer = [], predictor.network.infer
    monkeypatch.setattr(
        predictor.network, "infer", lambda w, x: calls.append(len(x)) or infer(w, x)
    )
    predictor.zero_shot(parameters, tf.constant(models.rows(40, 0)[0]))
    assert (len(calls), sum(calls)) == (2, 40)


def test_the_label_mix_of_a_large_client_is_recovered_and_a_tiny_one_keeps_the_populations(random):
    truth = [0.05, 0.15, 0.8]
    x = random.normal(size=(5000, 3)) + 1.5 * np.eye(3)[random.choice(3, 5000, p=truth)]
    logits = tf.constant(1.5 * x, tf.float32)  # the exact log-likelihoods, up to a constant
    adaptation = profiles.Adaptation.without_statistics(3, 1, profiles.Strengths(label_mix=1.0))

    def estimate(logits):
        rows = profiles.Rows(logits + np.log(POPULATION), tf.zeros([len(logits), 1]), POPULATION)
        return profiles.estimate_profile(adaptation, rows).label_mix

    np.testing.assert_allclose(estimate(logits), truth, atol=0.02)
    np.testing.assert_allclose(estimate(logits[:1]), POPULATION, atol=0.1)
