"""DDOME's round: broadcast the gate, select experts, train, aggregate, update."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Tensors, Update, Weights, size_in_bytes, stack, take, view
from keras_models.experts.routing import Mixture
from tff_algos.aggregators.top_k import ExpertUpdates, SumFactory
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.client.postprocess import postprocess_update
from tff_algos.core import process
from tff_algos.core.types import Client, ClientMetrics, ServerState, at_clients, client_spec, when
from tff_algos.methods.ddome.aggregator import DdomeAggregator
from tff_algos.methods.ddome.client import NOT_AN_ANCHOR, Broadcast, ClientWork, shared_part

_DEMAND_MEMORY = 0.9


def build_round(
    work: ClientWork, optimizer: Optimizer, sum_factory: SumFactory | None, training: RoundConfig
) -> tuple[tff.Computation, tff.Computation]:
    """The first state from a `Mixture`, and a round."""
    predictor, balanced = work.model, bool(work.options.balance)
    m, k, spec = predictor.experts, predictor.top_k, predictor.parameter_spec.model
    shared_spec, expert_spec = shared_part(spec.gate, spec.trunk), _one_row(spec.experts[:2])
    aggregation, expert_bytes = training.aggregation, size_in_bytes(expert_spec)
    aggregation.check_statistics((shared_spec.statistics, expert_spec.statistics))
    means = DdomeAggregator(aggregation, sum_factory, shared_spec, spec.experts, k)
    hidden, wide = aggregation.hides_clients, means.wide
    most_down = size_in_bytes(shared_spec) + m * expert_bytes + 4 * m * balanced
    most_up = aggregation.upload_bytes(shared_spec)
    most_up += aggregation.upload_bytes(spec.experts[:2], stacked=True)
    member_spec = {
        **client_spec(predictor.network),
        "anchor": tf.TensorSpec([], tf.int32),
        "embedding": tf.TensorSpec([None, predictor.embedding_width]),
    }

    @tff.tensorflow.computation(spec.gate, member_spec)
    def choose(gate: Tensors, client: Client) -> tf.Tensor:
        return tf.ensure_shape(work.choose(gate, client), [k])

    @tff.tensorflow.computation
    def pick(experts: Weights, key: tf.Tensor) -> Update:
        return view(Update(experts.trainable, experts.statistics), key)

    @training.computation()
    def train(training: RoundConfig, given: Any, keys: tf.Tensor, held: Any, client: Client) -> Any:
        if hidden:
            held = take(held, keys)
        else:
            held = held.batch(k, drop_remainder=True).get_single_element()
        context = training.client_context(client, given[1], predictor.network.task)
        result = work.train(given[0], keys, Update(held.trainable, held.statistics), context)
        shared, updates = result.weights
        used = tf.math.count_nonzero(updates.keys >= 0)  # padding is not counted
        down = most_down if hidden else most_down - (m - used) * expert_bytes
        up = most_up if wide else most_up - (m - used) * expert_bytes
        report = ClientMetrics.of(client, result, down, up)
        sent = postprocess_update(context, (shared, updates.values), report)
        (shared, rows), examples = sent.value, sent.weight(context.examples)
        chose = tf.cast(tf.equal(client["anchor"], NOT_AN_ANCHOR) & (examples > 0), tf.int32)
        load = chose * tf.reduce_sum(tf.one_hot(keys, m, dtype=tf.int32), axis=0)
        return (shared, updates._replace(values=rows), examples), sent.report, load

    def initial_moments() -> dict[str, Any]:
        # Each expert has optimizer state of its own, which rests while nobody holds it.
        return {
            "demand": tf.fill([m], 1 / m) if balanced else (),
            "experts": stack([optimizer.initialize(expert_spec.trainable)] * m),
            "gate": optimizer.initialize(shared_spec.trainable),
        }

    start = process.build_start(spec, initial_moments, means.processes)

    @tff.tensorflow.computation
    def finalize(
        state: ServerState, shared: Update, held: ExpertUpdates, aggregator: Any, load: tf.Tensor
    ) -> ServerState:
        model, old = state.model, state.optimizer
        before = shared_part(model.gate, model.trunk)
        stepped = process.apply_update(optimizer, old["gate"], before, shared)
        for_gate, new = when(tf.size(held.keys) > 0, stepped, (old["gate"], before))
        for_experts, experts = _update_held(optimizer, old["experts"], model.experts, held)
        gate, trunk = new.trainable[: len(model.gate)], new.trainable[len(model.gate) :]
        trunk = predictor.network.constrain(trunk)
        experts = predictor.network.constrained(experts, start=len(trunk), stacked=True)
        demand = _remembered(old["demand"], load) if balanced else ()
        return ServerState(
            state.round + 1,
            Mixture(gate, experts, Weights(trunk, new.statistics, ())),
            {"demand": demand, "experts": for_experts, "gate": for_gate},
            aggregator,
        )

    @tff.federated_computation(start.type_signature.result, at_clients(member_spec))
    def next_round(state: Any, cohort: Any) -> Any:
        model = state.model
        given = Broadcast(model.gate, model.trunk, model.experts.frozen, state.optimizer["demand"])
        given = tff.federated_broadcast(tff.federated_zip((given, state.round)))
        keys = tff.federated_map(choose, (given[0].gate, cohort))
        if hidden:  # asking for K experts would tell the server which
            held = tff.federated_broadcast(tff.federated_map(_without_frozen, model.experts))
        else:
            last_key = tff.federated_value(np.int32(m - 1), tff.SERVER)
            held = tff.federated_select(keys, last_key, model.experts, pick)
        sent, report, load = tff.federated_map(train, (given, keys, held, cohort))

        aggregator, gate, experts, load = means.next(state.aggregator, sent, load)
        total = aggregation.total(report, most_down, most_up)
        state = tff.federated_map(finalize, (state, gate, experts, aggregator, load))
        return tff.learning.templates.LearningProcessOutput(
            state, tff.federated_map(_metrics, (total, load))
        )

    return start, next_round


@tff.tensorflow.computation
def _without_frozen(experts: Weights) -> Update:
    return Update(experts.trainable, experts.statistics)


@tff.tensorflow.computation
def _metrics(total: ClientMetrics, load: tf.Tensor) -> dict[str, tf.Tensor]:
    """An expert's load is how many ordinary clients chose it, or in a private run how many clients
    of any kind did, with noise. The entropy is of those loads."""
    shares = _shares(load)
    return {
        **total.metrics(),
        "routing_entropy": 0.0 - tf.reduce_sum(tf.math.xlogy(shares, shares)),
        **{f"load_{index}": count for index, count in enumerate(tf.unstack(load))},
    }


def _shares(load: tf.Tensor) -> tf.Tensor:
    counts = tf.cast(load, tf.float32)
    return tf.math.divide_no_nan(counts, tf.reduce_sum(counts))


def _remembered(demand: tf.Tensor, load: tf.Tensor) -> tf.Tensor:
    moved = demand + (1 - _DEMAND_MEMORY) * (_shares(load) - demand)
    return tf.where(tf.reduce_sum(load) > 0, moved, demand)


def _one_row(stacked: Any) -> Update:
    return Update(*tf.nest.map_structure(lambda s: tf.TensorSpec(s.shape[1:], s.dtype), stacked))


def _update_held(
    optimizer: Optimizer, moments: Any, experts: Weights, held: ExpertUpdates
) -> tuple[Any, Weights]:
    """A server step for each expert that somebody held. The others keep every bit."""
    everyone = (moments, Update(*experts[:2]))
    stepped = tf.map_fn(
        lambda one: process.apply_update(optimizer, *one),
        (*take(everyone, held.keys), held.values),
        fn_output_signature=tf.nest.map_structure(
            lambda rows: tf.TensorSpec(rows.shape[1:], rows.dtype), everyone
        ),
    )
    moments, new = tf.nest.map_structure(
        lambda rows, own: tf.tensor_scatter_nd_update(rows, held.keys[:, None], own),
        everyone,
        stepped,
    )
    return moments, Weights(new.trainable, new.statistics, experts.frozen)
