"""Lets the clients of a block step side by side, with their weights stacked, in batched products.

A method's update is written for one client. It is traced three times here: up to its training loop,
for one step, and from the loop's end. Each trace is vectorised over the clients, and the parts that
it does not need are dropped. Short batches are padded with rows that have no weight in the loss,
and each client gets the batches that it would get alone.

On a CPU, a step takes only the clients and rows that are left. A compiled step takes all, so that
its shapes never change, and the block is filled up with clients that have no rows.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.core.layer_patches import in_compiled_block
from keras_models.core.random import derive_seed
from keras_models.core.structures import specs_of, take, view
from keras_models.core.tensorflow_compat import vectorized_map
from keras_models.tasks.base import Task
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.loop import repeat
from tff_algos.client.step import Progress, Step, TrainState, take_rows
from tff_algos.core.compiling import map_in_program, padded_width
from tff_algos.core.types import Client, ClientResult
from tff_algos.core.vectorize import CannotVectorize
from tff_algos.runtime import Block

_SHORTEST_ORDER = 64  # a compiled shuffle covers this many rows, times a power of 4


class _Batches(NamedTuple):
    """The next batch of each client."""

    rows: Any
    weights: tf.Tensor  # of each row in the loss; 0 for padding
    count: tf.Tensor  # the rows that are the client's own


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
        local, shared, is_compiled = self.training.local, self.all_rows(), self.training.is_compiled
        members = _Member(stacked, self.offsets(), self.counts)
        counts, data = self._filled(self.counts, with_zeros=True), []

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

        def begin(member: _Member) -> Progress:
            step, first, rows = up_to_loop(member)
            columns = {*map(id, tf.nest.flatten(shared.client))}
            if not columns.issuperset(map(id, tf.nest.flatten(rows))):
                raise CannotVectorize("an extra input is computed, so it may differ by client")
            data.append(rows)  # the whole block's, so it is the same for every member
            return _without_rates(step, first)

        def take_step(start: tf.Tensor, client: tuple[Any, ...]) -> Progress:
            member, before, epoch_seed, batch = client
            step, first, _ = up_to_loop(member, batch.weights)
            states = {
                name: first.optimizer_states[name] | moments
                for name, moments in before.optimizer_states.items()
            }
            states = tf.nest.map_structure(tf.convert_to_tensor, states)
            progress, seed = (
                before._replace(optimizer_states=states),
                derive_seed(epoch_seed, start),
            )
            with in_compiled_block(batch.weights > 0) if is_compiled else contextlib.nullcontext():
                outcome = step.gradients(progress, batch.rows, seed, seed)
            after = _without_rates(step, step.descend(progress, batch.count, outcome))
            if not is_compiled:
                return after
            return tf.nest.map_structure(
                functools.partial(tf.where, batch.count > 0), after, before
            )

        def epoch(number: tf.Tensor, stack: Progress) -> Any:
            seeds, order = self._shuffles(number)

            def of_all(start: tf.Tensor, stack: Progress) -> Any:
                size = tf.minimum(local.batch_size, tf.shape(order)[1])
                clients = filled, stack, seeds, _batches(data[0], order, counts, start, size)
                stepped = map_in_program(functools.partial(take_step, start), clients)
                return start + local.batch_size, stepped

            def of_those_left(start: tf.Tensor, stack: Progress) -> Any:
                active = tf.math.count_nonzero(counts > start, dtype=tf.int32)
                size = tf.minimum(local.batch_size, counts[0] - start)
                batches = _batches(data[0], order[:active], counts[:active], start, size)
                clients = *view((members, stack, seeds), slice(active)), batches
                stepped = vectorized_map(functools.partial(take_step, start), clients)
                return start + local.batch_size, _replace_first(active, stack, stepped)

            return number + 1, repeat(counts[0], of_all if is_compiled else of_those_left, stack)

        def finish(member: _Member, last: Progress) -> Any:
            rows = tf.cast(member.count * local.local_epochs, tf.float32)
            loss = tf.math.divide_no_nan(last.loss_sum, rows)
            trained = ClientResult(TrainState.of(last), loss, self.steps(member.count))
            return trace(member, lambda *_: trained)

        filled = self._filled(members)
        last = repeat(local.local_epochs, epoch, vectorized_map(begin, filled))
        if is_compiled:
            last = view(last, slice(tf.size(self.block.sizes)))
        return vectorized_map(lambda pair: finish(*pair), (members, last))

    def steps(self, counts: tf.Tensor) -> tf.Tensor:
        """Returns the local steps of clients with these `counts`."""
        local = self.training.local
        return local.local_epochs * ((counts + local.batch_size - 1) // local.batch_size)

    def _filled(self, stacked: Any, with_zeros: bool = False) -> Any:
        """Fills a compiled block up to its width, with zeros or with copies of its last client."""
        if not self.training.is_compiled:
            return stacked
        clients = tf.size(self.block.sizes)
        places = tf.range(padded_width(clients))
        copies = take(stacked, tf.minimum(places, clients - 1))
        return tf.where(places < clients, copies, 0) if with_zeros else copies

    def _shuffles(self, epoch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each client's seed for an epoch, and the order that it would give its rows alone.

        An order holds places in the block, and is padded to the longest.
        """
        sizes, longest = self.block.sizes, self.block.sizes[0]
        ids, sizes, offsets = self._filled(
            (self.block.values["id"], sizes, tf.cumsum(sizes, exclusive=True))
        )
        # Folding a number in draws one word, and puts the number beside it. So all share that word.
        word = derive_seed(self.training.seed, self.round, 0)[0]
        of_clients = tf.stack([tf.fill(tf.shape(ids), word), ids], axis=1)

        def draw(client_seed: tf.Tensor) -> Any:  # more draws only add to the end of fewer
            seed = derive_seed(client_seed, *self.seed_path, epoch)
            return seed, tf.random.stateless_uniform([longest], seed)

        if self.training.is_compiled:
            lengths = _SHORTEST_ORDER * 4 ** tf.range(13)
            longest = tf.reduce_min(tf.where(lengths >= longest, lengths, tf.int32.max))
            seeds, draws = map_in_program(draw, of_clients)
        else:
            dtypes = tf.int64, tf.float32
            seeds, draws = tf.map_fn(
                draw, of_clients, parallel_iterations=1, fn_output_signature=dtypes
            )
        order = tf.argsort(tf.where(tf.sequence_mask(sizes, longest), draws, 2.0), stable=True)
        return seeds, offsets[:, None] + order


def _batches(
    data: Any, order: tf.Tensor, counts: tf.Tensor, start: tf.Tensor, size: tf.Tensor
) -> _Batches:
    """Takes `size` rows of each client from `start` on. A client with none left gets row 0."""
    held = tf.clip_by_value(counts - start, 0, size)
    places = tf.gather(order, tf.minimum(start + tf.range(size), tf.shape(order)[1] - 1), axis=1)
    padding = tf.where(held[:, None] > 0, places[:, :1], 0)
    is_real, held = tf.sequence_mask(held, size), tf.cast(held, tf.float32)
    scales = tf.math.divide_no_nan(tf.cast(size, tf.float32), held)
    weights = tf.cast(is_real, tf.float32) * scales[:, None]
    return _Batches(take_rows(data, tf.where(is_real, places, padding)), weights, held)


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
