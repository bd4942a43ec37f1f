"""The one local training loop: all of a client's epochs as one in-graph loop over slices."""

import functools
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core import constraints
from keras_models.core.random import derive_seed
from keras_models.core.structures import take
from tff_algos.core.types import ClientResult

Groups = Mapping[str, Any]  # trainable weights, in groups that each have an optimizer
Optimizer: TypeAlias = tff.learning.optimizers.Optimizer
# (groups, statistics, batch, seed) -> (the batch's mean loss, the statistics after it)
Loss = Callable[[Groups, Any, Any, tf.Tensor], tuple[tf.Tensor, Any]]


class TrainState(NamedTuple):
    """The weights at the end of the loop, and what is needed to continue it."""

    groups: Groups
    statistics: Any
    optimizer_states: Groups

    @classmethod
    def of(cls, last: "Progress") -> "TrainState":
        return cls(last.groups, last.statistics, last.optimizer_states)


class Progress(NamedTuple):
    """What the loop carries from one batch to the next."""

    groups: Groups
    optimizer_states: Groups
    statistics: Any
    loss_sum: tf.Tensor


class Step(NamedTuple):
    """What happens to one batch.

    Attributes:
        clip: If not 0, the largest global norm of the gradient.
        clipped_apart: The groups whose gradients are clipped separately from the rest.
        evaluate_at: Maps the weights and a step's seed to the point at which `loss` is taken.
        penalty: A function of the weights. It is minimised too, but not reported.
        constrain: Corrects the weights after each step. By default, a weight that `loss` passes
            to a `Network` gets its Keras constraint.
    """

    loss: Loss
    optimizers: Mapping[str, Optimizer]
    clip: float = 0
    clipped_apart: Collection[str] = ()
    evaluate_at: Callable[[Groups, tf.Tensor], Groups] = lambda groups, _: groups
    penalty: Callable[[Groups], tf.Tensor] | None = None
    constrain: Callable[[Groups], Groups] | None = None
    adjust_gradients: Callable[[Groups], Groups] = lambda gradients: gradients

    def gradients(
        self, progress: Progress, batch: Any, seed: tf.Tensor, device_seed: tf.Tensor
    ) -> Any:
        """Returns the gradients, the new statistics and the loss. Dropout uses `device_seed`."""
        with tf.GradientTape() as tape:
            tape.watch(progress.groups)
            point = self.evaluate_at(progress.groups, seed)
            value, statistics = self.loss(point, progress.statistics, batch, device_seed)
            total = value + self.penalty(progress.groups) if self.penalty else value
        gradients = tape.gradient(total, progress.groups, unconnected_gradients="zero")
        return tf.nest.map_structure(_dense_like, gradients, progress.groups), statistics, value

    def descend(self, progress: Progress, row_count: tf.Tensor, outcome: Any) -> Progress:
        """Applies the `outcome` of `gradients` on a batch of `row_count` rows."""
        gradients, statistics, value = outcome
        if self.clip:
            apart = {name: _clipped(gradients[name], self.clip) for name in self.clipped_apart}
            rest = {name: gradient for name, gradient in gradients.items() if name not in apart}
            gradients = _clipped(rest, self.clip) | apart
        gradients = self.adjust_gradients(gradients)
        states, weights = {}, {}
        for name, group in progress.groups.items():
            state = progress.optimizer_states[name]
            states[name], weights[name] = self.optimizers[name].next(state, group, gradients[name])
        constrain = self.constrain or functools.partial(constraints.apply, dict(progress.groups))
        loss_sum = progress.loss_sum + value * tf.cast(row_count, tf.float32)
        return Progress(constrain(weights), states, statistics, loss_sum)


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
        max_examples: The most rows that each epoch covers. By default all.
        even_batches: Spreads an epoch's rows evenly over its steps, so that no batch is short.
        work_fraction: The share of those rows that a simulated straggler trains on.
        optimizer_states: The states that an earlier call returned. By default they start afresh.
        run_loop: Replaces this loop, for a block of clients. It takes the `Step`, the first
            `Progress` and `data`.
        **hooks: The optional fields of `Step`, such as `penalty`.
    """
    rule = Step(loss, optimizers, **hooks)
    replicas = strategy.num_replicas_in_sync if strategy else 1

    def first() -> Progress:
        states = optimizer_states or {
            name: optimizers[name].initialize(tf.nest.map_structure(_spec, group))
            for name, group in groups.items()
        }
        return Progress(dict(groups), states, statistics, tf.zeros([]))

    if run_loop:
        return run_loop(rule, first(), data)

    def alone(progress: Progress, rows: tf.Tensor, step_seed: tf.Tensor) -> Progress:
        outcome = rule.gradients(progress, take(data, rows), step_seed, step_seed)
        return rule.descend(progress, tf.size(rows), outcome)

    def step(copies: list[Progress], rows: tf.Tensor, step_seed: tf.Tensor) -> list[Progress]:
        if strategy is None:
            return [_with_fast_pooling(alone, copies[0], rows, step_seed)]

        def on_device() -> Progress:
            context = tf.distribute.get_replica_context()
            replica = int(tf.get_static_value(context.replica_id_in_sync_group))
            device_rows, share = _part_of(rows, replica, replicas)
            progress, device_seed = copies[replica], derive_seed(step_seed, replica)
            outcome = rule.gradients(progress, take(data, device_rows), step_seed, device_seed)
            weighted = tf.nest.map_structure(lambda tensor: tensor * share, outcome)
            return rule.descend(progress, tf.size(rows), context.all_reduce("SUM", weighted))

        return list(strategy.experimental_local_results(strategy.run(on_device)))

    @tf.function(autograph=False)
    def run() -> ClientResult:
        count = rows_held = tf.shape(tf.nest.flatten(data)[0])[0]
        if max_examples:
            count = tf.minimum(count, max_examples)
        if work_fraction is not None:
            count = tf.cast(tf.math.ceil(work_fraction * tf.cast(count, tf.float32)), tf.int32)

        steps = (count + batch_size - 1) // batch_size  # in an epoch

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
                return start + batch_size, step(copies, rows, derive_seed(epoch_seed, start))

            return number + 1, repeat(count, batch, copies)

        last = repeat(epochs, epoch, [first()] * replicas)[0]
        mean_loss = tf.math.divide_no_nan(last.loss_sum, tf.cast(count * epochs, tf.float32))
        return ClientResult(TrainState.of(last), mean_loss, epochs * steps)

    return run()


def _clipped(gradients: Any, norm: float) -> Any:
    clipped, _ = tf.clip_by_global_norm(tf.nest.flatten(gradients), norm)
    return tf.nest.pack_sequence_as(gradients, clipped)


def _dense_like(gradient: tf.Tensor | tf.IndexedSlices, weight: tf.Tensor) -> tf.Tensor:
    """Some gradients, such as an einsum's, lose the static shape that the loop needs."""
    dense = tf.convert_to_tensor(gradient)
    dense.set_shape(weight.shape)
    return dense


