"""Choosing λ, the weight of each task vector in a merge: by search, or by AdaMerging."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.structures import Update, Weights
from keras_models.merging.rules import MergeRule
from tff_algos.client import loop

_DRAWS, _EXPONENTS = 10, (1.0, 5.0, 10.0)
_ADAM_RATE, _STEPS, _BATCH_SIZE = 0.1, 40, 128


@dataclasses.dataclass(frozen=True)
class Merge:
    """A base model and its sparsified task vectors.

    λ is [vectors, 1], or [vectors, trainable tensors] to weigh layers apart. Columns sum to 1.
    """

    network: Network
    base: Weights
    vectors: Sequence[Update]
    rule: MergeRule

    def at(self, lambdas: tf.Tensor) -> Weights:
        weights = tf.reduce_mean(lambdas, axis=1)
        scaled = [by_layer(vector.trainable, lambdas[at]) for at, vector in enumerate(self.vectors)]
        trainable = self.rule.merge(scaled, weights)
        statistics = MergeRule().merge([vector.statistics for vector in self.vectors], weights)
        return Update(trainable, statistics).added_to(self.base)

    def search(self, x: tf.Tensor, y: tf.Tensor, candidates: tf.Tensor, metric: str) -> tf.Tensor:
        """The candidate that scores best on labelled rows. Of equals, that with the least loss."""
        task = self.network.task

        def judge(candidate: tf.Tensor) -> tf.Tensor:
            logits = self.network.infer(self.at(candidate[:, None]), x)
            score = task.scores(task.measure(y, task.predict(logits)))[metric]
            loss = tf.cast(tf.reduce_mean(task.loss(y, logits)), tf.float64)
            return tf.stack([tf.where(tf.math.is_nan(score), tf.zeros_like(score), score), loss])

        judged = tf.map_fn(judge, candidates, parallel_iterations=1, fn_output_signature=tf.float64)
        score, loss = tf.unstack(judged, 2, axis=1)
        return candidates[tf.argmin(tf.where(score >= tf.reduce_max(score), loss, np.inf))][:, None]

    def learn(self, x: tf.Tensor, seed: tf.Tensor, *, per_layer: bool) -> tf.Tensor:
        """AdaMerging (Yang et al. 2024): λ that makes predictions on unlabelled rows confident."""

        def entropy(groups: Any, statistics: Any, rows: tf.Tensor, _: tf.Tensor) -> Any:
            merged = self.at(tf.nn.softmax(groups["lambdas"], axis=0))
            logits = self.network(merged, tf.gather(x, rows)).logits
            each = -tf.reduce_sum(tf.nn.softmax(logits) * tf.nn.log_softmax(logits), axis=1)
            return tf.reduce_mean(each), statistics

        columns = len(self.base.trainable) if per_layer else 1
        trained = loop.train(
            entropy,
            {"lambdas": tf.zeros([len(self.vectors), columns])},
            (),
            tf.random.stateless_uniform([_STEPS * _BATCH_SIZE], seed, 0, tf.shape(x)[0], tf.int32),
            optimizers={"lambdas": tff.learning.optimizers.build_adam(_ADAM_RATE)},
            epochs=1,
            batch_size=_BATCH_SIZE,
            seed=seed,
        )
        return tf.nn.softmax(trained.groups["lambdas"], axis=0)


def by_layer(tensors: Sequence[tf.Tensor], lambdas: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """A vector rescaled so that one weight, the mean of `lambdas`, gives each layer its own."""
    if lambdas.shape[0] == 1:
        return tuple(tensors)
    ratios = tf.math.divide_no_nan(lambdas, tf.reduce_mean(lambdas))
    return tuple(tensor * ratios[at] for at, tensor in enumerate(tensors))


def candidates(sizes: Sequence[int], seed: tf.Tensor) -> tf.Tensor:
    """TAKFL's 31, [31, prototypes]: uniform, and draws that favour the larger models."""
    count = len(sizes)
    # In float64, since the powers underflow.
    uniform = tf.random.stateless_uniform([len(_EXPONENTS), _DRAWS, count], seed, dtype=tf.float64)
    beta = 1 - uniform ** (1 / 100)  # Beta(1, 100)
    powers = tf.sort(tf.reshape(beta ** np.reshape(_EXPONENTS, [-1, 1, 1]), [-1, count]), axis=1)
    ranks = np.argsort(np.argsort(sizes, kind="stable"))
    drawn = tf.concat([tf.ones([1, count], tf.float64), tf.gather(powers, ranks, axis=1)], 0)
    return tf.cast(drawn / tf.reduce_sum(drawn, axis=1, keepdims=True), tf.float32)
