"""The round of the methods that train a model for each device prototype and distil between them.

Each prototype first averages its own clients' updates, in a federated computation. The server then
runs the clients' models on its public rows, and a subclass distils from their logits.
"""

import abc
import dataclasses
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from numpy.typing import ArrayLike

from keras_models.architectures.names import smaller_models
from keras_models.base.apportion import apportion
from keras_models.base.errors import InputError
from keras_models.core.network import Network, require_alike
from keras_models.core.structures import Update, Weights, size_in_bytes, stacked_specs, view
from keras_models.tasks.registry import task_class
from tff_algos import runtime
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.step import Optimizer
from tff_algos.core.examples import as_tensors
from tff_algos.core.tracing import traced
from tff_algos.core.types import Client, Metrics, ServerState
from tff_algos.options.distillation import Prototype
from tff_algos.options.rounds import Feature
from tff_algos.rounds.process import RoundProcess
from tff_algos.rounds.round import Blocks, ClientOutput
from tff_algos.rounds.step import add_up_metrics
from tff_algos.rounds.uploads import PerClient, Upload
from tff_algos.server.distillation import Objective, build_distillation, build_rescaling
from tff_algos.templates.averaging import AveragingRound
from tff_algos.templates.method import Cohort, Method, ModelDescription, OptionsT
from tff_algos.templates.setting import Population, RunRequest, sample

_log = logging.getLogger("fedweave")
_DEFAULT_SHARES = {"small": 0.5, "medium": 0.3, "large": 0.2}  # of the clients, by prototype
_MAX_LOGITS, _MIN_WINDOWS = 2**24, 32  # for each teacher, on text
_CLIENTS_IN_A_CALL, _BYTES_IN_A_CALL = 32, 500_000  # of the models that run on the public rows


class Averaged(NamedTuple):
    """A prototype after its clients' updates have been averaged."""

    weights: Weights
    logits: np.ndarray  # the average's logits on the public rows, [rows, classes]
    teachers: np.ndarray  # the logits of its clients' models, [rows, clients, classes]


class TeacherRound(AveragingRound):
    """FedAvg in which the server also sees each client's update, and returns them as a metric."""

    def client_step(self, received: Weights, _: Any, context: ClientContext) -> ClientOutput:
        output = super().client_step(received, (), context)
        update = output.uploads["model"]
        uploads = {"model": update, "updates": update}
        return output._replace(uploads=uploads, bytes_up=size_in_bytes(update))  # counted once

    def uploads(self) -> dict[str, Upload]:
        return {**super().uploads(), "updates": PerClient()}

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        return {"updates": totals["updates"]}

    def blocks(self) -> Blocks:
        return Blocks(padded=True, client_bytes=size_in_bytes(self.network.weight_spec))


