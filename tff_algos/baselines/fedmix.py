"""FedMix: Reisser et al. 2021, "Federated Mixture of Experts", arXiv:2107.06724.

Every client trains all M experts and a private gate p(z | x). A shared table q(z | label) weighs
each expert's loss, and weighs the client in each expert's average. A client predicts with its own
gate, and a new client with the mean output of the gates that the server holds.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, Weights, size_in_bytes, specs_of, stack
from keras_models.experts import routing
from keras_models.predictors.gated import GatedMembers, new_gate
from keras_models.predictors.single import Members
from tff_algos.client.context import ClientContext, RoundConfig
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
    when,
)
from tff_algos.templates.method import ModelDescription, StatefulMethod
from tff_algos.templates.setting import RunRequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedMixOptions(Options):
    experts: int = option(5, "M, the number of experts.", least=1)
    entropy_bonus: float = option(0.8, "β. Larger keeps the table nearer uniform.", least=1e-3)
    damping: float = option(0.99, "γ: the share of the table that a step keeps.", least=0, below=1)
    served_gates: int = option(
        100,
        "How many clients' gates the server keeps. With 0, no gate is sent or used to predict.",
        least=0,
    )


def _train(
    network: Network,
    stacked: Weights,
    table: Any,
    gate: Any,
    context: ClientContext,
    options: FedMixOptions,
) -> Any:
    before = [routing.take_experts(stacked, index) for index in range(options.experts)]

    def loss(groups: Any, carried: Any, batch: Any, seed: tf.Tensor) -> Any:
        (statistics, table), (x, y), gate = carried, batch, groups["gate"]
        outputs = [
            network(Weights(own, statistics[at], stacked.frozen), x, derive_seed(seed, at))
            for at, own in enumerate(groups["experts"])
        ]
        blend = tf.unstack(tf.nn.softmax(gate["blend"]))
        features = tf.add_n([b * one.features for b, one in zip(blend, outputs, strict=True)])
        labels = tf.one_hot(y, network.classes)
        fits = [tf.nn.log_softmax(one.logits + context.offset) * labels for one in outputs]
        # log p(y, z | x), [rows, experts]
        joint = tf.nn.log_softmax(features @ gate["kernel"] + gate["bias"])
        joint += tf.stack([tf.reduce_sum(fit, axis=1) for fit in fits], axis=1)
        by_label = tf.math.unsorted_segment_mean(joint, y, network.classes)
        best = tf.stop_gradient(tf.nn.softmax(by_label / options.entropy_bonus))
        table += (1 - options.damping) * tf.reduce_max(labels, axis=0)[:, None] * (best - table)
        bound = context.mean_loss(tf.reduce_sum(tf.gather(table, y) * joint, 1), y, network.classes)
        penalty = tf.add_n([one.penalty for one in outputs])
        return penalty - bound, ([one.statistics for one in outputs], table)

    groups = {"experts": [one.trainable for one in before], "gate": gate}
    trained = context.train(loss, groups, ([one.statistics for one in before], table))
    after = zip(trained.weights.groups["experts"], trained.weights.statistics[0], strict=True)
    return stack([Update.between(*pair) for pair in zip(before, after, strict=True)]), trained


def build_fedmix(
    network: Network, label_mix: np.ndarray, options: FedMixOptions, training: RoundConfig
) -> StatefulProcess:
    """Builds FedMix. The server state's `optimizer` holds the table, and a client's state is its
    gate."""
    m, classes = options.experts, network.classes
    # Random, since experts that start alike would otherwise stay alike.
    first_table = (
        np.random.default_rng(training.seed).dirichlet([5] * m, classes).astype(np.float32)
    )
    model: Any = Members(
        routing.stack_experts([network.get_weights()] * m), label_mix @ first_table
    )
    if places := options.served_gates:
        gates = {name: np.stack([one] * places) for name, one in new_gate(network, m).items()}
        model = GatedMembers(model.stacked, model.shares, gates, np.zeros(places, np.float32))
    spec, member_spec = specs_of(model), client_spec(network)
    gate_spec, size = (
        specs_of(new_gate(network, m)),
        m * travelling_bytes(network.weight_spec),
    )

    @tff.tensorflow.computation(
        (spec.stacked, specs_of(first_table), tf.int32), member_spec, gate_spec
    )
    def train(given: Any, client: Client, gate: Any) -> Any:
        stacked, table, round_number = given
        context = training.client_context(client, round_number, network.task)
        updates, trained = _train(network, stacked, table, gate, context, options)
        # Its rows of each label that each expert takes, [classes, experts]
        rows = (
            tf.reduce_sum(tf.one_hot(client["y"], classes), 0)[:, None]
            * trained.weights.statistics[1]
        )
        sums: Any = (_by_expert(tf.multiply, updates, tf.reduce_sum(rows, axis=0)), rows)
        new_gate, size_up = trained.weights.groups["gate"], size
        if places:
            # Clients that have the same place overwrite each other, or in one round are averaged.
            examples = tf.one_hot(client["id"] % places, places) * tf.reduce_sum(rows)
            placed = {name: tf.tensordot(examples, one, 0) for name, one in new_gate.items()}
            sums, size_up = (*sums, placed, examples), size + size_in_bytes(gate_spec)
        sent = postprocess_update(
            context, sums, ClientMetrics.of(client, trained, size, size_up), kept=new_gate
        )
        return sent.value, when(sent.is_valid, new_gate, dict(gate)), sent.report

    @tff.tensorflow.computation
    def finalize(state: ServerState, sums: Any) -> ServerState:
        updates, rows, *gates = sums
        update = _by_expert(tf.math.divide_no_nan, updates, tf.reduce_sum(rows, axis=0))
        of_label = tf.reduce_sum(rows, axis=1, keepdims=True)
        table = tf.where(of_label > 0, tf.math.divide_no_nan(rows, of_label), state.optimizer)
        shares = tf.linalg.matvec(table, label_mix, transpose_a=True)
        stacked = network.constrained(update.added_to(state.model.stacked), stacked=True)
        model = state.model._replace(stacked=stacked, shares=shares)
        if places:
            model = _with_new_gates(model, *gates)
        return ServerState(state.round + 1, model, table, state.aggregator)

    start = process.build_start(spec, lambda: tf.constant(first_table), {})

    @tff.federated_computation(
        start.type_signature.result, *map(at_clients, (member_spec, gate_spec))
    )
    def next_round(state: Any, cohort: Any, gates: Any) -> StatefulOutput:
        given = tff.federated_zip((state.model.stacked, state.optimizer, state.round))
        sums, gates, report = tff.federated_map(
            train, (tff.federated_broadcast(given), cohort, gates)
        )
        state = tff.federated_map(finalize, (state, tff.federated_sum(sums)))
        metrics = tff.federated_map(round_metrics, tff.federated_sum(report))
        return StatefulOutput(state, gates, metrics)

    return StatefulProcess(start, next_round, network, model)


def _with_new_gates(model: GatedMembers, sums: Any, examples: tf.Tensor) -> GatedMembers:
    def renewed(name: str) -> tf.Tensor:
        weights = routing.by_expert(examples, sums[name])
        return tf.where(weights > 0, sums[name] / weights, model.gates[name])

    gates = {name: renewed(name) for name in sums}
    return model._replace(gates=gates, examples=tf.where(examples > 0, examples, model.examples))


def _by_expert(operation: Any, stacked: Update, numbers: tf.Tensor) -> Update:
    return tf.nest.map_structure(
        lambda rows: operation(rows, routing.by_expert(numbers, rows)), stacked
    )


class FedMix(StatefulMethod[FedMixOptions, StatefulProcess]):
    options_class = FedMixOptions
    tasks, task_limitation = ("classification",), "it assigns each class to experts"
    takes_loss = False  # its objective is a bound on the likelihood
    limitation = "its clients also send their label counts, which weigh their updates"

    @classmethod
    def resolve_options(cls, options: FedMixOptions, request: RunRequest) -> FedMixOptions:
        places = min(options.served_gates, max(request.population.ids) + 1)
        return dataclasses.replace(options, served_gates=places)

    def build(self) -> StatefulProcess:
        setting = self.setting
        network = Network(setting.start_model())
        return build_fedmix(network, setting.population.label_mix, self.options, setting.training)

    def new_client_state(self, number: int) -> Any:
        return new_gate(self.process.network, self.options.experts)

    def describe_model(self) -> ModelDescription:
        description = super().describe_model()
        description.predictor.update(kind="ensemble", members=self.options.experts)
        if self.options.served_gates:
            description.predictor.update(kind="gated", gates=self.options.served_gates)
        return description
