"""Chooses the weights λ of task vectors, and their scale, on the server's validation rows."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.structures import Tensors, Update, Weights
from keras_models.merging.rules import TaskVectors
from keras_models.tasks.registry import METRICS

_DRAWS, _EXPONENTS = 10, (1.0, 5.0, 10.0)
_SCALES = (1.0, 0.5, 0.25, 0.0)  # a scale above 1 could make a variance negative


def search(vectors: TaskVectors, rows: Tensors, candidates: tf.Tensor, metric: str) -> tf.Tensor:
    """Returns the candidate λ with the best `metric` on the rows `(x, y)`, as [vectors, 1]."""
    return _best(vectors.network, vectors.merge, candidates[:, :, None], rows, metric)


def build_rescaling(network: Network, metric: str) -> tff.Computation:
    """Builds a computation that keeps as much of the change from `base` to `moved` as gives the
    best `metric` on labelled rows. It returns those weights and the share that it kept."""

    @tff.tensorflow.computation(network.weight_spec, network.weight_spec, network.rows_spec)
    def rescale(base: Weights, moved: Weights, rows: Tensors) -> tuple[Weights, tf.Tensor]:
        vector = Update.between(base, moved)

        def scaled(scale: tf.Tensor) -> Weights:
            return tf.nest.map_structure(lambda change: scale * change, vector).added_to(base)

        scale = _best(network, scaled, tf.constant(_SCALES), rows, metric)
        return network.constrained(scaled(scale)), scale

    return rescale


def _best(
    network: Network,
    weights_for: Callable[[tf.Tensor], Weights],
    candidates: tf.Tensor,
    rows: Sequence[tf.Tensor],
    metric: str,
) -> tf.Tensor:
    """Returns the candidate whose weights have the best `metric`. Lower loss breaks ties."""

    def judge(candidate: tf.Tensor) -> tf.Tensor:
        scores = network.score(weights_for(candidate), *rows)
        score, loss = METRICS[metric].sign * scores[metric], tf.cast(scores["loss"], tf.float64)
        return tf.stack([tf.where(tf.math.is_nan(score), tf.zeros_like(score), score), loss])

    judged = tf.map_fn(judge, candidates, parallel_iterations=1, fn_output_signature=tf.float64)
    score, loss = tf.unstack(judged, 2, axis=1)
    return candidates[tf.argmin(tf.where(score >= tf.reduce_max(score), loss, np.inf))]


def candidates(sizes: Sequence[int], seed: tf.Tensor) -> tf.Tensor:
    """Returns TAKFL's candidates, [31, prototypes]: equal weights, and 30 draws that give larger
    models larger weights."""
    count = len(sizes)
    # The powers would underflow in float32.
    uniform = tf.random.stateless_uniform([len(_EXPONENTS), _DRAWS, count], seed, dtype=tf.float64)
    beta = 1 - uniform ** (1 / 100)  # Beta(1, 100)
    powers = tf.sort(tf.reshape(beta ** np.reshape(_EXPONENTS, [-1, 1, 1]), [-1, count]), axis=1)
    ranks = np.argsort(np.argsort(sizes, kind="stable"))
    drawn = tf.concat([tf.ones([1, count], tf.float64), tf.gather(powers, ranks, axis=1)], 0)
    return tf.cast(drawn / tf.reduce_sum(drawn, axis=1, keepdims=True), tf.float32)
