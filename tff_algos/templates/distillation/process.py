"""The round of the methods that distil between prototypes (models of different sizes).

Each prototype first averages its own clients' updates, in a federated computation. The rest is the
server's work: it runs the uploaded models on its public rows, and a subclass distils from them.
"""

import abc
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from numpy.typing import ArrayLike

from keras_models.base.errors import InputError
from keras_models.core.network import ModelFn, Network, require_alike
from keras_models.core.structures import Tensors, Update, Weights
from keras_models.tasks.metrics import resolve_metric
from tff_algos import runtime
from tff_algos.client.blocks import OneRun
from tff_algos.client.context import RoundConfig
from tff_algos.client.loop import Optimizer
from tff_algos.core.examples import as_tensors, make_client
from tff_algos.core.types import (
    Client,
    ServerState,
    at_clients,
    client_spec,
    round_metrics,
)
from tff_algos.server import coefficients
from tff_algos.templates import averaging
from tff_algos.templates.distillation import teachers
from tff_algos.templates.distillation.options import DistillationOptions
from tff_algos.templates.distillation.student import Distillation

_log = logging.getLogger("fedweave")
_MAX_LOGITS, _MIN_WINDOWS = 2**24, 32  # of each teacher, on text


@dataclasses.dataclass(frozen=True)
class PrototypeConfig:
    model_fns: Mapping[str, ModelFn]
    public_inputs: ArrayLike | None
    training: RoundConfig
    server_optimizer: Optimizer | None
    validation: Any = None  # labelled rows `(x, y)` at the server
    metric: str | None = None


class Averaged(NamedTuple):
    """A prototype after its clients' updates have been averaged."""

    weights: Weights
    logits: np.ndarray  # of the average, on the public rows: [rows, classes]
    teachers: np.ndarray  # the logits of its clients' models: [rows, clients, classes]


# The student's index, the job's number for that student, teachers' logits, and their weights.
Job = tuple[int, int, np.ndarray, np.ndarray | None]
Metrics = dict[str, Any]


class PrototypeProcess(abc.ABC):
    """A process whose `state.model` holds each prototype's `Weights`, by name."""

    def __init__(
        self,
        settings: PrototypeConfig,
        options: DistillationOptions,
        objective: teachers.Objective,
        sparsify: Callable[[Tensors, tf.Tensor], Tensors] = lambda vector, _: vector,
    ) -> None:
        self.networks = {name: Network(model_fn()) for name, model_fn in settings.model_fns.items()}
        self.options, self.seed = options, settings.training.seed
        require_alike(*self.networks.values())
        first = next(iter(self.networks.values()))
        self.input_spec, self.rows_spec = first.input_spec, first.rows_spec
        self.task = first.task
        options.require_task(self.task.kind)
        self.public = self._public_rows(settings.public_inputs)
        self._initial = {name: network.get_weights() for name, network in self.networks.items()}
        self._averaging = {
            name: _build_averaging(network, settings, with_updates=bool(options.distill_epochs))
            for name, network in self.networks.items()
        }
        if options.distill_epochs:
            job = Distillation(options, objective, sparsify, self.seed, settings.training.strategy)
            self._distill = [job.build(*pair) for pair in enumerate(self.networks.values())]
            self._infer = {name: _build_inference(one) for name, one in self.networks.items()}
        self.metric = resolve_metric(settings.metric, self.task.kind, self.task.outputs)
        self._validation = settings.validation
        if options.searches_scale:
            self._scale_rows = self.validation_rows("the scale", "set distill_scale to full")
            self._rescale = [_build_rescaling(one, self.metric) for one in self.networks.values()]

    @abc.abstractmethod
    def transfer(
        self, averaged: list[Averaged], round_number: int
    ) -> tuple[list[Weights], Metrics]:
        """Distils between the prototypes. Returns the new weights of each, and metrics."""

    def client(self, data: Any, *, id: int | str) -> Client:
        """Makes a member of any prototype's cohort from arrays `(x, y)` or a `tf.data.Dataset`."""
        return make_client(data, id, next(iter(self.networks.values())))

    def initialize(self) -> ServerState:
        return _joined(
            {name: start(self._initial[name]) for name, (start, _) in self._averaging.items()}
        )

    def next(
        self, state: ServerState, cohorts: Mapping[str, Sequence[object]]
    ) -> tff.learning.templates.LearningProcessOutput:
        if lacking := [name for name in self.networks if not cohorts.get(name)]:
            raise InputError(
                f"The prototype {lacking[0]!r} has no client in `cohorts`. Give it one."
            )
        states, averaged, totals = {}, [], []
        for name, (_, average) in self._averaging.items():
            before = ServerState(state.round, *(field[name] for field in state[1:]))
            states[name], total, uploads = average(before, list(cohorts[name]))
            totals.append(total)
            if self.options.distill_epochs:
                # A client that is missing, has no rows or was rejected is not a teacher.
                updates = [update for update, examples in filter(None, uploads) if examples]
                averaged.append(self._predict(name, before.model, states[name].model, updates))
        state = _joined(states)
        metrics = round_metrics(tf.nest.map_structure(lambda *each: np.sum(each, axis=0), *totals))
        if averaged and metrics["examples"]:
            weights, more = self.transfer(averaged, state.round)
            if self.options.searches_scale:
                weights, scales = self._rescaled(averaged, weights)
                more = {**more, **scales}
            state = state._replace(model=dict(zip(states, weights, strict=True)))
            metrics = {**metrics, **more}
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    def distill(
        self, averaged: list[Averaged], jobs: Sequence[Job], round_number: int
    ) -> list[np.ndarray]:
        """Runs the jobs in parallel, and returns the flattened task vector of each."""

        def run(index: int, number: int, logits: np.ndarray, priors: np.ndarray | None) -> Any:
            priors = np.ones(logits.shape[1], np.float32) if priors is None else priors
            rows = self.public, logits, averaged[index].logits
            return self._distill[index](averaged[index].weights, rows, priors, round_number, number)

        return runtime.server_map(run, jobs)

    def validation_rows(self, searched: str, advice: str) -> Any:
        """Returns the server's labelled rows, without which nothing can be `searched`."""
        if self._validation is None or not len(self._validation[1]):
            raise InputError(
                f"Searching {searched} needs `validation` rows. Pass some, or {advice}."
            )
        return as_tensors(self._validation, next(iter(self.networks.values())))

    def _rescaled(
        self, averaged: list[Averaged], distilled: list[Weights]
    ) -> tuple[list[Weights], Metrics]:
        def rescale(student: int, moved: Weights) -> tuple[Weights, np.ndarray]:
            return self._rescale[student](averaged[student].weights, moved, self._scale_rows)

        found = runtime.server_map(rescale, [*enumerate(distilled)])
        weights, scales = zip(*found, strict=True)
        return [*weights], {f"scale_{n}": own for n, own in zip(self.networks, scales, strict=True)}

    def _predict(self, name: str, old: Weights, new: Weights, updates: list[Update]) -> Averaged:
        """Runs the average and each client's model on the public rows."""
        old = tf.nest.map_structure(tf.convert_to_tensor, old)  # once, for all clients
        unchanged = Update(*tf.nest.map_structure(np.zeros_like, new[:2]))
        jobs = [(new, unchanged, self.public), *((old, one, self.public) for one in updates)]
        logits, *clients = runtime.server_map(self._infer[name], jobs)
        return Averaged(new, logits, np.stack(clients or [logits], axis=1))

    def _public_rows(self, inputs: ArrayLike | None) -> tf.Tensor:
        spec = self.input_spec
        if not self.options.distill_epochs:
            return tf.zeros([0, *spec.shape[1:]], spec.dtype)
        if (
            inputs is None
            or not np.size(inputs)
            or not spec.shape.is_compatible_with(np.shape(inputs))
        ):
            found = () if inputs is None else np.shape(inputs)
            raise InputError(f"Distillation needs public rows of shape {spec.shape}, not {found}.")
        rows = tf.cast(inputs, spec.dtype)
        return self._within_memory(rows) if self.task.positions else rows

    def _within_memory(self, windows: tf.Tensor) -> tf.Tensor:
        """Takes an even sample of windows, since every teacher's logits on them are kept."""
        limit = _MAX_LOGITS // (self.task.positions[0] * self.task.outputs)
        if len(windows) <= limit:
            return windows
        if limit < _MIN_WINDOWS:
            raise InputError(
                f"Distillation keeps each teacher's logits, and those of {self.task.outputs:,} "
                f"tokens fit for only {limit} windows. Use models on bytes, such as gpt, or a "
                "method that does not distil."
            )
        _log.info("Distilling on %d of the %d public windows, to fit memory.", limit, len(windows))
        return tf.gather(windows, np.linspace(0, len(windows) - 1, limit).astype(int))


