"""Tiny models, and the same arithmetic in NumPy."""

import keras
import numpy as np
import tree
from scipy.special import log_softmax

WIDTH, HIDDEN, CLASSES = 4, 5, 3


def tiny(seed=0, extra=(), hidden=HIDDEN, keras=keras):
    def dense(units, activation, offset):
        start = keras.initializers.GlorotUniform(10 * seed + offset)
        return keras.layers.Dense(units, activation, kernel_initializer=start)

    return keras.Sequential(
        [keras.Input([WIDTH]), dense(hidden, "relu", 1), *extra, dense(CLASSES, None, 2)]
    )


def rows(count, seed):
    random = np.random.default_rng(seed)
    y = random.integers(CLASSES, size=count).astype(np.int32)
    return (random.normal(size=(count, WIDTH)) + np.eye(WIDTH)[y]).astype(np.float32), y


def hidden(weights, x):
    return np.maximum(x @ weights[0] + weights[1], 0)


def logits(weights, x):
    return hidden(weights, x) @ weights[2] + weights[3]


def cross_entropy(y, scores):
    return -log_softmax(scores, axis=1)[np.arange(len(y)), y].mean()


def gradient(loss, weights):
    """By central differences in float64, so that it shares nothing with TensorFlow's."""
    weights = tree.map_structure(lambda array: np.array(array, np.float64), weights)

    def fold_in(array):
        slopes = np.zeros_like(array)
        for at in np.ndindex(array.shape):
            middle = array[at]
            array[at] = middle + 1e-6
            above = loss(weights)
            array[at] = middle - 1e-6
            slopes[at] = (above - loss(weights)) / 2e-6
            array[at] = middle
        return slopes

    return tree.map_structure(fold_in, weights)


def combine(*terms):
    """The sum of `share * structure` over such pairs."""
    shares, structures = zip(*terms, strict=True)
    return tree.map_structure(
        lambda *arrays: sum(s * a for s, a in zip(shares, arrays, strict=True)),
        *structures,
        check_types=False,
    )


def assert_close(actual, expected, tolerance=1e-5):
    for a, b in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance)


def assert_same(actual, expected):
    for a, b in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        np.testing.assert_array_equal(a, b)
