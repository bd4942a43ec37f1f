"""Traces a round's step for one client, followed by the checks and the report of every round."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested
from tff_algos.client.context import ClientContext, RoundConfig, SimulatedFault
from tff_algos.core.types import Client, Metrics, travelling_bytes, when
from tff_algos.rounds.query import require_declared
from tff_algos.rounds.round import ClientOutput, Round, require_like
from tff_algos.rounds.uploads import Upload, floats_in, map_floats

# What a client reports about its round: `REPORTED_COUNTS`, `loss_sum`, and with `--log_clients`
# the table `by_client`. The server gets the sum over the cohort.
Report = dict[str, tf.Tensor]


def build_client_step(
    round: Round, training: RoundConfig, download_type: tff.Type
) -> tff.Computation:
    """`(<round number, download, client, client state> -> Checked)`"""

    member_spec = member_spec_of(round, training)

    @training.computation(tf.int32, download_type, member_spec, round.client_state_spec)
    def step(training: RoundConfig, number: Any, download: Any, client: Client, state: Any) -> Any:
        context = training.client_context(client, number, round.network.task)
        received = round.receive(download, round.keys_of(download, context.client))

        def run(variant: int) -> ClientOutput:
            of_variant = dataclasses.replace(context, variant=variant)
            output = round.client_step(received, state, of_variant)
            if training.aggregation.hides_clients and _is_unset(output.bytes_down):
                output = output._replace(bytes_down=travelling_bytes(download))  # all, not a choice
            return completed(output, round, received, training)

        output = by_variant(run, round, context.client, state)
        checked = _check_client(output, state, context, round.uploads())
        return checked._replace(state=with_spec(checked.state, round.client_state_spec))

    return step


def member_spec_of(round: Round, training: RoundConfig) -> Client:
    """Returns the spec of a cohort member. If ε protects people, it has each row's person too."""
    people = {"people": tf.TensorSpec([None], tf.int32)}
    return round.member_spec() | (people if training.aggregation.options.protects_people else {})


def completed(
    output: ClientOutput, round: Round, received: Any, training: RoundConfig
) -> ClientOutput:
    """Refuses undeclared uploads, and counts the traffic that the client step has not stated."""
    uploads, down, up = round.uploads(), output.bytes_down, output.bytes_up
    require_declared(output.uploads, uploads)
    require_like(output.state, round.client_state_spec, "The state of the ClientOutput")
    output = output._replace(uploads=tf.nest.map_structure(tf.convert_to_tensor, output.uploads))
    if _is_unset(down):
        down = round.download_bytes(received)
    if _is_unset(up):
        up = sum(uploads[name].size(output.uploads[name], training.aggregation) for name in uploads)
    return output._replace(bytes_down=tf.cast(down, tf.int64), bytes_up=tf.cast(up, tf.int64))


def by_variant(run: Callable[[int], Any], round: Round, client: Client, state: Any) -> Any:
    """Calls `run` with the client's variant as a Python integer, in a branch of the graph."""
    if round.variants == 1:
        return run(0)
    branches = [functools.partial(run, variant) for variant in range(round.variants)]
    return tf.switch_case(tf.cast(round.variant_of(client, state), tf.int32), branches)


