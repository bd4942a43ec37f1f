"""The clients' part of a DDOME round, for blocks of small clients."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, size_in_bytes, take
from tff_algos.aggregators.mean import PlainMeanFactory
from tff_algos.aggregators.top_k import ExpertUpdates, TopKMeanFactory
from tff_algos.client import blocks
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.stacked import StackedClients
from tff_algos.core.types import Client, ClientResult
from tff_algos.methods.ddome.client import NOT_AN_ANCHOR, ClientWork, Given
from tff_algos.methods.ddome.levels import OneLevel
from tff_algos.runtime import Block, ClientHandle


def grouping(work: ClientWork, levels: OneLevel) -> Callable[..., list[list[int]]]:
    """Anchors train one expert and the others K, so they are in different blocks."""
    size = size_in_bytes(levels.shared_spec) + work.model.top_k * int(work.model.bank.sizes[0])
    return functools.partial(blocks.group, client_bytes=size, kind=_is_anchor)


def build_clients_part(
    work: ClientWork,
    levels: OneLevel,
    training: RoundConfig,
    member_spec: Client,
    shared_bytes: tuple[int, int],
) -> Callable[[Any, Any], tuple[Any, ...]]:
    """Returns a function of the state and the blocks, to call inside a federated computation. It
    gives the gate's mean update, the experts', the load and the summed reports.

    A block is handed all experts. Each of its clients takes K, and only those count as traffic.
    """
    model = work.model

    def train_block(clients: StackedClients, given: Given, experts: Update) -> Any:
        spec = tf.TensorSpec([model.top_k], tf.int32)
        keys = clients.map(lambda context: work.choose(given, context.client), spec)

        def train(held: int, is_anchor: bool) -> ClientResult:
            def for_client(context: ClientContext, keys: tf.Tensor) -> ClientResult:
                own = keys[:held], take(experts, keys[:held])
                return work.train_experts(given, *own, context, is_anchor, (0,) * held)

            return clients.train(for_client, keys)

        chose = tf.equal(clients.block.values["anchor"][0], NOT_AN_ANCHOR)
        done = tf.cond(chose, lambda: train(model.top_k, False), lambda: train(1, True))
        size = model.bank.bytes_of(keys[0])
        checked = clients.check(done, shared_bytes[0] + size, shared_bytes[1] + size)
        shared, (held,) = done.weights
        rows = tf.nest.map_structure(
            lambda one: tf.reshape(one, [-1, *one.shape[2:]]), checked.valid_rows(held)
        )
        weights = tf.repeat(checked.valid_rows(checked.weights), model.top_k)
        chosen = tf.reshape(tf.boolean_mask(keys, checked.weights > 0), [-1])
        total = tf.reduce_sum(checked.weights)
        load = levels.tally(chosen, tf.cast(chose, tf.int32), total)
        return checked.mean(shared), total, ExpertUpdates(*rows), weights, load, checked.report

    @training.computation()
    def train(training: RoundConfig, given: Given, experts: Any, block: Block) -> Any:
        clients = StackedClients(training, model.network.task, given.round, block, member_spec)
        run = functools.partial(train_block, clients, given, Update(*experts[:2]))
        return tf.function(run, autograph=False)()

    def clients_part(state: Any, cohort: Any) -> tuple[Any, ...]:
        sent = levels.send(state, cohort), tff.federated_broadcast(state.model.experts)
        shared, total, held, weights, load, report = tff.federated_map(train, (*sent, cohort))
        gate = _mean(PlainMeanFactory(), shared, total)
        experts = _mean(TopKMeanFactory(model.experts), held, weights)
        return gate, experts, tff.federated_sum(load), tff.federated_sum(report)

    return clients_part


def _mean(factory: Any, values: tff.Value, weights: tff.Value) -> tff.Value:
    process = factory.create(values.type_signature.member, weights.type_signature.member)
    return process.next(process.initialize(), values, weights).result


def _is_anchor(member: Any) -> bool:
    if isinstance(member, ClientHandle):
        return dict(member.arguments).get("anchor") is not None
    return int(member["anchor"]) != NOT_AN_ANCHOR
