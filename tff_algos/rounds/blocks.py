"""Vectorises a round's client step, so that a block of small clients trains in one call.

Clients of equal size run the whole step side by side, whatever it does. A step that allows padding
also takes clients of different sizes, as `client/stacked.py` describes. Clients that each take one
step of SGD need not even be told apart: the mean of their updates is one step on all their rows.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.checks import is_convolutional
from keras_models.core.network import Network
from keras_models.core.structures import Nested, size_in_bytes, stacked_specs, view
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
from tff_algos.rounds.uploads import floats_in

MIN_COHORT = 16  # fewer clients would not pay for tracing a second graph
_UNPADDED_TRACING = 4  # a whole client step takes this many times as long to vectorise
_MAX_CLIENTS = 64
_MAX_MODEL_BYTES = 4_000_000
_STACKED_BYTES = 1_500_000  # larger stacks of weights leave the CPU's cache, and gain nothing
_STACKED_ROWS, _POOLED_ROWS = 4096, 1024
# Estimates with a margin, for gradients, moments, updates and a padded width. None is measured.
_WEIGHT_COPIES, _ACTIVATION_COPIES = 12, 6
_log = logging.getLogger("fedweave")


def are_possible(round: Round, training: RoundConfig) -> bool:
    """Says whether clients may train in blocks.

    Anything that looks at a client's batch as a whole, or changes its update on the way to the
    server, needs the clients one at a time.
    """
    local, blocks = training.local, round.blocks()
    if blocks is None or (training.is_compiled and not blocks.padded):
        return False

    def suits(network: Network) -> bool:
        if network.task.settings.get("loss") or network.has_constraints:
            return False
        if training.is_compiled:
            return is_convolutional(network.model)
        is_small = size_in_bytes(network.weight_spec) <= _MAX_MODEL_BYTES
        return network.is_dense and is_small and not (local.augment or local.precision == "mixed")

    return (
        all(map(suits, (round.network, *blocks.networks)))
        and not any(getattr(upload, "factory", None) for upload in round.uploads().values())
        and not (training.strategy or training.logged_clients or training.even_batches)
        and training.faults.only(FaultOptions) == FaultOptions()
        and not (training.aggregation.private or training.aggregation.options.requested_features())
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

    # A single client of several steps would keep a block from being pooled.
    shapes = [0 < pooled_rows < size if blocks.padded else size for size in sizes]
    kinds = zip(map(blocks.variant_of, *arguments), shapes, strict=True)
    return runtime.form_blocks(sizes, kinds, capacity)


def group_compiled(
    network: Network,
    blocks: Blocks,
    local: LocalOptions,
    client_bytes: int,
    sizes: list[int],
    *arguments: Sequence[Any],
) -> list[list[int]]:
    """Does what `group` does for a compiled step: blocks are as large as a GPU's memory allows.

    A block takes as many steps as its largest client, so none has under a quarter of those.
    """
    models = max(client_bytes / size_in_bytes(network.weight_spec), 1)  # such as DDOME's experts
    values = max(each.values_per_row for each in (network, *blocks.networks))
    per_gpu = math.ceil(len(sizes) / max(len(runtime.gpus()), 1))

    def capacity(rows: int) -> int:
        activations = 4 * models * values * min(local.batch_size, rows)
        data = 4 * rows * math.prod(network.input_spec.shape[1:])
        needed = _WEIGHT_COPIES * client_bytes + _ACTIVATION_COPIES * activations + data
        return min(int(runtime.bytes_per_worker() / needed), per_gpu)

    def length(rows: int) -> int:
        steps = math.ceil(min(rows, local.max_examples or rows) / local.batch_size)
        return (max(steps, 1).bit_length() + 1) // 2

    kinds = zip(map(blocks.variant_of, *arguments), map(length, sizes), strict=True)
    return runtime.form_blocks(sizes, kinds, capacity, least_mean=0)


def build_block_step(
    round: Round, training: RoundConfig, download_type: tff.Type, client_uploads: Nested
) -> tff.Computation | None:
    """`(<round number, download, Block, stacked states> -> Checked)`

    `client_uploads` is the spec of what one client gives to the aggregators. The result is None if
    TensorFlow can't vectorise the step.
    """
    member_spec, states_spec = round.member_spec(), stacked_specs(round.client_state_spec)
    pooled_rows = 0 if training.is_compiled else _pooled_rows(round.blocks(), training.local)

    def step(training: RoundConfig, number: Any, download: Any, block: Any, states: Any) -> Checked:
        clients = StackedClients(training, round.network.task, number, block, member_spec)

        def run(variant: int) -> Checked:
            of_variant = dataclasses.replace(clients, variant=variant)
            return _checked(round, _train(round, of_variant, download, states), states, clients)

        def side_by_side() -> Checked:
            scalars = [name for name, spec in member_spec.items() if not spec.shape.rank]
            first = {name: block.values[name][0] for name in scalars}
            checked = by_variant(run, round, first, view(states, 0))
            return checked._replace(state=with_spec(checked.state, states_spec))

        def pooled() -> Checked:
            return _pooled_or(side_by_side, round, clients, download, client_uploads, pooled_rows)

        return tf.function(pooled if pooled_rows else side_by_side, autograph=False)()

    specs = tf.int32, download_type, runtime.Block.spec(member_spec), states_spec
    try:
        return training.computation(*specs)(step)
    except CannotVectorize as error:
        _log.debug("Clients train one at a time, since their step can't be vectorised: %s", error)
        return None


def _train(round: Round, clients: StackedClients, download: Any, states: Any) -> ClientOutput:
    """Returns the clients' outputs, with a row for each. Without padding, the whole client step is
    vectorised. With it, the step is vectorised around its training loop."""
    blocks, training = round.blocks(), clients.training
    assert blocks

    def step(context: ClientContext, keys: Nested, state: Any) -> ClientOutput:
        received = round.receive(download, keys)
        return completed(round.client_step(received, state, context), round, received, training)

    def whole_step(member: tuple[Client, Any]) -> ClientOutput:
        client, state = member
        return step(clients.context_of(client), round.keys_of(download, client), state)

    if not blocks.padded:
        return vectorize_any(whole_step, (clients.members(), states))
    if blocks.step:
        outputs = blocks.step(download, clients)
        return vectorized_map(lambda output: completed(output, round, download, training), outputs)
    keys = clients.map(lambda context: round.keys_of(download, context.client))
    return clients.train(lambda context, member: step(context, *member), (keys, states))


def _checked(round: Round, outputs: ClientOutput, states: Any, clients: StackedClients) -> Checked:
    """Discards the outputs that are not finite, and combines the others for the aggregators."""
    is_valid, report = _assessed(outputs, clients)
    values, states = discard_invalid(is_valid, outputs, states)
    examples = tf.cast(tf.where(is_valid, clients.counts, 0), tf.float32)
    uploads = round.uploads()
    sent = {name: upload.from_block(values[name], examples) for name, upload in uploads.items()}
    return Checked(sent, states, report)


def _assessed(outputs: ClientOutput, clients: StackedClients) -> tuple[tf.Tensor, Report]:
    """Returns which clients' outputs are finite, and the sum of their reports."""
    is_valid, reports = vectorized_map(
        lambda member: assess(member[0], member[1], SimulatedFault()),
        (outputs, clients.block.sizes),
    )
    return is_valid, tf.nest.map_structure(tf.reduce_sum, reports)


