"""FedAvg: McMahan et al. 2017, "Communication-Efficient Learning of Deep Networks from
Decentralized Data", arXiv:1602.05629.

FedProx, FedOpt, SWA and model soups follow. Each replaces one part of FedAvg.
"""

import dataclasses
from typing import Any, Literal

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.options import Options, option
from keras_models.core.network import ModelFn, Network
from keras_models.core.structures import Update, Weights, apply_flat_update, flatten
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import METRICS, for_task, main_metric
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.step import Groups, Optimizer
from tff_algos.core.types import ClientResult
from tff_algos.options.local import SILO_DEFAULTS, LocalOptions
from tff_algos.rounds.process import Process
from tff_algos.templates.averaging import AveragingMethod, AveragingRound, supervised_update
from tff_algos.templates.method import OptionsT
from tff_algos.templates.setting import RunRequest


def build_fedavg(
    model_fn: ModelFn,
    *,
    local: LocalOptions | None = None,
    seed: int = 0,
    aggregator: tff.aggregators.WeightedAggregationFactory | None = None,
    server_optimizer: Optimizer | None = None,
    strategy: tf.distribute.Strategy | None = None,
    task: str | None = None,
    loss: Loss | None = None,
) -> Process:
    """Builds FedAvg: clients train the server's model, and their updates are averaged by examples.

    Args:
        model_fn: Returns a built Keras model. Training starts from its weights.
        local: How each client trains.
        seed: Decides the clients' shuffles and dropout.
        aggregator: A `tff.aggregators` factory that replaces the weighted mean.
        server_optimizer: A `tff.learning.optimizers` optimizer that applies the mean update. By
            default the update is added as it is.
        strategy: A `tf.distribute` strategy that splits each batch over devices.
        task: What the model predicts. By default, classes.
        loss: The name of a Keras loss, or a function, that replaces the task's loss.

    Returns:
        A `LearningProcess` with `next: (S@SERVER, {<id, x[?, ...], y[?]>}@CLIENTS ->
        <state=S@SERVER, metrics@SERVER>)`. Its `get_model_weights` gives `Weights(trainable,
        statistics, frozen)`, which `process.network.set_weights` writes into the Keras model.
    """
    network = Network(for_task(model_fn, task, loss)())
    round = AveragingRound(network, aggregator=aggregator, server_optimizer=server_optimizer)
    return Process(round, RoundConfig(local or LocalOptions(), seed, strategy))


class FedAvg(AveragingMethod[OptionsT]):
    client_update = staticmethod(supervised_update)
    trains_in_blocks = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedProxOptions(Options):
    mu: float = option(
        0.01, "μ, in the term μ/2 · ‖θ − global model‖² that the loss adds.", least=0
    )


def proximal_update(
    network: Network, weights: Weights, context: ClientContext, mu: float
) -> ClientResult:
    def pull(groups: Groups) -> tf.Tensor:
        pairs = zip(groups["model"], weights.trainable, strict=True)
        return mu * tf.add_n([tf.nn.l2_loss(local - shared) for local, shared in pairs])

    return supervised_update(network, weights, context, penalty=pull)


class FedProx(AveragingMethod[FedProxOptions]):
    """FedProx (Li et al. 2020, arXiv:1812.06127) pulls each client towards the global model."""

    options_class = FedProxOptions
    trains_in_blocks = True

    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        return proximal_update(network, weights, context, self.options.mu)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedOptOptions(Options):
    server_optimizer: Literal["momentum", "adam", "yogi"] = option(
        "adam", "The server's optimizer. It treats the mean update as a negative gradient."
    )
    server_learning_rate: float | None = option(
        None, "Its learning rate. By default 1 for momentum, and 0.003 for adam and yogi.", least=0
    )
    server_momentum: float = option(0.9, "Its momentum, or β₁ for adam and yogi.", least=0, below=1)
    adaptivity: float = option(
        0.001, "τ, which adam and yogi add to their denominator.", least=1e-12
    )


class FedOpt(FedAvg[FedOptOptions]):
    """FedOpt (Reddi et al. 2021, arXiv:2003.00295) applies the mean update with an optimizer."""

    options_class = FedOptOptions

    def server_optimizer(self) -> Optimizer:
        options, optimizers = self.options, tff.learning.optimizers
        kind, rate = options.server_optimizer, options.server_learning_rate
        if rate is None:
            rate = 1.0 if kind == "momentum" else 0.003
        if kind == "momentum":
            return optimizers.build_sgdm(rate, options.server_momentum or None)
        build = optimizers.build_adam if kind == "adam" else optimizers.build_yogi
        return build(rate, options.server_momentum, 0.99, options.adaptivity)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwaOptions(Options):
    snapshots: int = option(4, "Checkpoints to average, one every --local_epochs.", least=1)


