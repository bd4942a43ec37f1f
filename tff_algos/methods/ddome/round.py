"""DDOME's round: send the gate, select experts, train, aggregate, update."""

import dataclasses
import functools
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, Weights, size_in_bytes
from keras_models.experts.bank import ExpertBank
from keras_models.experts.routing import Mixture
from tff_algos import runtime
from tff_algos.aggregators.top_k import SumFactory
from tff_algos.client import blocks
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.client.postprocess import postprocess_update
from tff_algos.core import process
from tff_algos.core.types import Client, ClientMetrics, ServerState, at_clients, client_spec
from tff_algos.methods.ddome import stacks
from tff_algos.methods.ddome.aggregator import DdomeAggregator
from tff_algos.methods.ddome.blocks import build_clients_part, grouping
from tff_algos.methods.ddome.cache import cache_spec
from tff_algos.methods.ddome.client import NOT_AN_ANCHOR, ClientWork, Given
from tff_algos.methods.ddome.extensions import Extensions
from tff_algos.methods.ddome.levels import OneLevel, TwoLevels

_DEMAND_MEMORY = 0.9


class SparseOutput(NamedTuple):
    state: Any  # without the experts and their optimizer's state
    changed: Any  # for each architecture, the new rows of those two, as `ExpertUpdates`
    client_states: Any  # with a cache
    metrics: Any


def build_round(
    work: ClientWork,
    extensions: Extensions,
    optimizer: Optimizer,
    sum_factory: SumFactory | None,
    training: RoundConfig,
) -> tuple[tff.Computation, tff.Computation]:
    """Returns the first state from a `Mixture`, and a round.

    A sparse round returns a `SparseOutput`. With a cache, it also takes the clients' states.
    """
    predictor, transport, aggregation = work.model, work.transport, training.aggregation
    bank, sparse, m = predictor.bank, bool(extensions.sparse_flag), predictor.experts
    levels = OneLevel(predictor, optimizer)
    if extensions.groups:
        levels = TwoLevels(predictor, optimizer, extensions.group_rounds)
    server = _Server(work, levels, optimizer, sparse)
    shared_spec = levels.shared_spec
    aggregation.check_statistics([one.statistics for one in (shared_spec, *bank.row_specs)])
    means = DdomeAggregator(aggregation, sum_factory, levels.upload_spec, transport, bank)
    shared_down = size_in_bytes(shared_spec) + 4 * m * bool(work.options.balance)
    wide, shared_up = means.wide, aggregation.upload_bytes(shared_spec)
    every_expert = [stack[:2] for stack in bank.stacks(bank.spec)]
    most_up = shared_up + aggregation.upload_bytes(every_expert, stacked=True)
    member_spec = {
        **client_spec(predictor.network),
        "anchor": tf.TensorSpec([], tf.int32),
        "embedding": tf.TensorSpec([None, predictor.embedding_width]),
        **({"budget": tf.TensorSpec([], tf.int64)} if bank.is_mixed else {}),
    }

    @tff.tensorflow.computation
    def choose(given: Given, client: Client) -> tf.Tensor:
        return tf.ensure_shape(work.choose(given, client), [predictor.top_k])

    @training.computation()
    def train(
        training: RoundConfig, given: Given, keys: tf.Tensor, sent: Any, client: Client, cache: Any
    ) -> Any:
        experts, experts_down, cache = transport.receive(sent, keys, cache)
        context = training.client_context(client, given.round, predictor.network.task)
        result = work.train(given, keys, experts, context)
        shared, updates = result.weights
        up = most_up if wide else shared_up + bank.bytes_of(keys)
        report = ClientMetrics.of(client, result, shared_down + experts_down, up)
        checked = postprocess_update(context, (shared, [one.values for one in updates]), report)
        (shared, rows), examples = checked.value, checked.weight(context.examples)
        updates = [one._replace(values=own) for one, own in zip(updates, rows, strict=True)]
        chose = tf.cast(tf.equal(client["anchor"], NOT_AN_ANCHOR) & (examples > 0), tf.int32)
        upload = levels.upload(shared, given), bank.joined(updates), examples
        return upload, checked.report, levels.tally(keys, chose, examples), cache

    finalize, summarize = map(tff.tensorflow.computation, (server.finalize, server.metrics))

    def run_round(state: Any, cohort: Any, caches: Any) -> SparseOutput:
        given = levels.send(state, cohort)
        keys = tff.federated_map(choose, (given, cohort))
        versions = state.optimizer["versions"] if sparse else None
        held = transport.send(state.model.experts, versions, keys, caches)
        upload, report, tally, caches = tff.federated_map(
            train, (given, keys, held, cohort, caches)
        )

        aggregator, shared, experts, tally = means.next(state.aggregator, upload, tally)
        total = aggregation.total(report, shared_down + int(bank.sizes.sum()), most_up)
        state, changed = tff.federated_map(finalize, (state, shared, experts, aggregator, tally))
        return SparseOutput(state, changed, caches, tff.federated_map(summarize, (total, tally)))

    def without_caches(state: Any, cohort: Any) -> Any:
        output = run_round(state, cohort, tff.federated_value((), tff.CLIENTS))
        if sparse:
            return output._replace(client_states=())
        return tff.learning.templates.LearningProcessOutput(output.state, output.metrics)

    start = process.build_start(
        predictor.parameter_spec.model, server.initial_state, means.processes
    )
    types = start.type_signature.result, at_clients(member_spec)
    if extensions.cached_experts:
        return start, tff.federated_computation(run_round, *types, at_clients(cache_spec(bank)))
    next_round = tff.federated_computation(without_caches, *types)

    def build_for_blocks() -> tff.Computation:
        traffic = shared_down, shared_up
        clients_part = build_clients_part(work, levels, training, member_spec, traffic)

        @tff.federated_computation(types[0], at_clients(runtime.Block.spec(member_spec)))
        def on_blocks(state: Any, cohort: Any) -> Any:
            shared, experts, load, total = clients_part(state, cohort)
            stepped = tff.federated_map(finalize, (state, shared, experts, state.aggregator, load))
            metrics = tff.federated_map(summarize, (total, load))
            return tff.learning.templates.LearningProcessOutput(stepped[0], metrics)

        return on_blocks

    if not (sparse or wide or extensions.groups) and blocks.suits(predictor.network, training):
        runtime.offer_blocks(next_round, build_for_blocks, grouping(work, levels))
    return start, next_round


