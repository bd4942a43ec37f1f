"""SCAFFOLD: Karimireddy et al. 2020, arXiv:1910.06378, option II.

A local step uses `g − cᵢ + c`. After S steps at rate η, `cᵢ ← cᵢ − c + (global − θ) / (S·η)`.
"""

from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.base.options import Options
from keras_models.core.network import Network
from keras_models.core.structures import Update, flatten, size_in_bytes, unflatten
from tff_algos.aggregators.mean import PlainMeanFactory
from tff_algos.client.context import RoundConfig
from tff_algos.client.postprocess import postprocess_update
from tff_algos.core import process
from tff_algos.core.process import StatefulProcess
from tff_algos.core.types import (
    Client,
    ClientMetrics,
    ServerState,
    StatefulOutput,
    at_clients,
    client_spec,
    round_metrics,
    travelling_bytes,
)
from tff_algos.templates.averaging import supervised_update
from tff_algos.templates.method import StatefulMethod
from tff_algos.templates.setting import RunRequest


def build_scaffold(network: Network, population: int, training: RoundConfig) -> StatefulProcess:
    """The server's c is its state's `optimizer`, and a client's state is `{"control": cᵢ}`."""
    spec, member_spec = network.weight_spec, client_spec(network)
    control_spec = {"control": tf.TensorSpec([size_in_bytes(spec.trainable) // 4])}
    size = travelling_bytes(spec) + size_in_bytes(control_spec)

    @tff.tensorflow.computation(
        (spec, control_spec["control"], tf.int32), member_spec, control_spec
    )
    def train(given: Any, client: Client, own: Any) -> Any:
        weights, control, round_number = given
        context = training.client_context(client, round_number, network.task)
        drift = {"model": unflatten(control - own["control"], weights.trainable)}
        done = supervised_update(
            network,
            weights,
            context,
            adjust_gradients=lambda g: tf.nest.map_structure(tf.add, g, drift),
        )
        update = Update.between(weights, done.weights)
        step_sum = tf.cast(done.steps, tf.float32) * context.rate
        change = tf.where(step_sum > 0, -flatten(update.trainable) / step_sum - control, 0.0)
        sent = postprocess_update(
            context, (update, change), ClientMetrics.of(client, done, size, size)
        )
        kept = {"control": own["control"] + sent.weight(change)}
        return sent.value[0], sent.weight(context.examples), sent.value[1], kept, sent.report

    mean = PlainMeanFactory().create(*list(train.type_signature.result)[:2])
    start = process.build_start(
        spec, lambda: tf.zeros(control_spec["control"].shape), {"model": mean}
    )

    @tff.tensorflow.computation
    def finalize(state: ServerState, update: Update, changes: tf.Tensor) -> ServerState:
        control = state.optimizer + changes / population
        model = network.constrained(update.added_to(state.model))
        return ServerState(state.round + 1, model, control, state.aggregator)

    @tff.federated_computation(
        start.type_signature.result, *map(at_clients, (member_spec, control_spec))
    )
    def next_round(state: Any, cohort: Any, controls: Any) -> StatefulOutput:
        given = tff.federated_broadcast(
            tff.federated_zip((state.model, state.optimizer, state.round))
        )
        update, examples, change, controls, report = tff.federated_map(
            train, (given, cohort, controls)
        )
        update = mean.next(state.aggregator["model"], update, examples).result
        state = tff.federated_map(finalize, (state, update, tff.federated_sum(change)))
        metrics = tff.federated_map(round_metrics, tff.federated_sum(report))
        return StatefulOutput(state, controls, metrics)

    return StatefulProcess(start, next_round, network, network.get_weights())


class Scaffold(StatefulMethod[Options, StatefulProcess]):
    defaults: ClassVar = {"optimizer": "sgd"}  # also for pretrained models
    limitation = "its clients also send their controls, which the server must sum as they are"

    @classmethod
    def resolve_options(cls, options: Options, request: RunRequest) -> Options:
        if request.local.optimizer != "sgd" or request.local.momentum:
            raise InputError("scaffold needs plain SGD. Leave out --optimizer and --momentum.")
        return options

    def build(self) -> StatefulProcess:
        setting = self.setting
        network = Network(setting.start_model())
        self._zeros = np.zeros(size_in_bytes(network.weight_spec.trainable) // 4, np.float32)
        return build_scaffold(network, len(setting.population.ids), setting.training)

    def new_client_state(self, number: int) -> Any:
        return {"control": self._zeros}
