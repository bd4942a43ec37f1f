"""Rules for merging task vectors, which are the differences between models and their common base.

Task arithmetic (Ilharco et al. 2023), TIES (Yadav et al. 2023) and DARE (Yu et al. 2024) are one
mechanism with two choices: how to sparsify a vector, and how to resolve conflicts of sign.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import tensorflow as tf

from keras_models.base.errors import check_choice
from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Nested, Tensors, Update, Weights, flatten, unflatten

Vector = Nested  # of float tensors
_STEPS, _BATCH_SIZE = 40, 128  # of AdaMerging
_LEARNING_RATE, _BETA_1, _BETA_2, _EPSILON = 0.1, 0.9, 0.999, 1e-7


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeRule(Options):
    """Says how task vectors are merged. `MergeRule.named` gives the published rules."""

    signs: Literal["sum", "elect"] = option(
        "sum", "sum averages all entries, and elect only those with the sign of the total."
    )
    trim_rate: float = option(
        0.0, "Share of each vector's smallest entries to zero.", least=0, below=1
    )
    drop_rate: float = option(
        0.0, "Chance that an entry is dropped; the rest are rescaled.", least=0, below=1
    )
    scale: float = option(1.0, "Multiplies the merged vector.", least=0)

    @classmethod
    def named(cls, name: str, **changes: float | None) -> "MergeRule":
        """Returns a published rule.

        Args:
            name: `sum` for task arithmetic, `ties` or `dare`.
            **changes: Values for the rule's fields. One that is None is left as published.
        """
        presets: dict[str, dict[str, Any]] = {
            "sum": {},
            "ties": {"signs": "elect", "trim_rate": 0.8},
            "dare": {"drop_rate": 0.5},
        }
        check_choice("rule", name, presets)
        return cls(**{**presets[name], **{k: v for k, v in changes.items() if v is not None}})

    def sparsify(self, vector: Vector, seed: tf.Tensor) -> Vector:
        """Drops entries at random, as DARE does, and then zeroes the smallest, as TIES does."""
        if not self.drop_rate and not self.trim_rate:
            return vector
        flat = flatten(vector)
        if self.drop_rate:
            kept = tf.random.stateless_uniform(flat.shape, seed) >= self.drop_rate
            flat = tf.where(kept, flat / (1 - self.drop_rate), 0.0)
        if self.trim_rate:
            trimmed = min(round(self.trim_rate * flat.shape[0]), flat.shape[0] - 1)
            flat = tf.where(
                tf.abs(flat) >= tf.raw_ops.NthElement(input=tf.abs(flat), n=trimmed), flat, 0.0
            )
        return unflatten(flat, vector)

    def terms(self, vector: Vector, weight: tf.Tensor) -> tuple[Vector, ...]:
        """Returns one vector's terms of the sums that `combine` needs."""
        parts = [lambda v: v]
        if self.signs == "elect":
            parts += [tf.abs, tf.sign, lambda v: tf.abs(tf.sign(v))]
        return tuple(tf.nest.map_structure(lambda v, f=f: weight * f(v), vector) for f in parts)

    def combine(self, sums: Sequence[Vector], total_weight: tf.Tensor) -> Vector:
        """Returns the merged vector, from the sums of all vectors' `terms` and weights."""

        def mean(total: tf.Tensor) -> tf.Tensor:
            return tf.math.divide_no_nan(total, total_weight)

        def agreeing_mean(
            total: tf.Tensor, size: tf.Tensor, votes: tf.Tensor, voters: tf.Tensor
        ) -> tf.Tensor:
            # An entry v of the elected sign s gives v + s|v| = 2v, and any other gives 0.
            sign = tf.sign(total)
            return tf.math.divide_no_nan(total + sign * size, voters + sign * votes)

        merged = tf.nest.map_structure(agreeing_mean if self.signs == "elect" else mean, *sums)
        return tf.nest.map_structure(lambda tensor: self.scale * tensor, merged)

    def merge(
        self, vectors: Sequence[Vector], weights: tf.Tensor, *, pairwise: bool = False
    ) -> Vector:
        """Merges sparsified vectors, each with one of `weights`.

        `pairwise` adds along a binary tree, which rounds as a federated sum does.
        """
        add, vectors = (_add_pairwise, _fenced(vectors)) if pairwise else (tf.add_n, vectors)
        terms = [self.terms(*pair) for pair in zip(vectors, tf.unstack(weights), strict=True)]
        sums = tf.nest.map_structure(lambda *tensors: add(tensors), *terms)
        return self.combine(sums, add(tf.unstack(weights)) if pairwise else tf.reduce_sum(weights))


def _add_pairwise(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    if len(tensors) == 1:
        return tensors[0]
    split = 1 << (len(tensors) - 1).bit_length() - 1  # the largest power of two below the length
    return _fenced(_add_pairwise(tensors[:split]) + _add_pairwise(tensors[split:]))


def _fenced(vector: Vector) -> Vector:
    """Keeps TensorFlow's graph optimizer from regrouping arithmetic across these tensors."""
    return tf.nest.map_structure(lambda tensor: tf.ensure_shape(tensor, tensor.shape), vector)


def content_id(vector: Vector) -> tf.Tensor:
    """Returns an int64 hash of the vector, which stands in for the id of a client that has none."""
    return tf.bitcast(tf.fingerprint(flatten(vector)[None])[0], tf.int64)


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
