"""Vectorises a round's client step, so that a block of small clients trains in one call.

Clients of equal size run the whole step side by side, whatever it does. A step that allows padding
also takes clients of different sizes, as `client/stacked.py` describes. Clients that each take one
step of SGD need not even be told apart: the mean of their updates is one step on all their rows.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested, size_in_bytes, view
from keras_models.core.tensorflow_compat import vectorized_map
from tff_algos import runtime
from tff_algos.client.context import ClientContext, RoundConfig, SimulatedFault
from tff_algos.client.stacked import StackedClients
from tff_algos.core.types import Client
from tff_algos.core.vectorize import CannotVectorize, vectorize_any
from tff_algos.options.local import LocalOptions
from tff_algos.options.rounds import FaultOptions
from tff_algos.rounds.round import Blocks, ClientOutput, Round
from tff_algos.rounds.step import (
    Checked,
    Report,
    assess,
    by_variant,
    completed,
    discard_invalid,
    with_spec,
)
from tff_algos.rounds.uploads import Mean, Upload, floats_in

MIN_COHORT = 16  # fewer clients would not pay for tracing a second graph
_UNPADDED_TRACING = 4  # a whole client step takes this many times as long to vectorise
_MAX_CLIENTS = 64
_MAX_MODEL_BYTES = 4_000_000
_STACKED_BYTES = 1_500_000  # larger stacks of weights leave the CPU's cache, and gain nothing
_STACKED_ROWS, _POOLED_ROWS = 4096, 1024
_log = logging.getLogger("fedweave")


def are_possible(round: Round, training: RoundConfig) -> bool:
    """Says whether clients may train in blocks.

    Anything that looks at a client's batch as a whole, or changes its update on the way to the
    server, needs the clients one at a time.
    """
    local, blocks = training.local, round.blocks()
    return (
        blocks is not None
        and all(
            network.is_dense
            and size_in_bytes(network.weight_spec) <= _MAX_MODEL_BYTES
            and not (network.task.settings.get("loss") or network.has_constraints)
            for network in (round.network, *blocks.networks)
        )
        and not any(
            isinstance(upload, Mean) and upload.factory for upload in round.uploads().values()
        )
        and not (local.augment or training.strategy or local.precision == "mixed")
        and not training.logged_clients
        and training.faults.only(FaultOptions) == FaultOptions()
        and not training.aggregation.options.requested_features()
    )


def group(
    blocks: Blocks,
    local: LocalOptions,
    client_bytes: int,
    sizes: list[int],
    *arguments: Sequence[Any],
) -> list[list[int]]:
    """Forms a cohort's blocks. `arguments` are the round's lists at `CLIENTS`, as passed."""
    if len(sizes) < MIN_COHORT * blocks.graphs * (1 if blocks.padded else _UNPADDED_TRACING):
        return []
    pooled_rows = _pooled_rows(blocks, local)

    def capacity(rows: int) -> int:
        if rows <= pooled_rows:
            return min(_POOLED_ROWS // rows, _MAX_CLIENTS)
        return min(_STACKED_ROWS // rows, _STACKED_BYTES // max(client_bytes, 1), _MAX_CLIENTS)

    variants = map(blocks.variant_of, *arguments)
    kinds = variants if blocks.padded else zip(variants, sizes, strict=True)
    return runtime.form_blocks(sizes, kinds, capacity)


def build_block_step(
    round: Round,
    uploads: Mapping[str, Upload],
    training: RoundConfig,
    download_type: tff.Type,
    client_uploads: Nested,
) -> tff.Computation | None:
    """`(<round number, download, Block, stacked states> -> Checked)`

    `client_uploads` is the spec of what one client gives to the aggregators. The result is None if
    TensorFlow can't vectorise the step.
    """
    blocks, member_spec = round.blocks(), round.member_spec()
    assert blocks
    train = functools.partial(_padded, blocks.step) if blocks.padded else _of_equal_size
    pooled_rows, states_spec = _pooled_rows(blocks, training.local), stacked_spec(round)

    def step(training: RoundConfig, number: Any, download: Any, block: Any, states: Any) -> Checked:
        clients = StackedClients(training, round.network.task, number, block, member_spec)

        def run(variant: int) -> Checked:
            of_variant = dataclasses.replace(clients, variant=variant)
            return _checked(
                train(round, uploads, of_variant, download, states), states, clients, uploads
            )

        def side_by_side() -> Checked:
            scalars = {
                name: block.values[name]
                for name, spec in member_spec.items()
                if not spec.shape.rank
            }
            checked = by_variant(run, round, view(scalars, 0), view(states, 0))
            return checked._replace(state=with_spec(checked.state, states_spec))

        if not pooled_rows:
            return tf.function(side_by_side, autograph=False)()
        given = round, uploads, clients, download, client_uploads, pooled_rows
        return tf.function(lambda: _pooled_or(side_by_side, *given), autograph=False)()

    specs = tf.int32, download_type, runtime.Block.spec(member_spec), states_spec
    try:
        return training.computation(*specs)(step)
    except CannotVectorize as error:
        _log.debug("Clients train one at a time, since their step can't be vectorised: %s", error)
        return None


def stacked_spec(round: Round) -> Nested:
    """Returns the spec of a block's client states, which have a row for each client."""
    return tf.nest.map_structure(
        lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype), round.client_state_spec
    )


