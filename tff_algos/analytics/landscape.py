"""Measures the loss around a model: its sharpness, and its course on the line to another model.

These queries are not registered, so no real site runs them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.structures import Weights, flatten, unflatten
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import Sum
from tff_algos.runtime import ClientHandle

_MAX_ITERATIONS, _TOLERANCE = 100, 1e-3
Rows = ClientHandle | tuple[tf.Tensor, tf.Tensor]  # a client's x and y


class Eigenvalue(NamedTuple):
    value: float
    iterations: int
    converged: bool


def top_eigenvalue(
    network: Network, weights: Weights, clients: Sequence[Rows], seed: int
) -> Eigenvalue:
    """Finds the top eigenvalue of the loss's Hessian over the clients' rows, by power iteration."""

    def times_hessian(shared: Any, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        point, vector = shared
        flat = flatten(point.trainable)
        with tf.GradientTape() as outer:
            outer.watch(flat)
            with tf.GradientTape() as inner:
                inner.watch(flat)
                watched = point._replace(trainable=unflatten(flat, point.trainable))
                logits = network(watched, x).logits
                loss = tf.reduce_mean(network.task.loss(y, logits))
            slope = tf.reduce_sum(inner.gradient(loss, flat) * vector)
        return outer.gradient(slope, flat, unconnected_gradients="zero")

    size = sum(np.size(array) for array in weights.trainable)
    product = _mean_over_rows(network, (network.weight_spec, tf.TensorSpec([size])), times_hessian)

    def iterate(shift: float) -> Eigenvalue:
        vector, value = np.random.default_rng(seed).normal(size=size).astype(np.float32), np.inf
        for iteration in range(1, _MAX_ITERATIONS + 1):
            vector /= np.linalg.norm(vector) or 1
            image = product((weights, vector), clients)
            last, value = value, float(vector @ image)
            if abs(value - last) <= _TOLERANCE * abs(value):
                return Eigenvalue(value, iteration, True)
            vector = image - np.float32(shift) * vector
        return Eigenvalue(value, _MAX_ITERATIONS, False)

    # Power iteration finds the largest magnitude. If that is negative, a shift finds the top.
    largest = iterate(0)
    return largest if largest.value >= 0 else iterate(largest.value)


def loss_along_line(
    network: Network, ends: Sequence[Weights], clients: Sequence[Rows], positions: Sequence[float]
) -> list[float]:
    """Returns the loss over the clients' rows, from the first model (0) to the second (1)."""

    def loss(shared: Any, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        first, second, position = shared
        between = tf.nest.map_structure(lambda a, b: a + position * (b - a), first, second)
        return tf.reduce_mean(network.task.loss(y, network.infer(between, x)))

    mean = _mean_over_rows(network, (*[network.weight_spec] * 2, tf.TensorSpec([])), loss)
    return [float(mean((*ends, np.float32(position)), clients)) for position in positions]


def _mean_over_rows(network: Network, shared_spec: Any, function: Any) -> Callable[..., Any]:
    """Returns a function of `(shared, clients)` that averages `function(shared, x, y)` by rows."""

    @tff.tensorflow.computation(shared_spec, network.rows_spec)
    def step(shared: Any, rows: tuple[tf.Tensor, tf.Tensor]) -> dict[str, Any]:
        count = tf.cast(tf.shape(rows[1])[0], tf.float32)
        return {"sums": (count * tf.function(function, autograph=False)(shared, *rows), count)}

    query = build_query(step, {"sums": Sum()})
    return lambda shared, clients: np.divide(*query(shared, clients)["sums"])
