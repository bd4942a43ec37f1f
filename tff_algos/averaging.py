"""The round of every method with one shared model: distribute, work, aggregate, finalize."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.network import Network, Weights, derive_seed
from tff_algos import local_training, rounds
from tff_algos.local_training import Optimizer
from tff_algos.options import LocalOptions
from tff_algos.rounds import Client, Process, Report, ServerState, Update

# (the broadcast weights, a client, its seed) -> (its own weights, its mean loss)
ClientWork = Callable[[Weights, Client, tf.Tensor], tuple[Weights, tf.Tensor]]


def supervised_work(
    network: Network,
    local: LocalOptions,
    strategy: tf.distribute.Strategy | None = None,
    optimizer: Optimizer | None = None,
) -> ClientWork:
    """Plain local training on cross-entropy, by default with the SGD that `local` describes."""

    def work(weights: Weights, client: Client, seed: tf.Tensor) -> tuple[Weights, tf.Tensor]:
        offset = rounds.logit_offset(client, network, local)

        def loss(groups: Any, statistics: Any, batch: Any, step_seed: tf.Tensor) -> Any:
            x, y = batch
            output = network(Weights(groups["model"], statistics, weights.frozen), x, step_seed)
            fit = local_training.cross_entropy(y, output.logits + offset)
            return fit + output.penalty, output.statistics

        trained = local_training.train(
            loss,
            {"model": weights.trainable},
            weights.statistics,
            (client["x"], client["y"]),
            optimizers={"model": optimizer or rounds.local_optimizer(local)},
            epochs=local.local_epochs,
            batch_size=local.batch_size,
            seed=seed,
            strategy=strategy,
        )
        return Weights(trained.groups["model"], trained.statistics, weights.frozen), trained.loss

    return work


def build_averaging(network: Network, work: ClientWork, **settings: Any) -> Process:
    """`next: (S@SERVER, {<id, x, y>}@CLIENTS -> <state=S@SERVER, metrics@SERVER>)`"""
    start, run_round = build_round(network, work, **settings)

    @tff.federated_computation(
        start.type_signature.result, rounds.at_clients(rounds.client_spec(network))
    )
    def next_round(state: Any, cohort: Any) -> Any:
        state, total, _, _ = run_round(state, cohort)
        metrics = tff.federated_map(rounds.round_metrics, total)
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    return Process(start, next_round, network, network.get_weights())


def build_round(
    network: Network,
    work: ClientWork,
    *,
    seed: int,
    aggregator: tff.aggregators.WeightedAggregationFactory | None = None,
    server_optimizer: Optimizer | None = None,
) -> tuple[tff.Computation, Callable[[Any, Any], Any]]:
    """The first state, and a round to call inside a federated computation.

    The round gives the new state, the summed reports, and each client's update and examples.
    """
    spec = network.weight_spec
    optimizer = server_optimizer or tff.learning.optimizers.build_sgdm(1.0)
    model_bytes = rounds.travelling_bytes(spec)

    @tff.tensorflow.computation(spec, tf.int32, rounds.client_spec(network))
    def train(weights: Weights, round_number: tf.Tensor, client: Client) -> Any:
        trained, loss = work(weights, client, derive_seed(seed, round_number, client["id"]))
        report = Report.of(client, loss, model_bytes, model_bytes)
        return Update.between(weights, trained), tf.cast(report.examples, tf.float32), report

    factory = aggregator or tff.aggregators.MeanFactory(no_nan_division=True)
    mean = factory.create(*list(train.type_signature.result)[:2])
    start = rounds.build_start(spec, lambda: optimizer.initialize(spec.trainable), {"model": mean})

    @tff.tensorflow.computation
    def finalize(state: ServerState, update: Update, aggregator: Any, total: Report) -> ServerState:
        moments, new = rounds.apply_update(optimizer, state.optimizer, state.model, update)
        stepped = (Weights(new.trainable, new.statistics, state.model.frozen), moments)
        model, moments = rounds.when(total.examples > 0, stepped, (state.model, state.optimizer))
        return ServerState(state.round + 1, model, moments, {"model": aggregator})

    def run_round(state: Any, cohort: Any) -> Any:
        weights = tff.federated_broadcast(state.model)
        round_number = tff.federated_broadcast(state.round)
        update, examples, report = tff.federated_map(train, (weights, round_number, cohort))
        averaged = mean.next(state.aggregator["model"], update, examples)
        total = tff.federated_sum(report)
        state = tff.federated_map(finalize, (state, averaged.result, averaged.state, total))
        return state, total, update, examples

    return start, run_round
