"""Builds the federated computation of a `Round`: send, client step, aggregate, server step."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tree

from keras_models.base.errors import InputError
from keras_models.core.structures import Nested, Update, size_in_bytes, specs_of, stacked_specs
from tff_algos import runtime
from tff_algos.aggregators.factory import Aggregation
from tff_algos.client.context import RoundConfig
from tff_algos.client.step import Optimizer
from tff_algos.core.examples import make_client
from tff_algos.core.tracing import once, traced
from tff_algos.core.types import (
    REPORTED_COUNTS,
    Client,
    ServerState,
    at_clients,
    at_server,
    travelling_bytes,
)
from tff_algos.options.rounds import AggregationOptions, Feature
from tff_algos.rounds import blocks
from tff_algos.rounds.round import Round
from tff_algos.rounds.step import build_client_step, member_spec_of, metrics_of
from tff_algos.rounds.uploads import Kept, Mean, MeanByKey, PerClient, Sum, Upload, floats_in

Aggregators = dict[str, tff.templates.AggregationProcess]
_log = logging.getLogger("fedweave.training")


class StatefulOutput(NamedTuple):
    """The result of a round whose clients keep state, which a `LearningProcess` can't return."""

    state: Any
    client_states: Any
    metrics: Any


class RoundProcess:
    """The computations of a round.

    Attributes:
        initial_model: The round's first `state.model`.
        start: `(model@SERVER -> S@SERVER)`, which gives the first state from any weights.
        next: `(S@SERVER, {client}@CLIENTS -> <state=S@SERVER, metrics@SERVER>)`. If clients keep
            state, it also takes `{C}@CLIENTS`, and returns a `StatefulOutput`.
    """

    identity = None  # a graph that refers to a process is never reused for another run

    def __init__(self, round: Round, training: RoundConfig) -> None:
        self.round, self.network = round, round.network
        self._training, self._uploads = training, dict(round.uploads())
        self._protects_people = training.aggregation.options.protects_people
        if self._protects_people:
            self._uploads = {
                name: dataclasses.replace(upload, is_noisy=True)
                for name, upload in self._uploads.items()
            }
        self.keeps_client_state = bool(tf.nest.flatten(round.client_state_spec))
        self.initial_model = round.initial_model()
        self._initial_optimizer = _constants(round.initial_optimizer())
        optimizer_type = self._initial_optimizer.type_signature.result
        self._server_spec = ServerState(tf.int32, specs_of(self.initial_model), optimizer_type, ())

        member_spec, state_spec = member_spec_of(round, training), round.client_state_spec
        distribute = self._distribution(member_spec, state_spec, training.aggregation.hides_clients)
        self._download_type = distribute.type_signature.result.member
        step = build_client_step(round, training, self._download_type)
        self._sent_spec = _specs(step.type_signature.result.uploads)
        _require_supported(self._uploads, self._sent_spec, training.aggregation)
        aggregators = self._aggregators(step)
        self.start = self._build_start(aggregators)
        self._next_fn = self._build_next(distribute, step, aggregators)
        if blocks.are_possible(round, training) and (how := round.blocks()):
            size = how.client_bytes or _fixed_size((self._sent_spec, state_spec))
            group = functools.partial(blocks.group, how, training.local, size)
            if training.is_compiled:
                group = functools.partial(blocks.group_compiled, self.network, *group.args)
            runtime.offer_blocks(self.next, self._build_block_form, group)

    @property
    def next(self) -> tff.Computation:
        """The computation of one round."""
        return self._next_fn

    def initialize(self) -> ServerState:
        """Returns the server's state before the first round."""
        return self.start(self.initial_model)

    def client(self, data: Any, *, id: int | str) -> Client:
        """Makes a cohort member. Make each once, and keep it.

        Args:
            data: Arrays `(x, y)`, or a `tf.data.Dataset` of such pairs or of `{"x", "y"}`.
            id: The client's shuffles and dropout derive from it.

        Returns:
            A dict with the client's `id` and its whole tensors `x` and `y`.
        """
        client = make_client(data, id, self.network)
        # Only the store knows each row's person, and fills this in.
        return {**client, "people": None} if self._protects_people else client

    def _build_next(
        self, distribute: tff.Computation, step: tff.Computation, aggregators: Aggregators
    ) -> tff.Computation:
        aggregation = self._training.aggregation

        def run_round(state: Any, cohort: Any, client_states: Any) -> StatefulOutput:
            without_aggregators = ServerState(state.round, state.model, state.optimizer, ())
            download = distribute(tff.federated_zip(without_aggregators), cohort, client_states)
            number = tff.federated_broadcast(state.round)
            sent, client_states, reports = tff.federated_map(
                step, (number, download, cohort, client_states)
            )
            totals, aggregator_states = self._aggregate(sent, state.aggregator, aggregators)
            total = () if aggregation.private else aggregation.sum(Sum().declare("report", reports))
            gathered = tff.federated_zip((state, totals, aggregator_states, total))
            finalize = self._server_step(gathered.type_signature.member)
            state, metrics = tff.federated_map(finalize, gathered)
            return StatefulOutput(state, Kept().declare("state", client_states), metrics)

        def run_stateless_round(state: Any, cohort: Any) -> Any:
            state, _, metrics = run_round(state, cohort, tff.federated_value((), tff.CLIENTS))
            return tff.learning.templates.LearningProcessOutput(state, metrics)

        _, _, member_type, state_type = step.type_signature.parameter
        types = self.start.type_signature.result, at_clients(member_type)
        if self.keeps_client_state:
            return tff.federated_computation(run_round, *types, at_clients(state_type))
        return tff.federated_computation(run_stateless_round, *types)

    def _aggregate(self, sent: Any, states: Any, aggregators: Aggregators) -> tuple[Any, Any]:
        """Returns each upload's aggregate and the aggregators' new states, at the server."""
        totals, new_states = {}, {}
        for name, upload in self._uploads.items():
            value = getattr(sent, name)
            if name in aggregators:
                is_averaged = upload.is_averaged(self._training.aggregation)
                pair = upload.declare(
                    name, value, is_update=True, is_weighted=True, is_averaged=is_averaged
                )
                output = aggregators[name].next(getattr(states, name), pair[0], pair[1])
                totals[name], new_states[name] = output.result, output.state
            elif isinstance(upload, Sum):
                declared = upload.declare(name, value, is_update=True)
                totals[name] = self._training.aggregation.sum(declared)
        return totals, new_states

    def _server_step(self, parameter: tff.Type) -> tff.Computation:
        round = self.round
        # An upload without tensors needs no aggregator, and its spec is also its value.
        empty = {
            name: spec[0]
            for name, spec in self._sent_spec.items()
            if not (isinstance(self._uploads[name], Sum) or tf.nest.flatten(spec[0]))
        }

        expected = self._expected_report() if self._training.aggregation.private else ()
        # The clients' graphs don't depend on the server's optimizer, so a round's key lacks it.
        optimizer = getattr(round, "optimizer", None)
        return once(_build_server_step, round, optimizer, parameter, empty, expected)

    def _expected_report(self) -> dict[str, np.generic]:
        """Returns the total of a cohort of the expected size. Private rounds send no reports."""
        aggregation = self._training.aggregation
        sizes = []
        for name, upload in self._uploads.items():
            spec = self._sent_spec[name]  # any but a sum has a weight beside its value
            sizes.append(upload.size(spec if isinstance(upload, Sum) else spec[0], aggregation))
        download = travelling_bytes(_specs(self._download_type))
        client = {"examples": 1, "bytes_down": download, "bytes_up": sum(sizes)}
        counts = {
            name: math.ceil(aggregation.cohort * client.get(name, 0)) for name in REPORTED_COUNTS
        }
        return {"loss_sum": np.float32(0)} | {
            name: np.int64(count) for name, count in counts.items()
        }

    def _distribution(self, member_spec: Any, state_spec: Any, send_all: bool) -> tff.Computation:
        types = at_server(self._server_spec), at_clients(member_spec), at_clients(state_spec)
        return once(_build_distribution, self.round, send_all, *types)

    def _aggregators(self, step: tff.Computation) -> Aggregators:
        aggregation, sent = self._training.aggregation, step.type_signature.result.uploads
        # Without the options that it does not read, more runs can share an aggregator.
        shared = dataclasses.replace(
            aggregation, options=aggregation.options.only(AggregationOptions)
        )
        return {
            name: process
            for name, upload in self._uploads.items()
            if (process := once(_build_aggregator, upload, shared, sent[name]))
        }

    def _build_start(self, aggregators: Aggregators) -> tff.Computation:
        @tff.federated_computation(at_server(self._server_spec.model))
        def start(model: Any) -> Any:
            state = ServerState(
                round=tff.federated_value(np.int32(0), tff.SERVER),
                model=model,
                optimizer=tff.federated_eval(self._initial_optimizer, tff.SERVER),
                aggregator={name: process.initialize() for name, process in aggregators.items()},
            )
            return tff.federated_zip(state)

        return start

    def _build_block_form(self) -> tff.Computation | None:
        round, block_spec = self.round, runtime.Block.spec(self.round.member_spec())
        states_spec = stacked_specs(round.client_state_spec)
        distribute = self._distribution(block_spec, states_spec, send_all=True)
        download_type = distribute.type_signature.result.member
        step = blocks.build_block_step(round, self._training, download_type, self._sent_spec)
        if step is None:
            return None
        _log.info("Small clients train in blocks, several in each call.")
        return self._build_next(distribute, step, self._aggregators(step))


