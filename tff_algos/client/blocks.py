"""Decides which clients train together as a block, and trains a block for one shared model.

Clients that each take one step of SGD all start from the same weights. The mean of their updates is
then one step on all their rows together, and no client's own update is ever built. Other clients
step side by side, as `stacked` describes.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.structures import Update, Weights, size_in_bytes
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.loop import Progress, Step, TrainState
from tff_algos.client.stacked import Checked, StackedClients
from tff_algos.core.types import ClientResult, client_spec, travelling_bytes
from tff_algos.options.rounds import FaultOptions
from tff_algos.runtime import Block

MIN_COHORT = 16  # fewer clients would not pay for tracing a second graph
_MAX_CLIENTS = 64
_MAX_MODEL_BYTES = 4_000_000
_STACKED_BYTES = 1_500_000  # larger stacks of weights leave the CPU's cache, and gain nothing
_STACKED_ROWS, _POOLED_ROWS = 4096, 1024

ClientUpdate = Callable[[Network, Weights, ClientContext], ClientResult]
# Its result holds an `Update`, and has a row for each client.
BlockUpdate = Callable[[Network, Weights, StackedClients], ClientResult]


def suits(network: Network, training: RoundConfig) -> bool:
    """Says whether clients can train in blocks. Anything that looks at one client's batch as a
    whole, or at its own update, needs them one at a time."""
    local, aggregation = training.local, training.aggregation
    return (
        network.is_dense
        and size_in_bytes(network.weight_spec) <= _MAX_MODEL_BYTES
        and not (network.task.settings.get("loss") or network.has_constraints)
        and not (local.augment or training.strategy or local.precision == "mixed")
        and not training.logged_clients
        and training.faults.only(FaultOptions) == FaultOptions()
        and not aggregation.options.requested_features()
    )


def group(
    sizes: list[int],
    *arguments: Sequence[Any],
    client_bytes: int,
    pooled_rows: int = 0,
    graphs: int = 1,
    kind: Callable[..., Hashable] = lambda *_: None,
) -> list[list[int]]:
    """Forms blocks of clients of similar size, largest first.

    Args:
        arguments: The round's arguments at `CLIENTS`, as they were given.
        client_bytes: The size of the weights that one client trains.
        pooled_rows: The most rows of a client whose step can be pooled with others'.
        graphs: How many more graphs blocks need. Each takes seconds to trace.
        kind: Takes a client's arguments. A block's clients are all of one kind.
    """
    if len(sizes) < MIN_COHORT * graphs:
        return []
    by_kind, blocks = collections.defaultdict(list), []
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        by_kind[kind(*(one[at] for one in arguments))].append(at)
    for order in by_kind.values():
        while order:
            largest = max(sizes[order[0]], 1)
            if largest <= pooled_rows:
                count = _POOLED_ROWS // largest
            else:
                count = min(_STACKED_ROWS // largest, _STACKED_BYTES // client_bytes)
            blocks.append(order[: max(min(count, _MAX_CLIENTS), 1)])
            del order[: len(blocks[-1])]
    return blocks if 3 * len(blocks) <= len(sizes) else []


@dataclasses.dataclass(frozen=True)
class OneRun:
    """The `BlockUpdate` of a client update that only returns the result of one `context.train`."""

    client_update: ClientUpdate

    def __call__(self, network: Network, weights: Weights, clients: StackedClients) -> ClientResult:
        return clients.train(lambda context, _: self.update(network, weights, context))

    def update(self, network: Network, weights: Weights, context: ClientContext) -> ClientResult:
        done = self.client_update(network, weights, context)
        return done._replace(weights=Update.between(weights, done.weights))


def pooled_rows(update: BlockUpdate, training: RoundConfig) -> int:
    """Returns the most rows with which a client's update is linear in its gradient, or else 0."""
    local = training.local
    is_linear = local.optimizer == "sgd" and local.local_epochs == 1 and not local.gradient_clip
    if not (is_linear and isinstance(update, OneRun)):
        return 0
    return min(local.batch_size, local.max_examples or local.batch_size)


def build_training(
    network: Network, update: BlockUpdate, training: RoundConfig, *, with_updates: bool = False
) -> tff.Computation:
    """`(Weights, round, Block -> <update, weight, ClientMetrics>)`, as for one client who stands
    for the block. `with_updates` adds each client's own update and weight."""
    spec, member_spec = network.weight_spec, client_spec(network)
    traffic = travelling_bytes(spec), training.aggregation.upload_bytes(spec[:2])

    @training.computation(spec, tf.int32, Block.spec(member_spec))
    def train(training: RoundConfig, weights: Weights, round_number: Any, block: Block) -> Any:
        clients = StackedClients(training, network.task, round_number, block, member_spec)

        def stacked() -> tuple[Any, ...]:
            done = update(network, weights, clients)
            checked = clients.check(done, *traffic)
            each = (done.weights, checked.weights) if with_updates else ()
            return checked.mean(done.weights), tf.reduce_sum(checked.weights), checked.report, *each

        if with_updates or not (most := pooled_rows(update, training)):
            return tf.function(stacked, autograph=False)()
        assert isinstance(update, OneRun)
        step = functools.partial(update.update, network, weights)
        pooled = functools.partial(_pooled_or, stacked, step, weights, clients, most, traffic)
        return tf.function(pooled, autograph=False)()

    return train


def _pooled_or(
    stacked: Callable[[], Any],
    update: Callable[[ClientContext], ClientResult],
    weights: Weights,
    clients: StackedClients,
    most_rows: int,
    traffic: tuple[int, int],
) -> Any:
    sizes = clients.block.sizes

    def one_step(step: Step, first: Progress, data: Any) -> ClientResult:
        seed = tf.zeros([2], tf.int64)  # a dense model draws nothing
        last = step.descend(first, tf.ones([]), step.gradients(first, data, seed, seed))
        return ClientResult(TrainState.of(last), last.loss_sum, 1)

    def pooled() -> tuple[Update, tf.Tensor]:
        offsets = clients.offsets()
        by_row = tf.repeat(offsets, sizes, axis=0) if tf.is_tensor(offsets) else 0.0
        return update(clients.all_rows(run_loop=one_step, offset=by_row))[:2]

    zeros = Update(*tf.nest.map_structure(tf.zeros_like, weights[:2]))
    fits = (tf.reduce_max(sizes) <= most_rows) & (tf.reduce_sum(sizes) > 0)
    mean, loss = tf.cond(fits, pooled, lambda: (zeros, float("nan")))
    rows = tf.cast(tf.reduce_sum(sizes), tf.float32)
    checked: Checked = clients.checked(tf.ones_like(sizes, tf.bool), loss * rows, *traffic)
    # If any client's update is not finite, only the stacked form can leave that one out.
    is_finite = tf.math.is_finite(loss + tf.add_n([*map(tf.nn.l2_loss, tf.nest.flatten(mean))]))
    return tf.cond(is_finite, lambda: (mean, rows, checked.report), stacked)
