"""Local Superior Soups: Chen et al. 2024, "Local Superior Soups: A Catalyst for Model Merging in
Cross-Silo Federated Learning", arXiv:2410.23660.

Each client grows a pool of models around the broadcast one, and returns their mean. The server
averages as in FedAvg. A member of a pool is stored as a flat offset from the broadcast model g.
"""

import dataclasses
import functools
from typing import Any, ClassVar, Literal, NamedTuple

import tensorflow as tf

from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, Weights, flatten, unflatten
from keras_models.core.tensorflow_compat import vectorized_map
from tff_algos.client.context import ClientContext
from tff_algos.client.loop import Groups, repeat
from tff_algos.client.stacked import StackedClients
from tff_algos.core.types import ClientResult
from tff_algos.options.local import SILO_DEFAULTS
from tff_algos.rounds.round import Blocks, ClientOutput
from tff_algos.templates.averaging import AveragingMethod

_SCALE_ROWS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class LssOptions(Options):
    """The options of LSS. `fedweave train --method lss --help` describes each."""

    pool_size: int = option(
        4, "N, the number of models that a client trains, each for --local_epochs.", least=1
    )
    interpolation: Literal["random", "off"] = option(
        "random", "With random, each step takes its loss at a random mixture of the pool's models."
    )
    affinity: float = option(
        0.002, "λ_a, how strongly a model is pulled to the server's. 0 turns that off.", least=0
    )
    diversity: float = option(
        0.002, "λ_d, how strongly it is pushed from the pool's others. 0 turns that off.", least=0
    )
    lambda_scale: Literal["gradient", "none"] = option(
        "gradient",
        "With gradient, both λ are multiplied by the norm of the loss's gradient at the start.",
    )


class Lss(AveragingMethod[LssOptions]):
    """FedAvg in which each client returns the mean of its pool."""

    options_class = LssOptions
    protocol = "global_test"
    defaults = SILO_DEFAULTS
    presets: ClassVar = {
        "paper": {"learning_rate": 0.0005, "affinity": 3, "diversity": 3, "lambda_scale": "none"}
    }

    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        return superior_soup(network, weights, context, self.options)

    def blocks(self, network: Network) -> Blocks:
        return in_blocks(network, self.options)


class _Pool(NamedTuple):
    members: tf.Tensor  # [members, weights]
    statistics: Any
    scale: Any  # multiplies both λ
    loss_sum: Any
    steps: Any


def superior_soup(
    network: Network, start: Weights, context: ClientContext, options: LssOptions
) -> ClientResult:
    """Trains the pool one member after another, and returns its mean.

    Batch-norm statistics are not averaged. They carry over from member to member, so that the last
    are measured at points whose expectation is the returned model.
    """

    def add_member(done: tf.Tensor, pool: _Pool) -> Any:
        return done + 1, _add_member(
            network, start, options, context.fold_in(done + 1), pool
        ).weights

    pool = repeat(options.pool_size, add_member, _first_pool(network, start, options, context))
    return _soup(start, options, pool)


def in_blocks(network: Network, options: LssOptions) -> Blocks:
    """Lets clients of different sizes add each member to their pools side by side."""
    return Blocks(padded=True, step=functools.partial(_block_step, network, options))


def _block_step(
    network: Network, options: LssOptions, start: Weights, clients: StackedClients
) -> ClientOutput:
    def add_member(done: tf.Tensor, pools: _Pool) -> Any:
        add = functools.partial(_add_member, network, start, options)
        return done + 1, clients.fold_in(done + 1).train(add, pools).weights

    def output(pool: _Pool) -> ClientOutput:
        soup = _soup(start, options, pool)
        return ClientOutput({"model": Update.between(start, soup.weights)}, soup.loss, soup.steps)

    pools = clients.map(functools.partial(_first_pool, network, start, options))
    return vectorized_map(output, repeat(options.pool_size, add_member, pools))


def _first_pool(
    network: Network, start: Weights, options: LssOptions, context: ClientContext
) -> _Pool:
    g = flatten(start.trainable)
    relative = options.lambda_scale == "gradient" and (options.affinity or options.diversity)
    scale = _gradient_norm(network, start, context) if relative else 1.0
    only_g = tf.compat.v1.placeholder_with_default(tf.zeros_like(g)[None], [None, g.shape[0]])
    return _Pool(only_g, start.statistics, scale, 0.0, 0)