class PrototypeProcess(abc.ABC):
    """A process whose `state.model` holds each prototype's `Weights`, by name."""

    def __init__(
        self,
        models: Mapping[str, Any],
        public_inputs: ArrayLike | None,
        validation: Any,
        options: Any,
        training: RoundConfig,
        server_optimizer: Optimizer | None = None,
        metric: str | None = None,
    ) -> None:
        self.networks = {name: Network(model) for name, model in models.items()}
        networks = list(self.networks.values())
        require_alike(*networks)
        self.network, self.seed = networks[0], training.seed
        task = self.network.task
        rows = None if validation is None else as_tensors(validation, self.network)
        self.validation = rows if rows and len(rows[1]) else None
        self.metric = task.resolve_metric(metric)
        self.options = options = options.resolved(task, self.validation is not None)
        self.lambdas = options.given_lambdas(len(networks))
        round_class = TeacherRound if options.distill_epochs else AveragingRound
        self.averaging = {
            name: RoundProcess(round_class(network, server_optimizer=server_optimizer), training)
            for name, network in self.networks.items()
        }
        if not options.distill_epochs:
            return
        self.public = _public_rows(public_inputs, self.network)
        self._infer = {name: _build_inference(network) for name, network in self.networks.items()}
        self._distill = [
            build_distillation(network, self.objective(), options, training) for network in networks
        ]
        self.merges = [self.build_merge(network) for network in networks]
        if options.distill_scale == "search":
            self._rescale = [build_rescaling(network, self.metric) for network in networks]

    @abc.abstractmethod
    def objective(self) -> Objective:
        """Returns what a student minimises on the public rows."""

    @abc.abstractmethod
    def build_merge(self, network: Network) -> tff.Computation:
        """Builds the computation, kept in `merges`, that adds a student's task vectors to it."""

    @abc.abstractmethod
    def transfer(
        self, averaged: list[Averaged], round_number: int
    ) -> tuple[list[Weights], Metrics]:
        """Distils between the prototypes. Returns the new weights of each, and metrics."""

    def client(self, data: Any, *, id: int | str) -> Client:
        """Makes a member of any prototype's cohort from arrays `(x, y)` or a `tf.data.Dataset`."""
        return next(iter(self.averaging.values())).client(data, id=id)

    def initialize(self) -> ServerState:
        """Returns the state before the first round."""
        return _joined({name: process.initialize() for name, process in self.averaging.items()})

    def next(
        self, state: ServerState, cohorts: Mapping[str, Sequence[object]]
    ) -> tff.learning.templates.LearningProcessOutput:
        """Runs one round. `cohorts` has a list of clients under each prototype's name."""
        if lacking := [name for name in self.networks if not cohorts.get(name)]:
            raise InputError(
                f"The prototype {lacking[0]!r} has no client in `cohorts`. Give it one."
            )
        states, averaged, reports = {}, [], []
        for name, process in self.averaging.items():
            before = ServerState(state.round, *(field[name] for field in state[1:]))
            states[name], report = process.next(before, list(cohorts[name]))
            if self.options.distill_epochs:
                updates = report.pop("updates")
                averaged.append(self._predict(name, before.model, states[name].model, updates))
            reports.append(report)
        state, metrics = _joined(states), add_up_metrics(reports)
        if averaged and metrics["examples"]:
            weights, lambdas = self.transfer(averaged, state.round)
            weights, scales = self._rescaled(averaged, weights)
            state = state._replace(model=dict(zip(states, weights, strict=True)))
            metrics = {**metrics, **lambdas, **scales}
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    def distill(
        self, student: Averaged, teachers: np.ndarray, priors: np.ndarray, job: tuple[int, int, int]
    ) -> np.ndarray:
        """Distils the logits `teachers`, weighted by `priors`, into a student, and returns its flat
        task vector. `job` is the round, the student's index and the job's number."""
        rows = self.public, teachers, student.logits
        return self._distill[job[1]](student.weights, rows, np.float32(priors), job)

    def _predict(self, name: str, old: Weights, new: Weights, stacked: Update) -> Averaged:
        """Runs the average and each client's model on the public rows. `stacked` has no row for a
        client that was missing, had no examples or was rejected."""
        count = len(tf.nest.flatten(stacked)[0])
        # A call costs more than a small model's arithmetic, so each takes several clients.
        size = min(max(_BYTES_IN_A_CALL // size_in_bytes(old), 1), _CLIENTS_IN_A_CALL)
        old = tf.nest.map_structure(tf.convert_to_tensor, old)  # once, for all clients
        unchanged = Update(*tf.nest.map_structure(lambda a: np.zeros_like(a)[None], new[:2]))
        parts = (view(stacked, slice(start, start + size)) for start in range(0, count, size))
        jobs = [(new, unchanged, self.public), *((old, part, self.public) for part in parts)]
        logits, *teachers = runtime.server_map(self._infer[name], jobs)
        return Averaged(new, logits[:, 0], np.concatenate(teachers or [logits], axis=1))

    def _rescaled(
        self, averaged: list[Averaged], distilled: list[Weights]
    ) -> tuple[list[Weights], Metrics]:
        """Keeps as much of each student's distillation as `distill_scale` says."""
        if self.options.distill_scale == "full":
            return distilled, {}

        def rescale(student: int, moved: Weights) -> tuple[Weights, np.ndarray]:
            return self._rescale[student](averaged[student].weights, moved, self.validation)

        weights, scales = zip(*runtime.server_map(rescale, [*enumerate(distilled)]), strict=True)
        names = [f"scale_{name}" for name in self.networks]
        return [*weights], dict(zip(names, scales, strict=True))


class PrototypeMethod(Method[OptionsT, PrototypeProcess]):
    """A method whose options extend `PrototypeOptions`, and whose round is its `process_class`."""

    process_class: ClassVar[type[PrototypeProcess]]
    protocol = "global_test"
    defaults: ClassVar = {"rounds": 30, "local_epochs": 5}
    takes_public_data = True
    features = frozenset({Feature.CLIPPING})
    fine_tuning_rates = ("distill_learning_rate",)
    limitation = "its server distils from each client's own model"

    @classmethod
    def resolve_options(cls, options: Any, request: RunRequest) -> Any:
        population = request.population
        if not options.prototypes:
            sizes = zip(_DEFAULT_SHARES.items(), smaller_models(request.model), strict=True)
            default = [f"{name}={model}:{share}" for (name, share), model in sizes]
            count = len(set(population.tiers.values())) or len(population.sizes)
            prototypes = default[-count:]
            while len(prototypes) > 1 and _untrained(prototypes, request):
                prototypes = prototypes[1:]
            options = dataclasses.replace(options, prototypes=prototypes)
        if name := _untrained(options.prototypes, request):
            raise InputError(
                f"The sites of the prototype {name!r} can't train it: "
                f"{population.rule_for_updates(request.hides_clients)}. Raise its share, or use "
                "fewer prototypes."
            )
        options.given_lambdas(len(options.prototypes))
        if options.distill_epochs and "public" not in population.pools:
            raise InputError(
                "Distillation needs unlabelled public data, and this dataset has none. Pass "
                "--public_data FILE, or partition again with a larger --server_share."
            )
        return options.resolved(task_class(population.task), "validation" in population.pools)

    @classmethod
    def model_names(cls, options: Any, model: str) -> list[str]:
        return [Prototype.parse(text).model for text in options.prototypes]

    def build(self) -> PrototypeProcess:
        setting = self.setting
        options: Any = self.options
        self._members = _assign_clients(options.prototypes, setting.population)
        return self.process_class(
            {prototype.name: setting.start_model(prototype.model) for prototype in self._members},
            setting.server_rows("public")[0] if options.distill_epochs else None,
            setting.server_rows("validation") if "validation" in setting.population.pools else None,
            options,
            setting.training,
            tff.learning.optimizers.build_sgdm(
                options.server_learning_rate, options.server_momentum or None
            ),
            setting.metric,
        )

    def computations(self) -> dict[str, tff.Computation]:
        return {f"round of {name}": part.next for name, part in self.process.averaging.items()}

    def initialize(self) -> ServerState:
        return self.process.initialize()

    def sample_cohort(self, round_number: int) -> list[int]:
        random = self.setting.random(round_number)
        return [
            client
            for prototype, clients in self._members.items()
            for client in sample(random, clients, self._cohort_size(prototype))
        ]

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        clients = iter(cohort.clients)
        cohorts = {
            prototype.name: [*itertools.islice(clients, self._cohort_size(prototype))]
            for prototype in self._members
        }
        return self.process.next(state, cohorts)

    def describe_model(self) -> ModelDescription:
        single, specs = super().describe_model(), self.setting.specs
        members = {
            prototype.name: {
                **single.predictor,
                "model": dataclasses.asdict(specs[prototype.model]),
                "clients": clients,
            }
            for prototype, clients in self._members.items()
        }
        return single._replace(predictor={"kind": "prototypes", "members": members})

    def _cohort_size(self, prototype: Prototype) -> int:
        clients = len(self._members[prototype])
        if prototype.participation:
            return max(round(prototype.participation * clients), 1)
        return min(math.ceil(self.setting.clients_per_round / len(self._members)), clients)


def _untrained(texts: Sequence[str], request: RunRequest) -> str | None:
    """Names the first prototype whose real sites would always withhold its update."""
    for prototype, clients in _assign_clients(texts, request.population).items():
        if not request.population.may_train(clients, request.hides_clients):
            return prototype.name
    return None


def _assign_clients(texts: Sequence[str], population: Population) -> dict[Prototype, list[int]]:
    """Gives each prototype one of the dataset's tiers. Without tiers it gives each its share of
    the clients, and the first prototype gets the smallest clients."""
    prototypes = [Prototype.parse(text) for text in texts]
    if len({prototype.name for prototype in prototypes}) < len(prototypes):
        raise InputError(
            "Two prototypes have the same name. Give each its own, as in phone=mlp,tablet=mlp."
        )
    if tiers := population.tiers:
        count = max(tiers.values()) + 1
        if count != len(prototypes):
            raise InputError(
                f"The dataset was partitioned with {count} --data_shares. Give {count} "
                f"prototypes, not {len(prototypes)}."
            )
        groups = [[client for client in tiers if tiers[client] == tier] for tier in range(count)]
    else:
        order = sorted(population.sizes, key=population.sizes.__getitem__)
        counts = apportion([prototype.share for prototype in prototypes], len(order))
        ends = itertools.accumulate(counts, initial=0)
        groups = [sorted(order[start:end]) for start, end in itertools.pairwise(ends)]
    for prototype, clients in zip(prototypes, groups, strict=True):
        if not clients:
            raise InputError(
                f"The prototype {prototype.name!r} gets none of the {len(population.sizes)} "
                "clients that train. Raise its share, or use fewer prototypes."
            )
    return dict(zip(prototypes, groups, strict=True))


def _public_rows(inputs: ArrayLike | None, network: Network) -> tf.Tensor:
    """Checks the public rows. Of text or masks it takes an even sample, since every teacher's
    logits on them must fit in memory."""
    spec, task = network.input_spec, network.task
    shape = () if inputs is None else np.shape(inputs)
    if 0 in shape or not spec.shape.is_compatible_with(shape):
        raise InputError(f"Distillation needs public rows of shape {spec.shape}, not {shape}.")
    rows = tf.cast(inputs, spec.dtype)
    limit = (
        _MAX_LOGITS // math.prod([*task.positions, task.outputs]) if task.positions else len(rows)
    )
    if len(rows) <= limit:
        return rows
    if limit < _MIN_WINDOWS and task.reads_windows:
        raise InputError(
            f"Distillation keeps each teacher's logits, and those of {task.outputs:,} tokens fit "
            f"for only {limit} windows. Use models on bytes, such as gpt, or a method that does "
            "not distil."
        )
    limit = max(limit, 1)
    _log.info("Distilling on %d of the %d public examples, to fit memory.", limit, len(rows))
    return tf.gather(rows, np.linspace(0, len(rows) - 1, limit).astype(int))


def _build_inference(network: Network) -> tff.Computation:
    """Builds the computation from weights and stacked updates to `[rows, updates, classes]`."""
    spec = network.weight_spec

    @traced(spec, Update(*stacked_specs(spec[:2])), network.input_spec)
    def infer(weights: Weights, updates: Update, x: tf.Tensor) -> tf.Tensor:
        @tf.autograph.experimental.do_not_convert
        def logits_of(update: Update) -> tf.Tensor:
            return network.infer(update.added_to(weights), x)

        logits = tf.map_fn(
            logits_of, updates, parallel_iterations=1, fn_output_signature=tf.float32
        )
        return tf.transpose(logits, [1, 0, *range(2, logits.shape.rank)])

    return infer


def _joined(states: Mapping[str, ServerState]) -> ServerState:
    """Turns a state for each prototype into one state whose fields are dicts by prototype."""
    rounds, *fields = zip(*states.values(), strict=True)
    return ServerState(rounds[0], *(dict(zip(states, field, strict=True)) for field in fields))