class Process(RoundProcess, tff.learning.templates.LearningProcess):
    """A round without client state, as the `LearningProcess` that TFF's own tools take."""

    def __init__(self, round: Round, training: RoundConfig) -> None:
        RoundProcess.__init__(self, round, training)
        state_type = self.start.type_signature.result.member
        get_model = traced(state_type)(lambda state: state.model)
        set_model = traced(state_type, state_type.model)(
            lambda state, model: state._replace(model=model)
        )
        # `LearningProcess` needs an initializer only for its type, so it gets one of zeros. The
        # real one embeds the weights in a graph, and is built when it is first used.
        spec = self._server_spec.model
        zeros = self._initializer(
            traced()(lambda: tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), spec))
        )
        tff.learning.templates.LearningProcess.__init__(
            self, zeros, self.next, get_model, set_model
        )

    @functools.cached_property
    def initialize(self) -> tff.Computation:
        """`( -> S@SERVER)`"""
        model = self.initial_model
        return self._initializer(
            tff.tensorflow.computation(lambda: tf.nest.map_structure(tf.constant, model))
        )

    def _initializer(self, model: tff.Computation) -> tff.Computation:
        return tff.federated_computation(lambda: self.start(tff.federated_eval(model, tff.SERVER)))


def _build_distribution(round: Round, send_all: bool, *types: tff.Type) -> tff.Computation:
    @tff.federated_computation(*types)
    def distribute(state: Any, cohort: Any, client_states: Any) -> Any:
        return round.distribute(state, cohort, client_states, send_all)

    return distribute