def _build_averaging(
    network: Network, settings: PrototypeConfig, *, with_updates: bool
) -> tuple[tff.Computation, tff.Computation]:
    """Returns the initializer, and a round of type `(S@SERVER, {client}@CLIENTS ->
    <S@SERVER, summed metrics@SERVER, {<update, examples>}@CLIENTS>)`."""
    start, run_round = averaging.build_round(
        network,
        averaging.supervised_update,
        settings.training,
        server_optimizer=settings.server_optimizer,
    )

    def build(member_spec: Any, *train: tff.Computation) -> tff.Computation:
        @tff.federated_computation(start.type_signature.result, at_clients(member_spec))
        def average(state: tff.Value, cohort: tff.Value) -> tuple[tff.Value, ...]:
            new, total, update, examples = run_round(state, cohort, *train)
            return new, total, tff.federated_zip((update, examples)) if with_updates else ()

        return average

    average, update = build(client_spec(network)), OneRun(averaging.supervised_update)
    averaging.offer_blocks(
        average, build, network, update, settings.training, with_updates=with_updates
    )
    return start, average


def _build_inference(network: Network) -> tff.Computation:
    spec = network.weight_spec

    @tff.tensorflow.computation(spec, Update(*spec[:2]), network.input_spec)
    def infer(weights: Weights, update: Update, x: tf.Tensor) -> tf.Tensor:
        return network.infer(update.added_to(weights), x)

    return infer


def _build_rescaling(network: Network, metric: str) -> tff.Computation:
    @tff.tensorflow.computation(network.weight_spec, network.weight_spec, network.rows_spec)
    def rescale(base: Weights, moved: Weights, rows: Tensors) -> tuple[Weights, tf.Tensor]:
        return coefficients.rescale(network, base, moved, rows, metric)

    return rescale


def _joined(states: Mapping[str, ServerState]) -> ServerState:
    """Turns a state for each prototype into one state whose fields are dicts by prototype."""
    rounds, *fields = zip(*states.values(), strict=True)
    return ServerState(rounds[0], *(dict(zip(states, field, strict=True)) for field in fields))
