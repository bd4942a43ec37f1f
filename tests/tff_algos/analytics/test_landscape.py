import numpy as np
import pytest

from keras_models.core.network import Network
from support import models
from tff_algos.analytics import landscape

CLIENTS = [models.rows(9, 0), models.rows(4, 1)]
X, Y = map(np.concatenate, zip(*CLIENTS, strict=True))


def loss(weights):
    return models.cross_entropy(Y, models.logits(weights, X))


def test_the_top_eigenvalue_is_that_of_the_whole_hessian():
    network = Network(models.tiny())
    weights = network.get_weights()
    flat = np.concatenate([array.ravel() for array in weights.trainable]).astype(np.float64)
    ends, steps = np.cumsum([array.size for array in weights.trainable]), 1e-4 * np.eye(len(flat))

    def at(point):
        pairs = zip(np.split(point, ends), weights.trainable, strict=False)
        return loss([piece.reshape(like.shape) for piece, like in pairs])

    hessian = [
        [at(flat + a + b) - at(flat + a - b) - at(flat - a + b) + at(flat - a - b) for a in steps]
        for b in steps
    ]
    top = landscape.top_eigenvalue(network, weights, CLIENTS, seed=0)
    assert top.converged
    assert top.value == pytest.approx(np.linalg.eigvalsh(np.array(hessian) / 4e-8)[-1], rel=0.02)


def test_the_loss_along_a_line_agrees_with_numpy():
    networks = [Network(models.tiny(seed)) for seed in (0, 1)]
    a, b = (network.get_weights() for network in networks)
    expected = [loss(models.combine((1 - t, a.trainable), (t, b.trainable))) for t in (0, 0.3, 1)]
    models.assert_close(
        landscape.loss_along_line(networks[0], (a, b), CLIENTS, (0, 0.3, 1)), expected
    )