def with_spec(state: Nested, spec: Nested) -> Nested:
    """Gives a new client state the structure and the unknown sizes of its spec, so that a round
    returns the type that it takes."""

    def loosened(tensor: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
        return tf.compat.v1.placeholder_with_default(tensor, spec.shape)

    pairs = zip(tf.nest.flatten(state), tf.nest.flatten(spec), strict=True)
    return tf.nest.pack_sequence_as(spec, [loosened(*pair) for pair in pairs])


def _is_unset(count: Any) -> bool:
    return isinstance(count, tuple)


class Checked(NamedTuple):
    """What a client, or a block of clients, gives to the aggregators."""

    uploads: dict[str, Nested]
    state: Nested
    report: Report


def _check_client(
    output: ClientOutput, old_state: Nested, context: ClientContext, uploads: Mapping[str, Upload]
) -> Checked:
    """Applies simulated faults, discards an output that is missing or not finite, and clips."""
    if (scale := context.fault.update_scale) is not None:
        scaled = map_floats(lambda part: tf.cast(scale, part.dtype) * part, output.uploads)
        output = output._replace(uploads=scaled)
    is_valid, report = assess(output, context.rows_held, context.fault)
    if context.training.logged_clients:
        report["by_client"] = _log_table(output, context)
    values, state = discard_invalid(is_valid, output, old_state)
    if norm := context.training.aggregation.plain_clip:
        # A value that the server sees for each client may repeat one that is summed.
        for route in sorted({upload.route for upload in uploads.values()}):
            values |= clipped({n: values[n] for n in uploads if uploads[n].route == route}, norm)
    examples = tf.where(is_valid, context.examples, 0.0)
    sent = {name: upload.from_client(values[name], examples) for name, upload in uploads.items()}
    return Checked(sent, state, report)


def assess(
    output: ClientOutput, rows_held: tf.Tensor, fault: SimulatedFault
) -> tuple[tf.Tensor, Report]:
    """Returns whether one client's output has arrived and is finite, and that client's report."""
    loss_sum = output.loss * tf.cast(rows_held, tf.float32)
    # A sum of squares also catches numbers so large that clipping or weighing them would overflow.
    is_finite = tf.math.is_finite(loss_sum + _squares((output.uploads, output.state)))
    has_arrived = tf.logical_not(fault.drops_out)
    is_valid = has_arrived & is_finite
    counts = {
        "clients": 1,
        "empty_clients": is_valid & tf.equal(rows_held, 0),
        "dropped_clients": fault.drops_out,
        "stragglers": fault.straggles,
        "rejected_updates": has_arrived & ~is_finite,
        "examples": tf.where(is_valid, rows_held, 0),
        "local_steps": output.steps,
        "bytes_down": output.bytes_down,
        "bytes_up": tf.cast(has_arrived, tf.int64) * output.bytes_up,
    }
    report = {name: tf.cast(count, tf.int64) for name, count in counts.items()}
    return is_valid, {**report, "loss_sum": tf.where(is_valid, loss_sum, 0.0)}


def discard_invalid(
    is_valid: tf.Tensor, output: ClientOutput, old_state: Nested
) -> tuple[dict[str, Nested], Nested]:
    """Returns the uploads and the new state, or else zeros and the old state.

    For a block, `is_valid` is a vector and all tensors have a row for each client.
    """
    kept = output.uploads, output.state

    def choose(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
        if not is_valid.shape.rank:
            return old
        return tf.where(tf.reshape(is_valid, [-1] + [1] * (new.shape.rank - 1)), new, old)

    def replaced() -> list[tf.Tensor]:
        zeros = tf.nest.map_structure(tf.zeros_like, output.uploads)
        return [*map(choose, tf.nest.flatten(kept), tf.nest.flatten((zeros, old_state)))]

    return when(tf.reduce_all(is_valid), kept, replaced)


def clipped(value: Nested, norm: float) -> Nested:
    """Scales the float tensors of `value` down to the global norm `norm`, if theirs is larger."""
    singles = [tf.cast(tensor, tf.float32) for tensor in floats_in(value)]
    scaled = iter(tf.clip_by_global_norm(singles, norm)[0])
    return map_floats(lambda tensor: tf.cast(next(scaled), tensor.dtype), value)


def metrics_of(total: Report) -> Metrics:
    """Turns the sum of the clients' reports into a round's metrics."""
    metrics = dict(total)
    loss_sum, examples = metrics.pop("loss_sum"), tf.cast(total["examples"], tf.float32)
    return {"loss": tf.math.divide_no_nan(loss_sum, examples), **metrics}


def add_up_metrics(parts: Sequence[Metrics]) -> Metrics:
    """Combines the metrics of several cohorts, as if they had been one. It runs outside graphs."""
    total = {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}
    loss_sum = np.sum([part["loss"] * np.float32(part["examples"]) for part in parts])
    return {**total, "loss": loss_sum / np.float32(max(total["examples"], 1))}


def _log_table(output: ClientOutput, context: ClientContext) -> tf.Tensor:
    """Returns a table that is zero except for this client's row, which holds 1, its examples, its
    loss and the norm of its update. The sum over the cohort fills in the other rows."""
    examples = tf.cast(context.rows_held, tf.float32)
    loss = tf.math.divide_no_nan(output.loss * examples, examples)
    # The same tensor may be uploaded under two names.
    distinct = [*{id(tensor): tensor for tensor in floats_in(output.uploads)}.values()]
    row = tf.where(context.fault.drops_out, 0.0, [1.0, examples, loss, tf.sqrt(_squares(distinct))])
    place = tf.cast(context.client["id"], tf.int32)
    return tf.scatter_nd([[place]], [row], [context.training.logged_clients, 4])


def _squares(value: Nested) -> tf.Tensor:
    halves = [tf.cast(tf.nn.l2_loss(tensor), tf.float32) for tensor in floats_in(value)]
    return 2 * tf.add_n([tf.zeros([]), *halves])
