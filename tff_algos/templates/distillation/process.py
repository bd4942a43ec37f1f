"""A round over prototypes: a fixed sequence of federated computations.

Each prototype first averages among its own clients. A subclass then says how knowledge crosses
between prototypes. Server-side jobs run as `CLIENTS`, so that they run side by side.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.network import ModelFn, Network, require_alike
from keras_models.core.structures import Update, Weights
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.core.types import (
    CLIENT_METRICS_SPEC,
    Client,
    ServerState,
    at_clients,
    at_server,
    client_spec,
    make_client,
    round_metrics,
)
from tff_algos.templates import averaging
from tff_algos.templates.distillation import teachers
from tff_algos.templates.distillation.options import DistillationOptions
from tff_algos.templates.distillation.student import Distillation, task_spec


@dataclasses.dataclass(frozen=True)
class PrototypeConfig:
    model_fns: Mapping[str, ModelFn]
    public_inputs: Any
    training: RoundConfig
    server_optimizer: Optimizer | None


class Averaged(NamedTuple):
    """A prototype after its clients' work."""

    weights: Weights
    own: np.ndarray  # its logits on the public data, [rows, classes]
    teachers: np.ndarray  # those of its clients' models, [rows, clients, classes]


# Student, the job's number for that student, teachers' logits, and their weights (None: alike).
Job = tuple[int, int, np.ndarray, np.ndarray | None]


class PrototypeProcess(abc.ABC):
    """Its state's `model` holds each prototype's `Weights`, by name."""

    def __init__(
        self,
        settings: PrototypeConfig,
        options: DistillationOptions,
        objective: teachers.Objective,
        sparsify: Callable[[Any, tf.Tensor], Any] = lambda vector, _: vector,
    ) -> None:
        self.networks = {name: Network(model_fn()) for name, model_fn in settings.model_fns.items()}
        self.options, self.seed = options, settings.training.seed
        require_alike(*self.networks.values())
        first = next(iter(self.networks.values()))
        self.input_spec, self.rows_spec = first.input_spec, first.rows_spec
        self.public = self._public_rows(settings.public_inputs)
        self._initial = {name: network.get_weights() for name, network in self.networks.items()}
        self._averaging = {name: _build_averaging(n, settings) for name, n in self.networks.items()}
        if options.distill_epochs:
            job = Distillation(options, objective, sparsify, self.seed, settings.training.strategy)
            self._distill = self.map_students(job.run, self.input_spec, task_spec(first.classes))

    @abc.abstractmethod
    def transfer(self, averaged: list[Averaged], round_number: Any) -> tuple[list[Weights], Any]:
        """Each prototype's new weights, and metrics."""

    def client(self, data: Any, *, id: int) -> Client:
        """A member of any prototype's cohort, from arrays `(x, y)` or a `tf.data.Dataset`."""
        return make_client(data, id, self.input_spec)

    def initialize(self) -> ServerState:
        return _joined(
            {name: start(self._initial[name]) for name, (start, _) in self._averaging.items()}
        )

    def next(self, state: ServerState, cohorts: Mapping[str, Sequence[Any]]) -> Any:
        if lacking := [name for name in self.networks if not cohorts.get(name)]:
            raise InputError(
                f"The prototype {lacking[0]!r} has no client in `cohorts`. Give it one."
            )
        states, averaged, reports = {}, [], []
        for name, (_, average) in self._averaging.items():
            own = ServerState(state.round, *(field[name] for field in state[1:]))
            states[name], report, logits, clients = average(own, list(cohorts[name]), self.public)
            # A client without rows, or whose update was left out, has nothing to teach.
            taught = [each for each, examples in clients if examples] or [logits]
            averaged.append(Averaged(states[name].model, logits, np.stack(taught, axis=1)))
            reports.append(report)
        state, metrics = _joined(states), _total_metrics(reports)
        if self.options.distill_epochs and metrics["examples"]:
            weights, more = self.transfer(averaged, state.round)
            state, metrics = (
                state._replace(model=dict(zip(states, weights, strict=True))),
                {**metrics, **more},
            )
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    def distill(
        self, averaged: list[Averaged], jobs: Sequence[Job], round_number: Any
    ) -> list[np.ndarray]:
        """Each job's task vector, flat, since the students' shapes differ."""
        tasks = []
        for student, number, logits, priors in jobs:
            priors = np.ones(logits.shape[1], np.float32) if priors is None else priors
            tasks.append(
                (np.int32(student), (np.int32(number), logits, priors, averaged[student].own))
            )
        return self._distill(([own.weights for own in averaged], self.public, round_number), tasks)

    def map_students(
        self, work: Callable[..., tf.Tensor], shared_spec: Any, task_spec: Any
    ) -> tff.Computation:
        """`(<students, shared, round>@SERVER, {<student, task>}@CLIENTS -> {result}@CLIENTS)`

        Each result is `work(index, network, weights, (shared, round), task)`.
        """
        networks, index_spec = list(self.networks.values()), tf.TensorSpec([], tf.int32)
        server_spec = ([network.weight_spec for network in networks], shared_spec, index_spec)

        @tff.tensorflow.computation(server_spec, (index_spec, task_spec))
        def run(server: Any, indexed: Any) -> tf.Tensor:
            (students, *shared), (index, task) = server, indexed
            branches = [
                functools.partial(work, at, network, students[at], shared, task)
                for at, network in enumerate(networks)
            ]
            return tf.switch_case(index, branches)

        @tff.federated_computation(at_server(server_spec), at_clients((index_spec, task_spec)))
        def for_each(server: Any, tasks: Any) -> Any:
            return tff.federated_map(run, (tff.federated_broadcast(server), tasks))

        return for_each

    def _public_rows(self, inputs: Any) -> tf.Tensor:
        spec = self.input_spec
        if not self.options.distill_epochs:
            return tf.zeros([0, *spec.shape[1:]], spec.dtype)
        if inputs is None or not len(inputs) or not spec.shape.is_compatible_with(np.shape(inputs)):
            raise InputError(
                f"Distillation needs public rows of shape {spec.shape}, not {np.shape(inputs)}."
            )
        return tf.cast(inputs, spec.dtype)