def _add_member(
    network: Network, start: Weights, options: LssOptions, context: ClientContext, pool: _Pool
) -> ClientResult:
    """Returns a result whose `weights` are the pool with one more member."""
    g, members, size = flatten(start.trainable), pool.members, tf.shape(pool.members)[0]
    # Affinity weighs the distance to member 0, which is g, and diversity those to all.
    pulls = options.affinity * tf.one_hot(0, size) - options.diversity / tf.cast(size, g.dtype)

    def within_pool(groups: Groups, seed: tf.Tensor) -> Groups:
        offset = groups["model"]
        if options.interpolation == "random":
            shares = convex_weights(size + 1, seed)
            offset = shares[-1] * offset + _weighted_sum(shares[:-1], members)
        return {"model": unflatten(g + offset, start.trainable)}

    def distances(groups: Groups) -> tf.Tensor:
        # Without diversity only the distance to g is needed.
        used = size if options.diversity else 1
        return weighted_distances(groups["model"], members[:used], pool.scale * pulls[:used])

    def constrain(groups: Groups) -> Groups:
        member = unflatten(g + groups["model"], start.trainable)
        return {"model": flatten(network.constrain(member)) - g}

    trained = context.train_model(
        network,
        Weights(tf.reduce_mean(members, axis=0), pool.statistics, start.frozen),
        evaluate_at=within_pool,
        constrain=constrain if network.has_constraints else None,
        penalty=distances if options.affinity or options.diversity else None,
    )
    larger = pool._replace(
        members=tf.concat([members, trained.weights.groups["model"][None]], axis=0),
        statistics=trained.weights.statistics,
        loss_sum=pool.loss_sum + trained.loss,
        steps=pool.steps + trained.steps,
    )
    return trained._replace(weights=larger)


def _soup(start: Weights, options: LssOptions, pool: _Pool) -> ClientResult:
    mean = flatten(start.trainable) + tf.reduce_mean(pool.members, axis=0)
    weights = Weights(unflatten(mean, start.trainable), pool.statistics, start.frozen)
    return ClientResult(weights, pool.loss_sum / options.pool_size, pool.steps)


def convex_weights(count: Any, seed: tf.Tensor) -> tf.Tensor:
    """Draws from Dirichlet(1), by normalising exponential draws."""
    draws = -tf.math.log(tf.random.stateless_uniform([count], seed, 1e-12, 1.0))
    return draws / tf.reduce_sum(draws)


def weighted_distances(member: tf.Tensor, pool: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns `sum_n weights[n] · ‖member − pool[n]‖`. The first member starts at a distance of 0,
    where the norm has no gradient, so a gradient of 0 is used there."""

    @tf.custom_gradient
    def total(member: tf.Tensor) -> Any:
        gaps = member - pool
        norms = tf.sqrt(tf.matmul(gaps[:, None], gaps[:, :, None])[:, 0, 0])
        slopes = tf.math.divide_no_nan(weights, norms)
        return tf.reduce_sum(weights * norms), lambda up: _weighted_sum(up * slopes, gaps)

    return total(member)


def _weighted_sum(weights: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.matmul(weights[None], rows), [-1])


def _gradient_norm(network: Network, weights: Weights, context: ClientContext) -> tf.Tensor:
    """Returns the norm of the loss's gradient. A distance's gradient has norm 1, so multiplying λ
    by this makes it a share of the loss's gradient, which means the same for any model."""
    x, y, seed = context.client["x"], context.client["y"], derive_seed(context.seed, -1)
    rows = tf.argsort(tf.random.stateless_uniform(tf.shape(y)[:1], seed))[
        : min(_SCALE_ROWS, network.batch)
    ]

    def measure() -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(weights.trainable)
            logits = network(weights, tf.gather(x, rows), seed).logits
            loss = context.loss(tf.gather(y, rows), logits)
        return tf.linalg.global_norm(tape.gradient(loss, weights.trainable))

    return tf.cond(tf.size(y) > 0, measure, lambda: 0.0)
