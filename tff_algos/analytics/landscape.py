"""The shape of the loss around a model: its sharpness, and the line to another model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.structures import Weights, flatten, unflatten
from tff_algos.core.types import at_clients, at_server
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
        at, vector = shared
        flat = flatten(at.trainable)
        with tf.GradientTape() as outer:
            outer.watch(flat)
            with tf.GradientTape() as inner:
                inner.watch(flat)
                logits = network(at._replace(trainable=unflatten(flat, at.trainable)), x).logits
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
    found = iterate(0)
    return found if found.value >= 0 else iterate(found.value)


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


def _mean_over_rows(network: Network, shared_spec: Any, function: Any) -> tff.Computation:
    """Builds `(shared@SERVER, {<x, y>}@CLIENTS -> mean@SERVER)`, which weighs clients by rows."""

    @tff.tensorflow.computation(shared_spec, network.rows_spec)
    def own(shared: Any, rows: tuple[tf.Tensor, tf.Tensor]) -> Any:
        count = tf.cast(tf.shape(rows[1])[0], tf.float32)
        return tf.function(function, autograph=False)(shared, *rows), count

    @tff.federated_computation(at_server(shared_spec), at_clients(network.rows_spec))
    def mean(shared: Any, clients: Any) -> Any:
        values, counts = tff.federated_map(own, (tff.federated_broadcast(shared), clients))
        return tff.federated_mean(values, counts)

    return mean
