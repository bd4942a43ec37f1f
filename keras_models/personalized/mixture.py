"""pFedMoE's model: a gate mixes a shared and a private extractor's features, row by row."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network, in_batches
from keras_models.core.random import derive_seed
from keras_models.core.structures import Weights
from keras_models.personalized import gate
from keras_models.personalized.parts import Parts, PersonalModel, project
from keras_models.predictors.base import Prediction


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
            inputs = gate.inputs_for(private.input_spec)
            start["gate"] = gate.new_gate(inputs, gate_width, gate_start, seed)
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
            rows = tf.reshape(x, [-1, 1]) if self.task.positions else x
            weight, statistics["gate"] = gate.shared_weight(
                parts["gate"], rows, training=seed is not None, row_weights=row_weights
            )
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
