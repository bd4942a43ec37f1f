import numpy as np
import pytest
import tensorflow as tf

from keras_models.adaptation import statistics
from support import styled


def variation_of(clients):
    by_client = [statistics.client_sums(x, y, styled.CLASSES) for x, y in clients]
    sums = statistics.Sums._make(map(sum, zip(*by_client, strict=True)))
    basis = statistics.principal_components(sums)
    return statistics.estimate_variation(sums.projected(basis), basis)


def test_the_sums_recover_how_the_clients_were_drawn():
    estimate = variation_of(styled.client(seed, shift=0.7, concentration=6) for seed in range(150))
    # The rows' variance is 1, and the ridge adds a tenth to it.
    np.testing.assert_allclose(estimate.shift_variance, 0.7**2 / 1.1, rtol=0.3)
    gram = estimate.projection.numpy().T @ estimate.projection.numpy()
    np.testing.assert_allclose(1.1 * gram, np.eye(styled.WIDTH), atol=0.05)
    np.testing.assert_allclose(
        estimate.coordinates(tf.constant(np.float32(styled.CENTERS))),
        estimate.class_means,
        atol=0.2,
    )
    assert float(estimate.concentration) == pytest.approx(6, rel=0.2)


def test_clients_that_are_alike_show_no_variation():
    estimate = variation_of(styled.client(seed) for seed in range(60))
    assert max(estimate.shift_variance) < 0.02 and estimate.concentration > 500


def test_one_client_of_one_class_and_constant_features_gives_finite_numbers():
    estimate = variation_of([(np.ones([4, styled.WIDTH], np.float32), np.zeros(4, np.int32))])
    assert all(np.isfinite(part).all() for part in estimate)


def test_a_wide_layer_is_folded_and_keeps_its_distances(random):
    features = random.normal(size=(20, 1300)).astype(np.float32)
    folded = statistics.compress(tf.constant(features)).numpy()
    assert folded.shape == (20, 512)
    np.testing.assert_allclose(np.sum(folded**2, 1), np.abs(features).sum(1), rtol=0.25)