def _pooled_rows(blocks: Blocks | None, local: LocalOptions) -> int:
    """Returns the most rows with which a client's update is linear in its gradient, or else 0."""
    is_linear = local.optimizer == "sgd" and local.local_epochs == 1 and not local.gradient_clip
    if not (blocks and blocks.pooled and is_linear):
        return 0
    return min(local.batch_size, local.max_examples or local.batch_size)


def _pooled_or(
    side_by_side: Callable[[], Checked],
    round: Round,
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
        output = completed(output, round, download, clients.training)
        uploads, weight = round.uploads(), tf.cast(rows, tf.float32)
        sent = {name: uploads[name].from_client(output.uploads[name], weight) for name in uploads}
        return sent, output.loss, output.bytes_down, output.bytes_up

    def skipped() -> tuple[Any, ...]:
        zeros = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape), client_uploads)
        return zeros, float("nan"), nothing, nothing

    sent, *per_client = tf.cond((tf.reduce_max(sizes) <= most_rows) & (rows > 0), pooled, skipped)
    loss, down, up = (tf.fill(tf.shape(sizes), value) for value in per_client)
    _, report = _assessed(ClientOutput({}, loss, clients.steps(sizes), (), down, up), clients)
    # If any client's update is not finite, only the stacked form can leave that one out.
    is_finite = tf.math.is_finite(loss[0] + tf.add_n([*map(tf.nn.l2_loss, floats_in(sent))]))
    return tf.cond(is_finite, lambda: Checked(sent, (), report), side_by_side)