def _build_averaging(
    network: Network, settings: PrototypeConfig
) -> tuple[tff.Computation, tff.Computation]:
    """The first state, and `(S@SERVER, {client}@CLIENTS, public@SERVER ->
    <S@SERVER, report@SERVER, the average's logits@SERVER, {<logits, examples>}@CLIENTS>)`."""
    start, run_round = averaging.build_round(
        network,
        averaging.supervised_update,
        settings.training,
        server_optimizer=settings.server_optimizer,
    )
    infer = tf.function(network.infer, autograph=False)

    # This stands for the server running each uploaded model, so it is not counted as traffic.
    @tff.tensorflow.computation
    def teach(weights: Weights, update: Update, public: tf.Tensor) -> tf.Tensor:
        return infer(update.added_to(weights), public)

    @tff.federated_computation(
        start.type_signature.result,
        at_clients(client_spec(network)),
        at_server(network.input_spec),
    )
    def average(state: Any, cohort: Any, public: Any) -> Any:
        new, total, update, examples = run_round(state, cohort)
        shared = tff.federated_broadcast(tff.federated_zip((state.model, public)))
        logits = tff.federated_map(teach, (shared[0], update, shared[1]))
        own = tff.federated_map(
            tff.tensorflow.computation(lambda w, x: infer(w, x)), (new.model, public)
        )
        return new, total, own, tff.federated_zip((logits, examples))

    return start, average


def _joined(states: Mapping[str, ServerState]) -> ServerState:
    model, optimizer, aggregator = (
        dict(zip(states, own, strict=True)) for own in [*zip(*states.values(), strict=True)][1:]
    )
    return ServerState(next(iter(states.values())).round, model, optimizer, aggregator)


@tff.federated_computation(at_clients(CLIENT_METRICS_SPEC))
def _total_metrics(reports: Any) -> Any:
    return tff.federated_map(round_metrics, tff.federated_sum(reports))
