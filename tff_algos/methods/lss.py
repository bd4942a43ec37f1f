"""Local Superior Soups: Chen et al. 2024, "Local Superior Soups: A Catalyst for Model Merging in
Cross-Silo Federated Learning", arXiv:2410.23660.

Each client grows a pool of models around the broadcast one, and returns their mean. The server
averages as in FedAvg. A member of a pool is stored as a flat offset from the broadcast model g.
"""

import collections
import dataclasses
import functools
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.options import Options, option
from keras_models.core.network import ModelFn, Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, Weights, flatten, unflatten
from keras_models.core.tensorflow_compat import vectorized_map
from keras_models.merging.rules import content_id
from keras_models.tasks.losses import Loss
from keras_models.tasks.registry import for_task
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.loop import repeat
from tff_algos.client.stacked import StackedClients
from tff_algos.client.step import Groups, Optimizer
from tff_algos.core.examples import as_tensors
from tff_algos.core.types import ClientResult, at_clients, travelling_bytes
from tff_algos.options.local import SILO_DEFAULTS, SILO_TRAINING, LocalOptions
from tff_algos.rounds.process import Process
from tff_algos.rounds.round import Blocks, ClientOutput
from tff_algos.rounds.step import assess, metrics_of
from tff_algos.templates.averaging import AveragingMethod, AveragingRound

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
        trained = _add_member(network, start, options, context.fold_in(done + 1), pool)
        return done + 1, trained.weights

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
    order = tf.argsort(tf.random.stateless_uniform(tf.shape(y)[:1], seed))
    rows = order[: min(_SCALE_ROWS, network.batch)]

    def measure() -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(weights.trainable)
            logits = network(weights, tf.gather(x, rows), seed).logits
            loss = context.loss(tf.gather(y, rows), logits)
        return tf.linalg.global_norm(tape.gradient(loss, weights.trainable))

    return tf.cond(tf.size(y) > 0, measure, lambda: 0.0)


def build_lss(
    model_fn: ModelFn,
    *,
    options: LssOptions | None = None,
    local: LocalOptions | None = None,
    seed: int = 0,
    aggregator: tff.aggregators.WeightedAggregationFactory | None = None,
    server_optimizer: Optimizer | None = None,
    strategy: tf.distribute.Strategy | None = None,
    task: str | None = None,
    loss: Loss | None = None,
) -> Process:
    """Builds LSS as a whole process.

    Args:
        model_fn: Returns a built Keras model, which should be pretrained.
        options: The options of LSS.
        local: How each member of a pool trains. By default, as in `fedweave train --method lss`.
        seed: Decides the clients' shuffles, dropout and interpolation.
        aggregator: A `tff.aggregators` factory that replaces the weighted mean.
        server_optimizer: Applies the mean update. By default the update is added as it is.
        strategy: A `tf.distribute` strategy that splits each batch over devices.
        task: What the model predicts. By default, classes.
        loss: The name of a Keras loss, or a function, that replaces the task's loss.

    Returns:
        A `LearningProcess` with `next: (S@SERVER, {<id, x[?, ...], y[?]>}@CLIENTS ->
        <state=S@SERVER, metrics@SERVER>)`.
    """
    network, options = Network(for_task(model_fn, task, loss)()), options or LssOptions()
    round = AveragingRound(
        network,
        functools.partial(superior_soup, options=options),
        in_blocks(network, options),
        aggregator=aggregator,
        server_optimizer=server_optimizer,
    )
    return Process(round, RoundConfig(local or LocalOptions(**SILO_TRAINING), seed, strategy))


def build_lss_client_work(
    model_fn: ModelFn,
    element_spec: Any,
    *,
    options: LssOptions | None = None,
    local: LocalOptions | None = None,
    seed: int = 0,
    task: str | None = None,
    loss: Loss | None = None,
) -> tff.learning.templates.ClientWorkProcess:
    """Builds LSS's client work, for `tff.learning.templates.compose_learning_process`.

    As in TFF's own client works, the update is the trainable weights before training minus those
    after it. So batch-norm statistics stay as they were, whereas `build_lss` averages them.

    Args:
        model_fn: Returns a built Keras model.
        element_spec: The spec of a dataset's elements: `(x, y)` or `{"x", "y"}`, batched or not.
        options: The options of LSS.
        local: How each member of a pool trains. By default, as in `fedweave train --method lss`.
        seed: Decides the clients' shuffles, dropout and interpolation.
        task: What the model predicts. By default, classes.
        loss: The name of a Keras loss, or a function, that replaces the task's loss.

    Returns:
        A process with `next: (round@SERVER, {ModelWeights}@CLIENTS, {element*}@CLIENTS ->
        <state=round@SERVER, result={<update, update_weight>}@CLIENTS, measurements@SERVER>)`.
    """
    network, settings = Network(for_task(model_fn, task, loss)()), options or LssOptions()
    training = RoundConfig(local or LocalOptions(**SILO_TRAINING), seed)
    weights_spec = tff.learning.models.ModelWeights(
        *(
            [tf.TensorSpec(variable.shape, variable.dtype) for variable in group]
            for group in (network.model.trainable_weights, network.model.non_trainable_weights)
        )
    )
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(element_spec))
    model_bytes = travelling_bytes(network.weight_spec)

    @tff.tensorflow.computation(weights_spec, data_type, tf.int32)
    def work(model: Any, dataset: tf.data.Dataset, round_number: tf.Tensor) -> Any:
        x, y = as_tensors(dataset, network)
        client = {"id": content_id(x), "x": x, "y": y}  # TFF's clients have no id
        start = network.sort_weights(model.trainable, model.non_trainable)
        context = training.client_context(client, round_number, network.task)
        done = superior_soup(network, start, context, settings)
        update = list(map(tf.subtract, start.trainable, done.weights.trainable))
        output = ClientOutput({}, done.loss, done.steps, (), model_bytes, model_bytes)
        _, report = assess(output, context.rows_held, context.fault)
        return tff.learning.templates.ClientResult(update, context.examples), report

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_value(np.int32(0), tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        at_clients(weights_spec),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def next_fn(state: Any, weights: Any, data: Any) -> Any:
        result, report = tff.federated_map(work, (weights, data, tff.federated_broadcast(state)))
        metrics = tff.federated_map(
            tff.tensorflow.computation(metrics_of), tff.federated_sum(report)
        )
        return tff.templates.MeasuredProcessOutput(
            tff.federated_map(tff.tensorflow.computation(lambda count: count + 1), state),
            result,
            tff.federated_zip(collections.OrderedDict(train=metrics)),
        )

    return tff.learning.templates.ClientWorkProcess(initialize, next_fn)
