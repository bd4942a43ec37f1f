"""pFedMoE's model: a gate mixes a shared and a private extractor's features, row by row.

The gate's layers are flatten, switchable norm, linear, batch norm, sigmoid, linear to 2, batch norm
and softmax. They are written out, since Keras has no switchable norm, and its batch norm fails on a
batch of one row.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network, in_batches
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Weights
from keras_models.personalized.parts import Parts, PersonalModel, project
from keras_models.predictors.base import Prediction

_MOMENTUM, _EPSILON = 0.9, 1e-5
_TOKEN_BINS = 256  # a token's id is no quantity, so for text the gate reads token counts


class Mixed(NamedTuple):
    logits: tf.Tensor
    shared_weight: tf.Tensor  # [rows, 1], or [rows, positions, 1]
    statistics: dict[str, Any]  # by part
    penalty: tf.Tensor


class PersonalMixture(PersonalModel):
    form = "mixture"

    def __init__(
        self,
        private: Network,
        shared: Network,
        seed: int,
        *,
        gate_width: int,
        gate_start: float,
        shared_weight: float | None,
        averaged: bool,
    ) -> None:
        self.sharing = ("shared",) if averaged else ()
        self._fixed_weight = shared_weight
        (self.shared, shared_head), (self._private, self._head) = shared.split(), private.split()
        networks = {"shared": self.shared, "private": self._private, "head": self._head}
        start = {name: network.get_weights() for name, network in networks.items()}
        if shared.width != private.width:
            # The projection makes every client's head start as the shared model's. Heads that
            # disagreed would pull the shared extractor in different directions.
            ours, theirs = (head_kernel(head) for head in (self._head, shared_head))
            start["projection"] = Weights((theirs @ np.linalg.pinv(ours),), (), ())
        if shared_weight is None:
            rows = private.input_spec
            inputs = _TOKEN_BINS if rows.dtype == tf.int32 else rows.shape[1:].num_elements()
            start["gate"] = _new_gate(inputs, gate_width, gate_start, seed)
        super().__init__(private, start)
        self.whole_networks.append(shared)

    def __call__(
        self, parts: Parts, x: tf.Tensor, seed: Any = None, row_weights: Any = None
    ) -> Mixed:
        """Runs the mixture on `x`. With a `seed` it runs in training mode. `row_weights` are those
        of a padded batch."""
        shared = self.shared(parts["shared"], x, None if seed is None else derive_seed(seed, -1))
        private = self._private(parts["private"], x, seed)
        statistics = {"shared": shared.statistics, "private": private.statistics}
        shape = tf.shape(private.features[..., :1])
        if self._fixed_weight is None:
            # The gate weighs each token alone, since a whole window would reveal what comes next.
            rows = tf.reshape(x, [-1, 1]) if self.task.reads_windows else x
            weight, statistics["gate"] = _run_gate(
                parts["gate"], rows, training=seed is not None, row_weights=row_weights
            )
            if self.task.has_masks:  # an image's weight holds for all its pixels
                weight = tf.broadcast_to(weight[:, None, None], shape)
            weight = tf.reshape(weight, shape)
        else:
            weight = tf.fill(shape, self._fixed_weight)
        mixed = weight * project(parts, shared.features) + (1 - weight) * private.features
        head = self._head(parts["head"], mixed)
        penalty = shared.penalty + private.penalty + head.penalty
        return Mixed(head.logits, weight, statistics, penalty)

    def predict(self, parts: Parts, x: tf.Tensor) -> Prediction:
        task = self.task
        both = in_batches(
            lambda rows: tf.concat(self(parts, rows)[:2], axis=-1),
            x,
            (*task.positions, self.network.classes + 1),
            min(self.shared.batch, self._private.batch),
        )
        weight = task.by_row(x, both[..., -1:])[:, 0]
        return {**task.predict(both[..., :-1]), "shared_weight": weight}


def head_kernel(head: Network) -> np.ndarray:
    """Returns [width, classes]. A head with one sigmoid unit fixes the first class's logit at 0."""
    return np.pad(head.model.get_weights()[0], [(0, 0), (int(head.is_binary), 0)])


def _new_gate(inputs: int, hidden: int, start: float, seed: int) -> Weights:
    """Returns a gate's initial weights. `start` is the shared expert's weight for a median row."""
    random, widths = np.random.default_rng([seed, inputs]), (inputs, hidden, 2)
    kernels = [
        random.uniform(-1, 1, (a, b)) * np.sqrt(6 / (a + b)) for a, b in (widths[:2], widths[1:])
    ]
    scales, shifts = [*map(np.ones, widths)], [*map(np.zeros, widths)]
    lean = np.array([np.log(start / (1 - start)), 0])
    trainable = [np.zeros([2, 2]), *kernels, *scales, *shifts[:2], lean]
    groups: Any = (trainable, [*shifts, *scales], [])
    return Weights(*(tuple(array.astype(np.float32) for array in group) for group in groups))


def _run_gate(
    gate: Weights, x: tf.Tensor, *, training: bool, row_weights: Any = None
) -> tuple[tf.Tensor, Tensors]:
    """Returns the shared expert's weight, [rows, 1], and the gate's updated statistics."""
    switch, first, second, *affine = gate.trainable
    statistics = list(gate.statistics)

    def normalise(rows: tf.Tensor, layer: int) -> tf.Tensor:
        kept: Any = (gate.statistics[layer], gate.statistics[3 + layer])
        mean, variance = kept
        if training:  # One row has no variance, so it is treated as in inference.
            count, *moments = _batch_moments(rows, row_weights)
            mean, variance = (tf.where(count > 1, *two) for two in zip(moments, kept, strict=True))
            for slot, old, new in ((layer, kept[0], mean), (3 + layer, kept[1], variance)):
                statistics[slot] = old + (1 - _MOMENTUM) * (new - old)
        if layer == 0:  # switchable: a learnt mix of the batch's moments and the row's own
            row_mean, row_variance = tf.nn.moments(rows, [1], keepdims=True)
            shares = tf.nn.softmax(switch)
            mean = shares[0, 0] * mean + shares[0, 1] * row_mean
            variance = shares[1, 0] * variance + shares[1, 1] * row_variance
        scale, shift = affine[layer], affine[3 + layer]
        return (rows - mean) * tf.math.rsqrt(variance + _EPSILON) * scale + shift

    if x.dtype == tf.int32:
        present = tf.cast(x > 0, tf.float32)
        x = tf.raw_ops.DenseBincount(input=x % _TOKEN_BINS, size=_TOKEN_BINS, weights=present)
    flat = tf.reshape(tf.cast(x, tf.float32), [-1, first.shape[0]])
    hidden = tf.sigmoid(normalise(normalise(flat, 0) @ first, 1))
    return tf.nn.softmax(normalise(hidden @ second, 2))[:, :1], tuple(statistics)


def _batch_moments(rows: tf.Tensor, weights: Any) -> tuple[tf.Tensor, ...]:
    """Returns the number of rows, their mean and their variance. Rows of weight 0 are padding."""
    if weights is None:
        return tf.shape(rows)[0], *tf.nn.moments(rows, [0])
    mean = tf.reduce_mean(rows * weights[:, None], 0)
    variance = tf.reduce_mean(tf.square(rows - tf.stop_gradient(mean)) * weights[:, None], 0)
    return tf.math.count_nonzero(weights), mean, variance
