"""The round of every method with one shared model: broadcast, train, aggregate, update."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.structures import Update, Weights, size_in_bytes
from tff_algos import runtime
from tff_algos.analytics.queries import map_clients
from tff_algos.client import blocks
from tff_algos.client.blocks import BlockUpdate, ClientUpdate
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.client.postprocess import postprocess_update
from tff_algos.core import process
from tff_algos.core.process import Process
from tff_algos.core.types import (
    Client,
    ClientMetrics,
    ClientResult,
    ServerState,
    at_clients,
    client_spec,
    round_metrics,
    travelling_bytes,
    when,
)
from tff_algos.options.rounds import ALL_FEATURES
from tff_algos.templates.method import Method, OptionsT


def supervised_update(
    network: Network, weights: Weights, context: ClientContext, **settings: Any
) -> ClientResult:
    return ClientResult.of(context.train_model(network, weights, **settings), weights)


class AveragingMethod(Method[OptionsT, Process]):
    """A method that differs from FedAvg only in its client update or its server optimizer.

    Attributes:
        trains_in_blocks: Whether `client_update` only returns the result of one `context.train`,
            on a loss from `context.loss`. Many small clients can then train in one call.
    """

    features = ALL_FEATURES
    trains_in_blocks = False

    @abc.abstractmethod
    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        """Trains the server's `weights` on one client's rows. It is traced once, as a graph."""

    def block_update(self) -> BlockUpdate | None:
        """Returns the form of `client_update` for a block of clients, if it has one."""
        return blocks.OneRun(self.client_update) if self.trains_in_blocks else None

    def server_optimizer(self) -> Optimizer | None:
        """Returns the optimizer that applies the mean update. None adds it as it is."""
        return None

    def local_models(
        self, state: ServerState, clients: list[runtime.ClientHandle]
    ) -> list[Weights]:
        """Returns the model that each of these clients would train in the next round."""
        network = self.process.network
        shared_spec = (network.weight_spec, tf.TensorSpec([], tf.int32))

        @tff.tensorflow.computation(shared_spec, client_spec(network))
        def train(shared: tuple[Weights, tf.Tensor], client: Client) -> Weights:
            context = self.setting.training.client_context(client, shared[1], network.task)
            return self.client_update(network, shared[0], context).weights

        return map_clients(train, (state.model, state.round), clients)

    def build(self) -> Process:
        network, optimizer = Network(self.setting.start_model()), self.server_optimizer()
        return build_averaging(
            network,
            self.client_update,
            self.setting.training,
            block_update=self.block_update(),
            server_optimizer=optimizer,
        )


def build_averaging(
    network: Network,
    client_update: ClientUpdate,
    training: RoundConfig,
    *,
    block_update: BlockUpdate | None = None,
    **settings: Any,
) -> Process:
    """`next: (S@SERVER, {<id, x, y>}@CLIENTS -> <state=S@SERVER, metrics@SERVER>)`"""
    start, run_round = build_round(network, client_update, training, **settings)

    def build_next(member_spec: Any, *train: tff.Computation) -> tff.Computation:
        @tff.federated_computation(start.type_signature.result, at_clients(member_spec))
        def next_round(state: Any, cohort: Any) -> Any:
            state, total, *_ = run_round(state, cohort, *train)
            metrics = tff.federated_map(round_metrics, total)
            return tff.learning.templates.LearningProcessOutput(state, metrics)

        return next_round

    next_round = build_next(client_spec(network))
    if block_update and not settings.get("aggregator"):
        offer_blocks(next_round, build_next, network, block_update, training)
    return Process(start, next_round, network, network.get_weights())


def offer_blocks(
    computation: tff.Computation,
    build: Callable[[Any, tff.Computation], tff.Computation],
    network: Network,
    update: BlockUpdate,
    training: RoundConfig,
    *,
    with_updates: bool = False,
) -> None:
    """Lets a round run on blocks, if they suit it. `build` makes the round from the spec of a
    cohort's member and the computation that trains one."""

    def build_for_blocks() -> tff.Computation:
        train = blocks.build_training(network, update, training, with_updates=with_updates)
        return build(runtime.Block.spec(client_spec(network)), train)

    if blocks.suits(network, training):
        rows = 0 if with_updates else blocks.pooled_rows(update, training)
        size = size_in_bytes(network.weight_spec)
        group = functools.partial(blocks.group, client_bytes=size, pooled_rows=rows)
        runtime.offer_blocks(computation, build_for_blocks, group)


def build_round(
    network: Network,
    client_update: ClientUpdate,
    training: RoundConfig,
    *,
    aggregator: tff.aggregators.WeightedAggregationFactory | None = None,
    server_optimizer: Optimizer | None = None,
) -> tuple[tff.Computation, Callable[..., Any]]:
    """Builds the computation of the first state, and a round to call inside a federated
    computation.

    The round returns the new state, the summed metrics, and each client's update and example count.
    """
    spec, aggregation = network.weight_spec, training.aggregation
    aggregation.check_statistics(spec.statistics)
    optimizer = server_optimizer or tff.learning.optimizers.build_sgdm(1.0)
    traffic = travelling_bytes(spec), aggregation.upload_bytes(spec[:2])

    @training.computation(spec, tf.int32, client_spec(network))
    def train(training: RoundConfig, weights: Weights, round_number: Any, client: Client) -> Any:
        context = training.client_context(client, round_number, network.task)
        done = client_update(network, weights, context)
        update = Update.between(weights, done.weights)
        sent = postprocess_update(context, update, ClientMetrics.of(client, done, *traffic))
        return sent.value, sent.weight(context.examples), sent.report

    mean = (aggregator or aggregation.mean()).create(*list(train.type_signature.result)[:2])
    start = process.build_start(spec, lambda: optimizer.initialize(spec.trainable), {"model": mean})

    @tff.tensorflow.computation
    def finalize(
        state: ServerState, update: Update, aggregator: Any, total: ClientMetrics
    ) -> ServerState:
        moments, new = process.apply_update(optimizer, state.optimizer, state.model, update)
        stepped = (
            Weights(network.constrain(new.trainable), new.statistics, state.model.frozen),
            moments,
        )
        model, moments = when(total.examples > 0, stepped, (state.model, state.optimizer))
        return ServerState(state.round + 1, model, moments, {"model": aggregator})

    def run_round(state: Any, cohort: Any, train: tff.Computation = train) -> Any:
        weights = tff.federated_broadcast(state.model)
        round_number = tff.federated_broadcast(state.round)
        trained = tff.federated_map(train, (weights, round_number, cohort))
        update, examples, report, *of_a_block = trained
        averaged = mean.next(state.aggregator["model"], update, examples)
        total = aggregation.total(report, *traffic)
        state = tff.federated_map(finalize, (state, averaged.result, averaged.state, total))
        return state, total, *(of_a_block or (update, examples))

    return start, run_round