def repeat(end: int | tf.Tensor, body: Callable[..., Any], carried: Any) -> Any:
    """Calls `body(counter, carried)`, which returns both anew, until the counter reaches `end`."""
    return tf.while_loop(
        lambda counter, _: counter < end, body, (0, carried), parallel_iterations=1
    )[1]


def _with_fast_pooling(step: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps a step with max pooling as a function of its own. Inlined in a loop, the pooling's
    gradient often misses oneDNN's kernel, and then takes half of a CNN's time."""
    traced = tf.function(step, autograph=False).get_concrete_function(*arguments)
    if any(op.type == "MaxPoolGrad" for op in traced.graph.get_operations()):
        traced = tf.function(traced, autograph=False, experimental_attributes={"_noinline": True})
    return traced(*arguments)


def _part_of(rows: tf.Tensor, replica: int, replicas: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns one device's rows of a batch, and their share of that batch."""
    count = tf.size(rows)
    start, end = count * replica // replicas, count * (replica + 1) // replicas
    # A device left without a row gets one at weight 0: the mean over no rows would be NaN.
    return rows[start : tf.maximum(end, start + 1)], tf.cast((end - start) / count, tf.float32)


def _spec(tensor: tf.Tensor) -> Any:
    """Stands in for a `tf.TensorSpec`, which can't hold a dynamic shape, in TFF's optimizers."""
    shape = tensor.shape if tensor.shape.is_fully_defined() else tf.shape(tensor)
    return types.SimpleNamespace(shape=shape, dtype=tensor.dtype)


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