class Swa(AveragingMethod[SwaOptions]):
    """In SWA (Izmailov et al. 2018, arXiv:1803.05407) a client averages one run's checkpoints."""

    options_class = SwaOptions
    defaults = SILO_DEFAULTS

    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        snapshots = self.options.snapshots

        def share_of(trained: ClientResult) -> Any:
            update = Update.between(weights, ClientResult.of(trained, weights).weights)
            return tf.nest.map_structure(lambda tensor: tensor / snapshots, (update, trained.loss))

        def train_on(number: tf.Tensor, last: ClientResult, mean: Any) -> Any:
            start = ClientResult.of(last, weights).weights
            trained = context.fold_in(number).train_model(
                network, start, optimizer_states=last.weights.optimizer_states
            )
            return number + 1, trained, tf.nest.map_structure(tf.add, mean, share_of(trained))

        first = context.train_model(network, weights)
        _, _, (update, loss) = tf.while_loop(
            lambda number, *_: number < snapshots, train_on, (1, first, share_of(first))
        )
        return ClientResult(update.added_to(weights), loss, snapshots * first.steps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoupsOptions(Options):
    ingredients: int = option(
        4, "How many fine-tunings, of --local_epochs each, to average.", least=1
    )
    rate_spread: float = option(
        3.0,
        "Their rates range from --learning_rate divided by this to multiplied by this.",
        least=1,
    )
    soup: Literal["uniform", "greedy"] = option(
        "uniform", "greedy adds a fine-tuning only if the score on held-out rows does not fall."
    )
    holdout_share: float = option(
        0.1, "Share of a client's rows that greedy holds out.", least=0.01, below=1
    )


class Soups(AveragingMethod[SoupsOptions]):
    """In model soups (Wortsman et al. 2022, arXiv:2203.05482) a client averages several runs."""

    options_class = SoupsOptions
    defaults = SILO_DEFAULTS

    @classmethod
    def resolve_options(cls, options: SoupsOptions, request: RunRequest) -> SoupsOptions:
        if options.soup == "greedy":
            request.population.check_holdout(options.holdout_share)
        return options

    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        options, count = self.options, self.options.ingredients
        if is_greedy := options.soup == "greedy":
            context, (x, y) = context.hold_out(options.holdout_share)

        @tf.autograph.experimental.do_not_convert
        def fine_tune(number: tf.Tensor) -> Any:
            exponent = (2 * tf.cast(number, tf.float32) - count + 1) / max(count - 1, 1)  # -1 to 1
            rates = {"model": context.optimizer(options.rate_spread**exponent)}
            done = supervised_update(network, weights, context.fold_in(number), optimizers=rates)
            return flatten(Update.between(weights, done.weights)), done.loss, done.steps

        @tf.autograph.experimental.do_not_convert
        def score(flat: tf.Tensor) -> tf.Tensor:
            scores = network.score(apply_flat_update(weights, flat), x, y, context.offset)
            value = METRICS[metric := main_metric(network.task.kind)].sign * scores[metric]
            return tf.where(tf.math.is_nan(value), tf.zeros_like(value), value)  # NaN without rows

        updates, losses, steps = tf.map_fn(
            fine_tune, tf.range(count), fn_output_signature=(tf.float32, tf.float32, tf.int32)
        )
        mean = greedy_mean(updates, score) if is_greedy else tf.reduce_mean(updates, 0)
        soup = apply_flat_update(weights, mean)
        return ClientResult(soup, tf.reduce_mean(losses), tf.reduce_sum(steps))


def greedy_mean(vectors: tf.Tensor, score: Any) -> tf.Tensor:
    """Returns the greedy soup: vectors are tried best first, and kept if the mean gets no worse."""
    scores = tf.map_fn(score, vectors, fn_output_signature=tf.float64)
    ranked = tf.gather(vectors, tf.argsort(-scores, stable=True))

    def consider(kept: Any, vector: tf.Tensor) -> Any:
        mean, size, best = kept
        tried = mean + (vector - mean) / (size + 1)
        tried_score = score(tried)
        return tf.cond(tried_score >= best, lambda: (tried, size + 1, tried_score), lambda: kept)

    return tf.foldl(consider, ranked[1:], (ranked[0], tf.ones([]), tf.reduce_max(scores)))[0]
