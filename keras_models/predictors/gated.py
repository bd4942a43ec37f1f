"""FedMix's predictor: an ensemble whose members are weighted, for each row, by clients' gates."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network, in_batches
from keras_models.core.structures import Weights, specs_of
from keras_models.experts import routing
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import Ensemble

Gate = dict[str, tf.Tensor]


def new_gate(network: Network, experts: int) -> Gate:
    """Returns a client's first gate. It reads a learnt mix, `blend`, of the experts' features."""
    shapes = {"bias": [experts], "blend": [experts], "kernel": [network.width, experts]}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


class GatedMembers(NamedTuple):
    stacked: Weights
    shares: tf.Tensor  # float32[members], which are used until there is a gate
    gates: Gate  # stacked
    examples: tf.Tensor  # float32[gates]: the weight of each gate, or 0 for an empty place


class GatedEnsemble(Ensemble):
    """Weights the members by the mean output of the server's gates.

    A client that has trained uses its own gate instead, which is its state.
    """

    has_client_models = True

    def __init__(self, network: Network, members: int, gates: int, *, adapt: bool) -> None:
        super().__init__(network, members, adapt=adapt)
        self._untrained = new_gate(network, members)
        self.state_spec = specs_of(self._untrained)
        stacked = {name: tf.TensorSpec([gates, *w.shape]) for name, w in self._untrained.items()}
        plain = self.parameter_spec.model
        model = GatedMembers(plain.stacked, plain.shares, stacked, tf.TensorSpec([gates]))
        self.parameter_spec = self.parameter_spec._replace(model=model)

    def client_state(self, stored: Parameters, number: int, id: str, saved: Any) -> Any:
        return saved or self._untrained

    def for_client(self, parameters: Parameters, state: Gate) -> Parameters:
        return with_own_gate(parameters, state)

    def _run(self, model: Any, x: tf.Tensor) -> list[tf.Tensor]:
        count, width, members = model.gates["kernel"].shape
        experts = [routing.take_experts(model.stacked, index) for index in range(members)]
        # One product with all members' features side by side runs every gate.
        kernels = tf.einsum(
            "ge,gwm->ewgm", tf.nn.softmax(model.gates["blend"]), model.gates["kernel"]
        )
        kernels = tf.reshape(kernels, [members * width, count * members])
        total = tf.reduce_sum(model.examples)
        gate_weights = tf.math.divide_no_nan(model.examples, total)[:, None]

        def mixed(rows: tf.Tensor) -> tf.Tensor:
            outputs = [self.network(weights, rows) for weights in experts]
            scores = tf.concat([output.features for output in outputs], axis=1) @ kernels
            scores = tf.reshape(scores, [-1, count, members]) + model.gates["bias"]
            gated = tf.reduce_sum(tf.nn.softmax(scores) * gate_weights, axis=1)
            shares = tf.where(total > 0, gated, model.shares)
            logs = tf.nn.log_softmax(tf.stack([output.logits for output in outputs], axis=1))
            logits = tf.reduce_logsumexp(logs + tf.math.log(shares)[:, :, None], axis=1)
            features = tf.stack([output.features for output in outputs], axis=1)
            return tf.concat([logits, tf.reduce_sum(features * shares[:, :, None], 1)], axis=1)

        return self._split(in_batches(mixed, x, self.network.classes + width, self.network.batch))

    def _logits(self, model: Any, x: tf.Tensor) -> tf.Tensor:
        return self._run(model, x)[0]


def with_own_gate(parameters: Parameters, gate: Gate) -> Parameters:
    """Replaces every gate of the server by one client's, unless that gate is untrained."""
    model, trained = parameters.model, tf.math.count_nonzero(gate["bias"]) > 0
    gates = {name: tf.where(trained, gate[name], old) for name, old in model.gates.items()}
    examples = tf.where(trained, 1.0, model.examples)
    return parameters._replace(model=model._replace(gates=gates, examples=examples))
