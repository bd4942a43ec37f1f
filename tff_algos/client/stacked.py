"""Lets the clients of a block step side by side, with their weights stacked, in batched products.

A method's update is written for one client. It is traced three times here: up to its training loop,
for one step, and from the loop's end. Each trace is vectorised over the clients, and the parts that
it does not need are dropped. Short batches are padded with rows that have no weight in the loss,
and each client gets the batches that it would get alone.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.core.random import derive_seed
from keras_models.core.structures import specs_of, take, view
from keras_models.core.tensorflow_compat import vectorized_map
from keras_models.tasks.base import Task
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.loop import Progress, Step, TrainState, repeat
from tff_algos.core.types import Client, ClientResult
from tff_algos.runtime import Block


class _Member(NamedTuple):
    """What differs between the clients of a block, apart from their rows."""

    values: Any  # the caller's
    offset: Any
    count: tf.Tensor  # the rows in an epoch


@dataclasses.dataclass(frozen=True)
class StackedClients:
    """A block's clients, largest first, so that those with batches left are always the first."""

    training: RoundConfig
    task: Task
    round: tf.Tensor
    block: Block
    member_spec: Client
    variant: int = 0
    seed_path: tuple[Any, ...] = ()

    @property
    def counts(self) -> tf.Tensor:
        """How many rows an epoch of each client covers."""
        limit = self.training.local.max_examples
        return tf.minimum(self.block.sizes, limit) if limit else self.block.sizes

    def fold_in(self, *path: Any) -> "StackedClients":
        """Does what `ClientContext.fold_in` does, for every client."""
        return dataclasses.replace(self, seed_path=(*self.seed_path, *path))

    def context_of(self, client: Client) -> ClientContext:
        """Returns the context of one of these clients."""
        context = self.training.client_context(client, self.round, self.task)
        return dataclasses.replace(context.fold_in(*self.seed_path), variant=self.variant)

    def members(self) -> Client:
        """Returns the clients stacked, if all have the same number of rows."""
        leading = [tf.size(self.block.sizes), self.block.sizes[0]]
        return {
            name: tf.reshape(values, [*leading, *values.shape[1:]])
            if self.member_spec[name].shape.rank
            else values
            for name, values in self.block.values.items()
        }

    def map(self, function: Callable[[ClientContext], Any]) -> Any:
        """Calls `function` for one client after another, and stacks the results.

        Use it for brief work on a client's rows as a whole.
        """
        ends, sizes = tf.cumsum(self.block.sizes), self.block.sizes

        @tf.function(autograph=False, input_signature=[tf.TensorSpec([], tf.int32)])
        def for_client(index: tf.Tensor) -> Any:
            rows = slice(ends[index] - sizes[index], ends[index])
            client = {
                name: values[rows] if self.member_spec[name].shape.rank else values[index]
                for name, values in self.block.values.items()
            }
            return function(self.context_of(client))

        spec = specs_of(for_client.get_concrete_function().structured_outputs)
        if not tf.nest.flatten(spec):
            return spec
        indices = tf.range(tf.size(sizes))
        return tf.map_fn(for_client, indices, parallel_iterations=1, fn_output_signature=spec)

    def as_one_batch(self) -> ClientContext:
        """Returns a context whose training is one step on all the block's rows."""

        def one_step(step: Step, first: Progress, data: Any) -> ClientResult:
            seed = tf.zeros([2], tf.int64)  # a dense model draws nothing
            last = step.descend(first, tf.ones([]), step.gradients(first, data, seed, seed))
            return ClientResult(TrainState.of(last), last.loss_sum, 1)

        offsets = self.offsets()
        by_row = tf.repeat(offsets, self.block.sizes, axis=0) if tf.is_tensor(offsets) else 0.0
        return self.all_rows(run_loop=one_step, offset=by_row)

    def offsets(self) -> Any:
        """Returns what each client adds to its logits, [clients, classes], or () if nothing."""
        if not tf.is_tensor(self.all_rows().offset):
            return ()
        return self.map(lambda context: context.offset)

    def all_rows(self, **changes: Any) -> ClientContext:
        """Returns the context of one client who holds the whole block's rows."""
        context = self.training.client_context(
            {**self.block.values, "id": 0}, self.round, self.task
        )
        return dataclasses.replace(context, variant=self.variant, **changes)

    def train(self, function: Callable[[ClientContext, Any], Any], stacked: Any = ()) -> Any:
        """Returns `function(context, a client's row of stacked)`, with a row for each client.

        `function` must use its context as `Blocks.padded` describes.
        """
        local, counts, shared = self.training.local, self.counts, self.all_rows()
        members = _Member(stacked, self.offsets(), counts)

        def trace(member: _Member, run_loop: Callable[..., Any], row_weights: Any = None) -> Any:
            context = dataclasses.replace(
                shared,
                rows_held=member.count,
                offset=member.offset if tf.is_tensor(member.offset) else 0.0,
                run_loop=run_loop,
                row_weights=row_weights,
            )
            return function(context, member.values)

        def up_to_loop(member: _Member, row_weights: Any = None) -> tuple[Step, Progress, Any]:
            calls = []

            def stop(step: Step, first: Progress, data: Any) -> ClientResult:
                calls.append((step, first, data))
                return ClientResult(TrainState.of(first), 0.0, 0)

            trace(member, stop, row_weights)
            (only,) = calls
            return only

        def take_step(start: tf.Tensor, client: tuple[Any, ...]) -> Progress:
            member, progress, epoch_seed, rows, row_weights, row_count = client
            step, first, data = up_to_loop(member, row_weights)
            states = {
                name: first.optimizer_states[name] | moments
                for name, moments in progress.optimizer_states.items()
            }
            states = tf.nest.map_structure(tf.convert_to_tensor, states)
            progress = progress._replace(optimizer_states=states)
            seed = derive_seed(epoch_seed, start)
            outcome = step.gradients(progress, take(data, rows), seed, seed)
            return _without_rates(step, step.descend(progress, row_count, outcome))

        def epoch(number: tf.Tensor, stack: Progress) -> Any:
            seeds, order = self._shuffles(number)

            def batch(start: tf.Tensor, stack: Progress) -> Any:
                active = tf.math.count_nonzero(counts > start, dtype=tf.int32)
                held = tf.minimum(counts[:active] - start, local.batch_size)
                is_real, rows = tf.sequence_mask(held), order[:active, start : start + held[0]]
                rows, held = tf.where(is_real, rows, rows[:, :1]), tf.cast(held, tf.float32)
                weights = tf.cast(is_real, tf.float32) * (held[0] / held)[:, None]
                clients = *view((members, stack, seeds), slice(active)), rows, weights, held
                stepped = vectorized_map(functools.partial(take_step, start), clients)
                return start + local.batch_size, _replace_first(active, stack, stepped)

            return number + 1, repeat(counts[0], batch, stack)

        def finish(member: _Member, last: Progress) -> Any:
            rows = tf.cast(member.count * local.local_epochs, tf.float32)
            loss = tf.math.divide_no_nan(last.loss_sum, rows)
            trained = ClientResult(TrainState.of(last), loss, self.steps(member.count))
            return trace(member, lambda *_: trained)

        first = vectorized_map(lambda member: _without_rates(*up_to_loop(member)[:2]), members)
        last = repeat(local.local_epochs, epoch, first)
        return vectorized_map(lambda pair: finish(*pair), (members, last))

    def steps(self, counts: tf.Tensor) -> tf.Tensor:
        """Returns the local steps of clients with these `counts`."""
        local = self.training.local
        return local.local_epochs * ((counts + local.batch_size - 1) // local.batch_size)

    def _shuffles(self, epoch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each client's seed for an epoch, and the order that it would give its rows alone.

        An order holds places in the block, and is padded to the longest.
        """
        sizes, round_seed = self.block.sizes, derive_seed(self.training.seed, self.round)

        def draw(id: tf.Tensor) -> Any:  # more draws only add to the end of fewer
            seed = derive_seed(round_seed, id, *self.seed_path, epoch)
            return seed, tf.random.stateless_uniform([sizes[0]], seed)

        ids, dtypes = self.block.values["id"], (tf.int64, tf.float32)
        seeds, draws = tf.map_fn(draw, ids, parallel_iterations=1, fn_output_signature=dtypes)
        order = tf.argsort(tf.where(tf.sequence_mask(sizes), draws, 2.0), stable=True)
        return seeds, tf.cumsum(sizes, exclusive=True)[:, None] + order


def _without_rates(step: Step, progress: Progress) -> Progress:
    """Leaves the optimizers' settings out of a stack. As scalars they multiply faster."""
    moments = {}
    for name, state in progress.optimizer_states.items():
        settings = step.optimizers[name].get_hparams(state)
        moments[name] = {key: value for key, value in state.items() if key not in settings}
    return progress._replace(optimizer_states=moments)


def _replace_first(count: tf.Tensor, stacks: Any, rows: Any) -> Any:
    def joined(stack: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.concat([new, stack[count:]], 0), stack.shape)

    is_all = tf.equal(count, tf.shape(stacks.loss_sum)[0])  # then nothing need be copied
    return tf.cond(is_all, lambda: rows, lambda: tf.nest.map_structure(joined, stacks, rows))
