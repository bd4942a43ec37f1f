"""Trains a block of small clients in one graph, and returns the mean of their updates.

- Clients that each take one step of SGD all start from the same weights. The mean of their updates
  is then one step on all their rows together, and no client's own update is ever built.
- Other clients step side by side, with their weights stacked, in batched matrix products. Short
  batches are padded, and the padding has no weight in the loss.

Each client gets the batches that it would get alone.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, Weights, size_in_bytes
from keras_models.core.tensorflow_compat import vectorized_map
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.loop import Progress, Step, TrainState, repeat
from tff_algos.core.types import ClientMetrics, ClientResult, client_spec, travelling_bytes
from tff_algos.options.rounds import FaultOptions
from tff_algos.runtime import Block

MIN_COHORT = 16  # fewer clients would not pay for tracing a second graph
_MAX_CLIENTS = 64
_MAX_MODEL_BYTES = 4_000_000
_STACKED_BYTES = 1_500_000  # larger stacks of weights leave the CPU's cache, and gain nothing
_STACKED_ROWS, _POOLED_ROWS = 4096, 1024
_row_weights = contextvars.ContextVar[Any]("row_weights", default=1.0)  # of the batch being traced


def suits(network: Network, training: RoundConfig) -> bool:
    """Says whether clients can train in blocks. Anything that looks at one client's rows as a
    whole, or at its own update, needs them one at a time."""
    local, aggregation = training.local, training.aggregation
    return (
        network.is_dense
        and size_in_bytes(network.weight_spec) <= _MAX_MODEL_BYTES
        and not (network.task.settings.get("loss") or network.has_constraints)
        and not (local.adapt or local.augment or training.strategy or local.precision == "mixed")
        and training.label_mix is None
        and not training.logged_clients
        and training.faults.only(FaultOptions) == FaultOptions()
        and not aggregation.options.requested_features()
    )


def group(sizes: list[int], network: Network, training: RoundConfig) -> list[list[int]]:
    """Forms blocks of clients of similar size, largest first."""
    if len(sizes) < MIN_COHORT:
        return []
    blocks: list[list[int]] = []
    model_bytes = size_in_bytes(network.weight_spec)
    one_step, stackable = _one_step_rows(training), min(_STACKED_BYTES // model_bytes, _MAX_CLIENTS)
    order = sorted(range(len(sizes)), key=lambda at: -sizes[at])
    while order:
        largest = max(sizes[order[0]], 1)
        if largest <= one_step:
            count = min(_POOLED_ROWS // largest, _MAX_CLIENTS)
        else:
            count = min(_STACKED_ROWS // largest, stackable)
        blocks.append(order[: max(count, 1)])
        del order[: max(count, 1)]
    return blocks if 3 * len(blocks) <= len(sizes) else []


def build_training(
    network: Network, client_update: Callable[..., ClientResult], training: RoundConfig
) -> tff.Computation:
    """`(Weights, round, Block -> <update, weight, ClientMetrics>)`, as for a single client."""
    spec = network.weight_spec
    traffic = travelling_bytes(spec), training.aggregation.upload_bytes(spec[:2])

    @training.computation(spec, tf.int32, Block.spec(client_spec(network)))
    def train(training: RoundConfig, weights: Weights, round_number: Any, block: Block) -> Any:
        context = training.client_context({**block.values, "id": 0}, round_number, network.task)
        update = functools.partial(client_update, network, weights)
        train = functools.partial(_train_block, update, weights, block, context, traffic)
        return tf.function(train, autograph=False)()

    return train


def _train_block(
    client_update: Callable[[ClientContext], ClientResult],
    weights: Weights,
    block: Block,
    context: ClientContext,
    traffic: tuple[int, int],
) -> tuple[Update, tf.Tensor, ClientMetrics]:
    """Returns what one client would send who stood for the block: the weighted mean of the valid
    updates, their total weight, and the sum of the reports. `context` is that of all its rows."""
    local, sizes = context.training.local, block.sizes
    counts = tf.minimum(sizes, local.max_examples) if local.max_examples else sizes
    examples = tf.cast(counts, tf.float32)

    def run(run_loop: Callable[..., ClientResult]) -> tuple[Update, tf.Tensor]:
        done = client_update(_BlockContext(**vars(context), run_loop=run_loop))
        return Update.between(weights, done.weights), done.loss

    def stacked() -> tuple[Update, tf.Tensor, tf.Tensor]:
        updates, loss_sums = run(functools.partial(_stacked, block, counts, context))
        squares = [tf.reduce_sum(_flat(tf.square(one)), 1) for one in tf.nest.flatten(updates)]
        loss_sums *= tf.cast(sizes, tf.float32)
        valid = tf.math.is_finite(loss_sums + tf.add_n(squares))
        kept = tf.where(valid)[:, 0]
        shares = tf.gather(examples, kept)[None]
        shares = tf.math.divide_no_nan(shares, tf.reduce_sum(shares))
        mean = tf.nest.map_structure(
            lambda one: tf.reshape(shares @ _flat(tf.gather(one, kept)), one.shape[1:]), updates
        )
        return mean, tf.reduce_sum(tf.gather(loss_sums, kept)), valid

    def pooled() -> tuple[Update, tf.Tensor, tf.Tensor]:
        mean, loss = run(_pooled)
        return mean, loss * tf.reduce_sum(examples), tf.ones_like(sizes, tf.bool)

    if one_step := _one_step_rows(context.training):
        zeros = Update(*tf.nest.map_structure(tf.zeros_like, weights[:2]))
        skipped = zeros, float("nan"), tf.ones_like(sizes, tf.bool)
        fits = (tf.reduce_max(sizes) <= one_step) & (tf.reduce_sum(sizes) > 0)
        tried = tf.cond(fits, pooled, lambda: skipped)
        # If any client's update is not finite, only the stacked form can leave that one out.
        size = tried[1] + tf.add_n([*map(tf.nn.l2_loss, tf.nest.flatten(tried[0]))])
        mean, loss_sum, valid = tf.cond(tf.math.is_finite(size), lambda: tried, stacked)
    else:
        mean, loss_sum, valid = stacked()

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(values, tf.int64))

    clients, none = tf.size(sizes, tf.int64), tf.zeros([], tf.int64)
    report = ClientMetrics(
        clients=clients,
        empty_clients=total(tf.equal(sizes, 0)),
        dropped_clients=none,
        stragglers=none,
        rejected_updates=total(~valid),
        examples=total(tf.where(valid, sizes, 0)),
        local_steps=local.local_epochs * total((counts + local.batch_size - 1) // local.batch_size),
        loss_sum=loss_sum,
        bytes_down=clients * traffic[0],
        bytes_up=clients * traffic[1],
    )
    return mean, tf.reduce_sum(tf.where(valid, examples, 0.0)), report


def _one_step_rows(training: RoundConfig) -> int:
    """Returns the most rows with which a client's update is linear in its gradient, or else 0."""
    local = training.local
    if local.optimizer != "sgd" or local.local_epochs > 1 or local.gradient_clip:
        return 0
    return min(local.batch_size, local.max_examples or local.batch_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BlockContext(ClientContext):
    run_loop: Callable[..., ClientResult]

    def train(self, *arguments: Any, **settings: Any) -> ClientResult:
        return super().train(*arguments, **settings, run_loop=self.run_loop)

    def mean_loss(self, each: tf.Tensor, labels: tf.Tensor, classes: int) -> tf.Tensor:
        return super().mean_loss(each * _row_weights.get(), labels, classes)


def _pooled(step: Step, first: Progress, data: Any, seed: tf.Tensor, **_: Any) -> ClientResult:
    last = step.descend(first, tf.ones([]), step.gradients(first, data, seed, seed))
    return ClientResult(TrainState.of(last), last.loss_sum, 1)


def _stacked(
    block: Block,
    counts: tf.Tensor,
    context: ClientContext,
    step: Step,
    first: Progress,
    data: Any,
    *,
    epochs: int,
    batch_size: int,
    seed: tf.Tensor,
) -> ClientResult:
    """Returns results with a row for each client. Sizes must descend, so that the clients with
    batches left are always the first ones."""
    sizes, states = block.sizes, first.optimizer_states
    starts, clients = tf.cumsum(sizes, exclusive=True), tf.size(sizes)
    # Rates stay scalars, which multiply faster than a column does.
    settings = {name: step.optimizers[name].get_hparams(own) for name, own in states.items()}
    settings = tf.nest.map_structure(tf.convert_to_tensor, settings)

    def without_settings(at: Progress) -> Progress:
        own = {
            name: {key: value for key, value in state.items() if key not in settings[name]}
            for name, state in at.optimizer_states.items()
        }
        return at._replace(optimizer_states=own)

    def one_client(given: tuple[Progress, Any, tf.Tensor, tf.Tensor]) -> Progress:
        at, batch, row_weights, rows = given
        whole = {name: settings[name] | own for name, own in at.optimizer_states.items()}
        at = at._replace(optimizer_states=whole)
        traced = contextvars.copy_context()
        traced.run(_row_weights.set, row_weights)
        outcome = traced.run(step.gradients, at, batch, seed, seed)  # a dense model draws nothing
        return without_settings(step.descend(at, rows, outcome))

    def epoch(number: tf.Tensor, stack: Progress) -> Any:
        order = starts[:, None] + _shuffles(context, block.values["id"], sizes, number)

        def batch(start: tf.Tensor, stack: Progress) -> Any:
            active = tf.math.count_nonzero(counts > start, dtype=tf.int32)
            held = tf.minimum(counts[:active] - start, batch_size)
            is_real, rows = tf.sequence_mask(held), order[:active, start : start + held[0]]
            rows, held = tf.where(is_real, rows, rows[:, :1]), tf.cast(held, tf.float32)
            given = (
                tf.nest.map_structure(lambda one: one[:active], stack),
                tf.nest.map_structure(lambda one: tf.gather(one, rows), data),
                tf.cast(is_real, tf.float32) * (held[0] / held)[:, None],
                held,
            )
            stepped = vectorized_map(one_client, given)
            return start + batch_size, tf.nest.map_structure(_replace_first, stack, stepped)

        return number + 1, repeat(counts[0], batch, stack)

    def for_each(one: Any) -> tf.Tensor:
        one = tf.convert_to_tensor(one)
        return tf.ensure_shape(tf.broadcast_to(one, [clients, *one.shape]), [None, *one.shape])

    last = repeat(epochs, epoch, tf.nest.map_structure(for_each, without_settings(first)))
    loss = tf.math.divide_no_nan(last.loss_sum, tf.cast(counts * epochs, tf.float32))
    return ClientResult(TrainState.of(last), loss, None)


def _shuffles(context: ClientContext, ids: tf.Tensor, sizes: tf.Tensor, epoch: Any) -> tf.Tensor:
    """Returns the order that `loop.train` gives each client's rows, padded to the longest."""
    round_seed = derive_seed(context.training.seed, context.round)

    def draw(id: tf.Tensor) -> tf.Tensor:  # more draws only add to the end of fewer
        return tf.random.stateless_uniform([sizes[0]], derive_seed(round_seed, id, epoch))

    draws = tf.map_fn(draw, ids, parallel_iterations=1, fn_output_signature=tf.float32)
    return tf.argsort(tf.where(tf.sequence_mask(sizes), draws, 2.0), stable=True)


def _replace_first(stack: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.concat([rows, stack[tf.shape(rows)[0] :]], 0), stack.shape)


def _flat(stack: tf.Tensor) -> tf.Tensor:
    return tf.reshape(stack, [-1, stack.shape[1:].num_elements()])
