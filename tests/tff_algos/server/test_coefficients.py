import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax
from scipy.stats import entropy
from sklearn import metrics

from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update
from keras_models.merging.rules import MergeRule, TaskVectors
from support import models
from tff_algos.server import distillation

X, Y = models.rows(80, 0)
NETWORK = Network(models.tiny())
BASE = NETWORK.get_weights()
OTHERS = [Network(models.tiny(seed)).get_weights() for seed in (1, 2, 3)]
MERGE = TaskVectors(NETWORK, BASE, [Update.between(BASE, other) for other in OTHERS], MergeRule())


def logits_at(lambdas):
    lambdas = np.broadcast_to(lambdas, (3, 4))
    merged = [
        sum(lambdas[n, layer] * other.trainable[layer] for n, other in enumerate(OTHERS))
        for layer in range(4)
    ]
    return models.logits(merged, X)


def test_candidates_are_convex_and_favour_larger_models():
    drawn = np.array(
        [distillation.lambda_candidates([50, 5, 500], derive_seed(seed)) for seed in range(60)]
    )
    assert drawn.shape == (60, 31, 3)
    np.testing.assert_allclose(drawn.sum(2), 1, atol=1e-6)
    np.testing.assert_allclose(drawn[0, 0], 1 / 3)
    np.testing.assert_allclose(drawn[:, 1:11].mean((0, 1)), [0.28, 0.11, 0.61], atol=0.02)


@pytest.mark.parametrize(
    ("metric", "score"),
    [
        ("accuracy", metrics.accuracy_score),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
        ("macro_f1", lambda y, guesses: metrics.f1_score(y, guesses, average="macro")),
    ],
)
def test_the_search_finds_the_best_candidate(metric, score, random):
    candidates = np.float32(random.dirichlet(np.ones(3), 12))
    chosen = tf.function(
        lambda: distillation.best_candidate(
            NETWORK, MERGE.merge, tf.constant(candidates[:, :, None]), (tf.constant(X), Y), metric
        )
    )().numpy()
    assert score(Y, logits_at(chosen).argmax(1)) == max(
        score(Y, logits_at(c[:, None]).argmax(1)) for c in candidates
    )


@pytest.mark.parametrize("per_layer", [False, True])
def test_adamerging_lowers_the_entropy_of_predictions(per_layer):
    lambdas = MERGE.learn_lambdas(tf.constant(X), derive_seed(0), per_layer=per_layer)
    assert lambdas.shape == (3, 4 if per_layer else 1)
    models.assert_close(
        models.logits([t.numpy() for t in MERGE.merge(lambdas).trainable], X), logits_at(lambdas)
    )
    before, after = (entropy(softmax(logits_at(mix), 1), axis=1).mean() for mix in (1 / 3, lambdas))
    assert after < before - 0.05