@dataclasses.dataclass(frozen=True)
class _Server:
    """The server's arithmetic. Each expert has optimizer state of its own, which rests while
    nobody holds it."""

    work: ClientWork
    levels: OneLevel
    optimizer: Optimizer
    sparse: bool

    def initial_state(self) -> dict[str, Any]:
        bank = self.work.model.bank
        moments = [
            stacks.repeated(self.optimizer.initialize(spec.trainable), count)
            for spec, count in zip(bank.row_specs, bank.counts, strict=True)
        ]
        return {
            "demand": tf.fill([bank.experts], 1 / bank.experts)
            if self.work.options.balance
            else (),
            "experts": bank.joined(moments),
            "gate": self.levels.initial_state(),
            **({"versions": tf.zeros([bank.experts], tf.int32)} if self.sparse else {}),
        }

    def finalize(
        self, state: ServerState, shared: Any, held: Any, aggregator: Any, tally: Any
    ) -> tuple[ServerState, Any]:
        """Returns the new state. That of a sparse round lacks the experts, and comes with the
        rows that changed, so that no other expert is copied."""
        bank, model, old = self.work.model.bank, state.model, state.optimizer
        before, skipped = expert_stacks(bank, state), len(model.trunk.trainable)
        changed = [
            stacks.step_rows(
                self.optimizer, stack, updates, functools.partial(network.constrain, start=skipped)
            )
            for network, stack, updates in zip(
                bank.networks, before, bank.stacks(held), strict=True
            )
        ]
        keys = tf.concat([bank.key(rows.keys, at) for at, rows in enumerate(changed)], axis=0)
        gate, trunk, for_gate = self.levels.step(state, shared, tally, tf.size(keys) > 0)
        demand = _remembered(old["demand"], tally) if self.work.options.balance else ()
        kept = {"demand": demand, "experts": (), "gate": for_gate}
        experts: Any = ()
        if self.sparse:
            ones = tf.ones_like(keys)
            kept["versions"] = tf.tensor_scatter_nd_add(old["versions"], keys[:, None], ones)
        else:
            kept["experts"], new = stacks.with_rows(before[0], changed.pop())
            experts = Weights(*new, model.experts.frozen)
        state = ServerState(state.round + 1, Mixture(gate, experts, trunk), kept, aggregator)
        return state, tuple(changed)

    def metrics(self, total: ClientMetrics, tally: Any) -> dict[str, tf.Tensor]:
        """An expert's or a group's load is how many ordinary clients chose it, or in a private
        run how many clients of any kind did, with noise. The entropy is of those loads."""
        load, name = self.levels.load(tally), self.levels.load_name
        shares = _shares(load)
        return {
            **total.metrics(),
            "routing_entropy": 0.0 - tf.reduce_sum(tf.math.xlogy(shares, shares)),
            **{f"{name}_{index}": count for index, count in enumerate(tf.unstack(load))},
        }


def expert_stacks(bank: ExpertBank, state: ServerState) -> list[stacks.Stack]:
    """Returns what rounds change of each architecture's experts."""
    pairs = zip(*map(bank.stacks, (state.optimizer["experts"], state.model.experts)), strict=True)
    return [(moments, Update(*weights[:2])) for moments, weights in pairs]


def _shares(load: tf.Tensor) -> tf.Tensor:
    counts = tf.cast(load, tf.float32)
    return tf.math.divide_no_nan(counts, tf.reduce_sum(counts))


def _remembered(demand: tf.Tensor, load: tf.Tensor) -> tf.Tensor:
    moved = demand + (1 - _DEMAND_MEMORY) * (_shares(load) - demand)
    return tf.where(tf.reduce_sum(load) > 0, moved, demand)
