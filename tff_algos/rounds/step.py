"""Traces a round's client step for one client, followed by the checks that every round has."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested
from tff_algos.client.context import RoundConfig
from tff_algos.core.types import Client, travelling_bytes
from tff_algos.rounds import checks
from tff_algos.rounds.query import require_declared
from tff_algos.rounds.round import ClientOutput, Round
from tff_algos.rounds.uploads import Upload


def build_client_step(
    round: Round, uploads: Mapping[str, Upload], training: RoundConfig, download_type: tff.Type
) -> tff.Computation:
    """`(<round number, download, client, client state> -> Checked)`"""

    @training.computation(tf.int32, download_type, round.member_spec(), round.client_state_spec)
    def step(training: RoundConfig, number: Any, download: Any, client: Client, state: Any) -> Any:
        context = training.client_context(client, number, round.network.task)
        received = round.receive(download, round.keys_of(download, client))

        def run(variant: int) -> ClientOutput:
            output = round.client_step(
                received, state, dataclasses.replace(context, variant=variant)
            )
            if training.aggregation.hides_clients and is_unset(output.bytes_down):
                output = output._replace(bytes_down=travelling_bytes(download))  # all, not a choice
            return completed(output, round, uploads, received, training)

        output = by_variant(run, round, client, state)
        checked = checks.check_client(output, state, context, uploads)
        return checked._replace(state=with_spec(checked.state, round.client_state_spec))

    return step


def completed(
    output: ClientOutput,
    round: Round,
    uploads: Mapping[str, Upload],
    received: Any,
    training: RoundConfig,
) -> ClientOutput:
    """Refuses undeclared uploads, and counts the traffic that the client step has not stated."""
    require_declared(output.uploads, uploads)
    down, up = output.bytes_down, output.bytes_up
    if is_unset(down):
        down = round.download_bytes(received)
    if is_unset(up):
        up = sum(
            uploads[name].size(value, training.aggregation)
            for name, value in output.uploads.items()
        )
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


def is_unset(count: Any) -> bool:
    return isinstance(count, tuple)
