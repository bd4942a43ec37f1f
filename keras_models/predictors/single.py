"""Predictors that route nothing: one model, an ensemble, or a model for each kind of device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network, in_batches
from keras_models.core.structures import Weights, specs_of
from keras_models.experts import routing
from keras_models.predictors.base import Forward, Parameters, Prediction, Predictor, RunModel

Gate = dict[str, tf.Tensor]


class SingleModel(Predictor):
    """Predicts with one model that all clients share."""

    ignores_other_rows = True

    def __init__(self, network: Network, *, adapt: bool) -> None:
        super().__init__(network, adapt)
        fixed = {"label_mix": tf.TensorSpec([network.classes])}
        self.parameter_spec = Parameters(network.weight_spec, fixed)

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        return self._predict(parameters, self._logits(parameters.model, x))

    def forward(self, parameters: Parameters, x: tf.Tensor, experts: Any = None) -> Forward:
        logits, features = self._run(parameters.model, x)
        return Forward(logits, features, {}, {})

    def _run(self, model: Any, x: tf.Tensor) -> list[tf.Tensor]:
        """Returns the logits and the features."""
        return self._split(self._logits_and_features(model, x))

    def _logits(self, model: Any, x: tf.Tensor) -> tf.Tensor:
        return self.network.infer(model, x)


class Members(NamedTuple):
    stacked: Weights
    shares: Any  # float32[members], summing to 1


class Ensemble(SingleModel):
    """Predicts the weighted mean of several models' predictions."""

    def __init__(self, network: Network, members: int, *, adapt: bool) -> None:
        super().__init__(network, adapt=adapt)
        stacked = routing.stacked_spec(network.weight_spec, members)
        model = Members(stacked, tf.TensorSpec([members]))
        self.parameter_spec = self.parameter_spec._replace(model=model)

    def _run(self, model: Members, x: tf.Tensor) -> list[tf.Tensor]:
        logits, features = self._split(_map_members(self._logits_and_features, model, x))
        mean_features = tf.einsum("m,mrw->rw", model.shares, features)
        return [self.task.average(logits, model.shares), mean_features]

    def _logits(self, model: Members, x: tf.Tensor) -> tf.Tensor:
        return self.task.average(_map_members(self.network.infer, model, x), model.shares)


class Prototypes(Predictor):
    """Holds a predictor for each kind of device, and the training clients that use each."""

    def __init__(self, predictors: dict[str, Predictor], clients: dict[str, list[int]]) -> None:
        first = next(iter(predictors.values()))
        super().__init__(first.network, adapt=False)
        self._predictors, self._clients = predictors, clients
        models = {name: predictor.stored_spec.model for name, predictor in predictors.items()}
        self.parameter_spec = first.stored_spec._replace(model=models)

    def models(self, stored: Parameters) -> dict[str | None, RunModel]:
        def model(name: str, predictor: Predictor) -> RunModel:
            parameters = predictor.complete(stored._replace(model=stored.model[name]))
            return RunModel(predictor, parameters, self._clients[name])

        return {name: model(name, predictor) for name, predictor in self._predictors.items()}


def _map_members(
    run: Callable[[Weights, tf.Tensor], tf.Tensor], model: Members, x: tf.Tensor
) -> tf.Tensor:
    return tf.map_fn(
        lambda index: run(routing.take_experts(model.stacked, index), x),
        tf.range(tf.size(model.shares)),
        fn_output_signature=tf.float32,
    )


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
    """FedMix's ensemble, which weights its members for each row by the mean of the server's gates.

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
