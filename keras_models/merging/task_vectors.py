"""Merges a base model with its task vectors, and learns their weights λ by AdaMerging."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights
from keras_models.merging.rules import MergeRule

_STEPS, _BATCH_SIZE = 40, 128
_LEARNING_RATE, _BETA_1, _BETA_2, _EPSILON = 0.1, 0.9, 0.999, 1e-7


@dataclasses.dataclass(frozen=True)
class TaskVectors:
    """A base model and its sparsified task vectors.

    λ has the shape [vectors, 1], or [vectors, trainable tensors] to give each layer its own
    weights. Each column sums to 1.
    """

    network: Network
    base: Weights
    vectors: Sequence[Update]
    rule: MergeRule

    def merge(self, lambdas: tf.Tensor, *, pairwise: bool = False) -> Weights:
        """Returns the merged model. See `MergeRule.merge` for `pairwise`."""
        weights = tf.reduce_mean(lambdas, axis=1)
        scaled = [
            _by_layer(vector.trainable, lambdas, row) for row, vector in enumerate(self.vectors)
        ]
        trainable = self.rule.merge(scaled, weights, pairwise=pairwise)
        # A plain weighted mean, so that no variance falls below 0.
        statistics = [vector.statistics for vector in self.vectors]
        mean = MergeRule().merge(statistics, weights, pairwise=pairwise)
        return Update(trainable, mean).added_to(self.base)

    def learn_lambdas(self, x: tf.Tensor, seed: tf.Tensor, *, per_layer: bool) -> tf.Tensor:
        """Returns the λ that minimises the entropy of the predictions on the unlabelled rows `x`
        (AdaMerging, Yang et al. 2024). Adam is written out so that it needs no variables."""
        rows = tf.random.stateless_uniform(
            [_STEPS * _BATCH_SIZE], seed, 0, tf.shape(x)[0], tf.int32
        )
        order = tf.argsort(
            tf.random.stateless_uniform(rows.shape, derive_seed(seed, 0)), stable=True
        )
        batches = tf.reshape(tf.gather(rows, order), [_STEPS, _BATCH_SIZE])

        def step(
            number: tf.Tensor, scores: tf.Tensor, mean: tf.Tensor, square: tf.Tensor
        ) -> Tensors:
            with tf.GradientTape() as tape:
                tape.watch(scores)
                merged = self.merge(tf.nn.softmax(scores, axis=0))
                logits = self.network(merged, tf.gather(x, batches[number])).logits
                entropy = -tf.reduce_sum(tf.nn.softmax(logits) * tf.nn.log_softmax(logits), axis=1)
                loss = tf.reduce_mean(entropy)
            gradient = tape.gradient(loss, scores, unconnected_gradients="zero")
            beta_1, beta_2 = tf.constant(_BETA_1), tf.constant(_BETA_2)
            mean += (gradient - mean) * (1 - beta_1)
            square += (tf.square(gradient) - square) * (1 - beta_2)
            count = tf.cast(number + 1, tf.float32)
            rate = _LEARNING_RATE * tf.sqrt(1 - beta_2**count) / (1 - beta_1**count)
            return number + 1, scores - rate * mean / (tf.sqrt(square) + _EPSILON), mean, square

        @tf.function(autograph=False)
        def minimise() -> tf.Tensor:
            zeros = tf.zeros([len(self.vectors), len(self.base.trainable) if per_layer else 1])
            start = (0, zeros, zeros, zeros)
            return tf.while_loop(
                lambda number, *_: number < _STEPS, step, start, parallel_iterations=1
            )[1]

        return tf.nn.softmax(minimise(), axis=0)


def _by_layer(tensors: Tensors, lambdas: tf.Tensor, row: int) -> Tensors:
    """Rescales each layer so that weighting by the mean of `lambdas[row]` gives it its own λ."""
    if lambdas.shape[1] == 1:
        return tuple(tensors)
    ratios = tf.math.divide_no_nan(lambdas[row], tf.reduce_mean(lambdas[row]))
    return tuple(tensor * ratios[layer] for layer, tensor in enumerate(tensors))