def _of_equal_size(
    round: Round, uploads: Mapping[str, Upload], clients: StackedClients, download: Any, states: Any
) -> ClientOutput:
    """Vectorises the whole client step. Each client has a context and rows of its own."""

    def step(member: tuple[Client, Any]) -> ClientOutput:
        client, state = member
        received = round.receive(download, round.keys_of(download, client))
        output = round.client_step(received, state, clients.context_of(client))
        return completed(output, round, uploads, received, clients.training)

    return vectorize_any(step, (clients.members(), states))


def _padded(
    own_step: Callable[[Any, StackedClients], ClientOutput] | None,
    round: Round,
    uploads: Mapping[str, Upload],
    clients: StackedClients,
    download: Any,
    states: Any,
) -> ClientOutput:
    """Vectorises the client step around its training loop, or else runs the round's `own_step`."""

    def step(context: ClientContext, member: tuple[Any, Any]) -> ClientOutput:
        received = round.receive(download, keys=member[0])
        output = round.client_step(received, member[1], context)
        return completed(output, round, uploads, received, clients.training)

    if own_step:
        finish = functools.partial(
            completed, round=round, uploads=uploads, received=download, training=clients.training
        )
        return vectorized_map(finish, own_step(download, clients))
    keys = clients.map(lambda context: round.keys_of(download, context.client))
    return clients.train(step, (keys, states))


def _checked(
    outputs: ClientOutput, states: Any, clients: StackedClients, uploads: Mapping[str, Upload]
) -> Checked:
    """Does what `check_client` does, for outputs with a row for each client."""
    is_valid, report = _assessed(outputs, clients)
    values, states = discard_invalid(is_valid, outputs, states)
    examples = tf.cast(tf.where(is_valid, clients.counts, 0), tf.float32)
    sent = {name: upload.from_block(values[name], examples) for name, upload in uploads.items()}
    return Checked(sent, states, report)


def _assessed(outputs: ClientOutput, clients: StackedClients) -> tuple[tf.Tensor, Report]:
    """Returns which clients' outputs are finite, and the sum of their reports."""
    is_valid, reports = vectorized_map(
        lambda member: assess(member[0], member[1], SimulatedFault()),
        (outputs, clients.block.sizes),
    )
    return is_valid, tf.nest.map_structure(tf.reduce_sum, reports)


def _pooled_rows(blocks: Blocks, local: LocalOptions) -> int:
    """Returns the most rows with which a client's update is linear in its gradient, or else 0."""
    is_linear = local.optimizer == "sgd" and local.local_epochs == 1 and not local.gradient_clip
    if not (blocks.pooled and is_linear):
        return 0
    return min(local.batch_size, local.max_examples or local.batch_size)


def _pooled_or(
    side_by_side: Callable[[], Checked],
    round: Round,
    uploads: Mapping[str, Upload],
    clients: StackedClients,
    download: Any,
    client_uploads: Nested,
    most_rows: int,
) -> Checked:
    """Takes one step on all the block's rows, if every client has one batch and all is finite."""
    sizes, nothing = clients.block.sizes, tf.zeros([], tf.int64)
    rows = tf.reduce_sum(sizes)

    def pooled() -> tuple[Any, ...]:
        output = round.client_step(download, (), clients.as_one_batch())
        output = completed(output, round, uploads, download, clients.training)
        weight = tf.cast(rows, tf.float32)
        sent = {
            name: uploads[name].from_client(value, weight) for name, value in output.uploads.items()
        }
        return sent, output.loss, output.bytes_down, output.bytes_up

    def skipped() -> tuple[Any, ...]:
        zeros = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape), client_uploads)
        return zeros, float("nan"), nothing, nothing

    sent, *of_each = tf.cond((tf.reduce_max(sizes) <= most_rows) & (rows > 0), pooled, skipped)
    loss, down, up = (tf.fill(tf.shape(sizes), value) for value in of_each)
    _, report = _assessed(ClientOutput({}, loss, clients.steps(sizes), (), down, up), clients)
    # If any client's update is not finite, only the stacked form can leave that one out.
    is_finite = tf.math.is_finite(loss[0] + tf.add_n([*map(tf.nn.l2_loss, floats_in(sent))]))
    return tf.cond(is_finite, lambda: Checked(sent, (), report), side_by_side)
