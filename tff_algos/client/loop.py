"""The one local training loop: all of a client's epochs as one in-graph loop over slices."""

import types
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_models.core.random import derive_seed
from keras_models.core.structures import batch_specs, specs_of
from tff_algos.client.mirrored import Replicas
from tff_algos.client.step import (
    SEED,
    Groups,
    Loss,
    Optimizer,
    Progress,
    Step,
    TrainState,
    for_any_batch,
    row_count,
    take_rows,
)
from tff_algos.core.compiling import trace
from tff_algos.core.types import ClientResult


def train(
    loss: Loss,
    groups: Groups,
    statistics: Any,
    data: Any,
    *,
    optimizers: Mapping[str, Optimizer],
    epochs: int | tf.Tensor,
    batch_size: int,
    seed: tf.Tensor,
    strategy: tf.distribute.Strategy | None = None,
    compiled: bool = False,
    max_examples: int | None = None,
    even_batches: bool = False,
    work_fraction: tf.Tensor | None = None,
    optimizer_states: Groups | None = None,
    run_loop: Callable[..., ClientResult] | None = None,
    **hooks: Any,
) -> ClientResult:
    """Minimises `loss` over `data`, shuffled in each epoch. The result holds a `TrainState`.

    `data` is any structure of tensors that share their first dimension; the last batch of an
    epoch may be short. Under a `strategy` each device keeps a copy of the weights and takes a part
    of every batch, and gradients are summed across devices.

    Args:
        compiled: Runs each step on a full batch as an XLA program.
        max_examples: The most rows that each epoch covers. By default all.
        even_batches: Spreads an epoch's rows evenly over its steps, so that no batch is short.
        work_fraction: The share of those rows that a simulated straggler trains on.
        optimizer_states: The states that an earlier call returned. By default they start afresh.
        run_loop: Replaces this loop, for a block of clients. It takes the `Step`, the first
            `Progress` and `data`.
        **hooks: The optional fields of `Step`, such as `penalty`.
    """
    rule = Step(loss, optimizers, **hooks)

    def first() -> Progress:
        states = optimizer_states or {
            name: optimizers[name].initialize(tf.nest.map_structure(_spec, group))
            for name, group in groups.items()
        }
        return Progress(dict(groups), states, statistics, tf.zeros([]))

    if run_loop:
        return run_loop(rule, first(), data)

    def alone(progress: Progress, batch: Any, step_seed: tf.Tensor) -> Progress:
        outcome = rule.gradients(progress, batch, step_seed, step_seed)
        return rule.descend(progress, row_count(batch), outcome)

    @tf.function(autograph=False)
    def run() -> ClientResult:
        count = rows_held = row_count(data)
        if max_examples:
            count = tf.minimum(count, max_examples)
        if work_fraction is not None:
            count = tf.cast(tf.math.ceil(work_fraction * tf.cast(count, tf.float32)), tf.int32)

        steps = (count + batch_size - 1) // batch_size  # in an epoch
        full = count // tf.maximum(steps, 1) if even_batches else batch_size
        begun = tf.nest.map_structure(tf.convert_to_tensor, first())
        if strategy:
            replicas = Replicas(strategy, rule, begun, data, compiled)
            progress, step = replicas.first, replicas.step
        else:
            progress, step = [begun], _on_one_device(alone, begun, data, compiled)

        def first_row(step: tf.Tensor) -> tf.Tensor:
            return step * (count // steps) + tf.minimum(step, count % steps)

        def epoch(number: tf.Tensor, copies: list[Progress]) -> Any:
            epoch_seed = derive_seed(seed, number)
            draws = tf.random.stateless_uniform([rows_held], epoch_seed)
            order = tf.argsort(draws, stable=True)[:count]

            def batch(start: tf.Tensor, copies: list[Progress]) -> Any:
                if even_batches:
                    rows = order[
                        first_row(start // batch_size) : first_row(start // batch_size + 1)
                    ]
                else:
                    rows = order[start : start + batch_size]
                is_full, step_seed = tf.equal(tf.size(rows), full), derive_seed(epoch_seed, start)
                return start + batch_size, step(copies, rows, is_full, step_seed)

            return number + 1, repeat(count, batch, copies)

        last = repeat(epochs, epoch, progress)[0]
        mean_loss = tf.math.divide_no_nan(last.loss_sum, tf.cast(count * epochs, tf.float32))
        return ClientResult(TrainState.of(last), mean_loss, epochs * steps)

    return run()


def repeat(end: int | tf.Tensor, body: Callable[..., Any], carried: Any) -> Any:
    """Calls `body(counter, carried)`, which returns both anew, until the counter reaches `end`."""
    return tf.while_loop(
        lambda counter, _: counter < end, body, (0, carried), parallel_iterations=1
    )[1]


def _on_one_device(
    step: Callable[..., Progress], first: Progress, data: Any, compiled: bool
) -> Callable[..., list[Progress]]:
    """Returns what `Replicas.step` is for several copies of the weights."""
    call = for_any_batch(trace(step, specs_of(first), batch_specs(data), SEED), compiled)
    return lambda copies, rows, is_full, seed: [
        call(is_full, copies[0], take_rows(data, rows), seed)
    ]


def _spec(tensor: tf.Tensor) -> Any:
    """Stands in for a `tf.TensorSpec`, which can't hold a dynamic shape, in TFF's optimizers."""
    shape = tensor.shape if tensor.shape.is_fully_defined() else tf.shape(tensor)
    return types.SimpleNamespace(shape=shape, dtype=tensor.dtype)


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