def _build_aggregator(
    upload: Upload, aggregation: Aggregation, pair_type: tff.StructType
) -> tff.templates.AggregationProcess | None:
    factory = upload.aggregator(aggregation)
    return factory.create(*pair_type) if factory and tf.nest.flatten(_specs(pair_type[0])) else None


def _build_server_step(
    round: Round,
    _: Optimizer | None,
    parameter: tff.Type,
    empty: Mapping[str, Nested],
    expected: Any,
) -> tff.Computation:
    """`empty` holds the uploads that have no tensors, and `expected` replaces a missing report."""

    @tff.tensorflow.computation(parameter)  # without a type, it would keep the round's models
    def finalize(state: ServerState, totals: Any, aggregators: Any, total: Any) -> Any:
        totals = {**empty, **dict(totals)}
        total = total or tf.nest.map_structure(tf.constant, expected)
        new = round.next_state(state._replace(aggregator=()), totals, total["examples"] > 0)
        metrics = {**metrics_of(total), **round.metrics(totals)}
        return ServerState(state.round + 1, new.model, new.optimizer, aggregators), metrics

    return finalize


def apply_update(
    optimizer: Optimizer, state: Any, weights: Any, update: Update
) -> tuple[Any, Update]:
    """Takes a step of the server's optimizer, and returns its new state and the new weights.

    Statistics bypass the optimizer, which could make a variance negative.
    """
    gradient = tuple(-delta for delta in update.trainable)
    state, trainable = optimizer.next(state, tuple(weights.trainable), gradient)
    statistics = tuple(map(tf.add, weights.statistics, update.statistics))
    return state, Update(trainable, statistics)


def _require_supported(
    uploads: Mapping[str, Upload], sent_spec: Mapping[str, Nested], aggregation: Aggregation
) -> None:
    """Refuses options whose promise these uploads would break."""
    asked = aggregation.options.requested_features()

    def refuse(feature: Feature, name: str, reason: str) -> None:
        if feature in asked:
            raise InputError(
                f"{asked[feature]} can't be used with this method, because its upload {name!r} "
                f"{reason}. Leave that option out."
            )

    for position, (name, upload) in enumerate(uploads.items()):
        if isinstance(upload, Kept):
            raise TypeError(f"Return {name!r} as the `state` of the `ClientOutput` instead.")
        if isinstance(upload, PerClient):
            refuse(Feature.SECURE_SUM, name, "is seen for each client")
        if isinstance(upload, Mean) and upload.factory:
            for feature in asked:
                if feature != Feature.CLIPPING:  # clients do that themselves
                    refuse(feature, name, "has a factory that replaces the run's mean")
        if isinstance(upload, Sum) and floats_in(sent_spec[name]):
            refuse(Feature.ROBUST_RULE, name, "is a plain sum")
        if position or not isinstance(upload, Mean) or isinstance(upload, MeanByKey):
            refuse(Feature.PRIVACY, name, "is outside the one noisy mean that ε covers")
    leaves = tree.flatten_with_path(sent_spec)
    aggregation.check_statistics([leaf for path, leaf in leaves if "statistics" in path])


def _constants(values: Nested) -> tff.Computation:
    """Returns a computation of these values. Arrays of zeros take no room in its graph."""
    arrays = tf.nest.map_structure(lambda value: tf.convert_to_tensor(value).numpy(), values)

    def constant(array: np.ndarray) -> tf.Tensor:
        return tf.constant(array) if array.any() else tf.zeros(array.shape, array.dtype)

    return traced()(lambda: tf.nest.map_structure(constant, arrays))


def _specs(type_: tff.Type) -> Nested:
    return tff.types.type_to_tf_tensor_specs(type_)


def _fixed_size(specs: Nested) -> int:
    return size_in_bytes([spec for spec in floats_in(specs) if spec.shape.is_fully_defined()])
