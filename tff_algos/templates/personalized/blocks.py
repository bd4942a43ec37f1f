"""Trains a block of small clients whose personal models have one architecture."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import size_in_bytes
from keras_models.personalized.parts import PersonalModels
from tff_algos.client import blocks
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.stacked import StackedClients
from tff_algos.core.types import ClientResult, client_spec
from tff_algos.runtime import Block, ClientHandle
from tff_algos.templates.personalized.client import PersonalWork


def suits(models: PersonalModels, work: PersonalWork, training: RoundConfig) -> bool:
    return work.trains_in_blocks and all(
        blocks.suits(network, training) for one in models.members for network in one.whole_networks
    )


def grouping(
    models: PersonalModels, architecture_of: Mapping[int, int]
) -> Callable[..., list[list[int]]]:
    def architecture(_: Any, state: Any) -> int:
        is_stored = isinstance(state, ClientHandle)
        return architecture_of[state.client] if is_stored else int(state["architecture"])

    largest = max(size_in_bytes(one.parameter_spec.model) for one in models.members)
    return functools.partial(
        blocks.group, client_bytes=largest, graphs=len(models.members), kind=architecture
    )


def build_training(
    models: PersonalModels, work: PersonalWork, training: RoundConfig, traffic: int
) -> tff.Computation:
    """`(server model, round, Block, Block of states -> <states, update, weight, ClientMetrics>)`,
    where the states have a row for each client."""
    member_spec = client_spec(models.network)
    specs = models.server_spec, tf.int32, Block.spec(member_spec), Block.spec(models.state_spec)

    def train_as(index: int, clients: StackedClients, server_model: Any, states: Any) -> Any:
        def for_client(context: ClientContext, flat: tf.Tensor) -> ClientResult:
            parts = models.parts(index, server_model, flat)
            done = work.train(models.members[index], parts, context, frozen=())
            shared = {name: done.weights[name] for name in models.sharing}
            upload = work.upload(dict(server_model["shared"]), shared, context)
            return done._replace(weights=(upload.value, models.pack(done.weights)))

        before = tf.reshape(states["weights"], [-1, len(models.starts[index])])
        done = clients.train(for_client, before)
        checked, (updates, after) = clients.check(done, traffic, traffic), done.weights
        kept = tf.where(checked.is_valid[:, None], after, before)
        kept = tf.compat.v1.placeholder_with_default(kept, [None, None])  # as in every branch
        total = tf.reduce_sum(checked.weights)
        return {**states, "weights": kept}, checked.mean(updates), total, checked.report

    @training.computation(*specs)
    def train(
        training: RoundConfig, server_model: Any, round_number: Any, block: Block, states: Block
    ) -> Any:
        clients = StackedClients(training, models.network.task, round_number, block, member_spec)
        branches = [
            functools.partial(train_as, index, clients, server_model, states.values)
            for index in range(len(models.members))
        ]
        run = functools.partial(tf.switch_case, states.values["architecture"][0], branches)
        return tf.function(lambda: run(), autograph=False)()

    return train
