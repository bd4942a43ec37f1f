"""The round of pFedMoE and its baselines, whose clients keep models of their own.

The server sends the shared parts of a personal model. A client trains them with its private parts,
keeps those, and uploads its update of the shared ones.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.architectures.names import check_name, larger_models
from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.core.structures import Update, Weights, size_in_bytes
from keras_models.personalized.parts import Parts, PersonalModel, PersonalModels, client_state
from tff_algos.aggregators.mean import WeightedFactory
from tff_algos.client.context import ClientContext, RoundConfig
from tff_algos.client.step import Groups
from tff_algos.core.types import Client, ClientResult, ServerState, client_spec
from tff_algos.options.rounds import ALL_FEATURES, FaultOptions
from tff_algos.rounds.process import RoundProcess
from tff_algos.rounds.query import build_query
from tff_algos.rounds.round import Blocks, ClientOutput, Round
from tff_algos.rounds.step import with_spec
from tff_algos.rounds.uploads import Kept, Mean
from tff_algos.runtime import ClientHandle
from tff_algos.templates.method import Method, ModelDescription, OptionsT
from tff_algos.templates.setting import Population, RunRequest

# (parts, x, y, seed) -> (the batch's loss, the new statistics of the parts that have any)
PartsLoss = Callable[[Parts, tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, dict[str, Any]]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArchitectureOptions(Options):
    architectures: tuple[str, ...] = option(
        (),
        "The private models, which are given to the clients in turn. CLIENT=MODEL sets one "
        "client's model. By default there are five variants of --model, the shared model.",
    )


def train_parts(
    loss: PartsLoss, parts: Parts, context: ClientContext, frozen: set[str], **settings: Any
) -> ClientResult:
    """Runs the local loop with one group of weights for each part that is not `frozen`."""
    learning = [name for name, part in parts.items() if name not in frozen and part.trainable]

    def assemble(groups: Groups, statistics: Any) -> Parts:
        return parts | {
            name: Weights(groups[name], statistics[name], parts[name].frozen) for name in groups
        }

    def on_batch(groups: Groups, statistics: Any, batch: Any, seed: tf.Tensor) -> Any:
        value, new = loss(assemble(groups, statistics), batch[0], batch[1], seed)
        return value, {name: new.get(name, old) for name, old in statistics.items()}

    trained = context.train(
        on_batch,
        {name: parts[name].trainable for name in learning},
        {name: parts[name].statistics for name in learning},
        **settings,
    )
    return trained._replace(weights=assemble(trained.weights.groups, trained.weights.statistics))


@dataclasses.dataclass
class PersonalRound(Round):
    """A client's state is the index of its architecture, and its private parts as one vector."""

    models: PersonalModels
    method: type["PersonalMethod[Any]"]
    options: Any
    aggregator: WeightedFactory | None = None
    architecture_of: Mapping[int, int] | None = None  # by client, for states that are handles
    untraced = ("aggregator", "architecture_of")

    def __post_init__(self) -> None:
        self.network, self.client_state_spec = self.models.network, self.models.state_spec
        self.variants = len(self.models.members)

    def initial_model(self) -> Any:
        return self.models.server_model

    def variant_of(self, client: Client, client_state: Any) -> tf.Tensor:
        return client_state["architecture"]

    def client_step(self, received: Any, client_state: Any, context: ClientContext) -> ClientOutput:
        models, method, options = self.models, self.method, self.options
        parts = models.parts(context.variant, received, client_state["weights"])
        trained = method.train(options, models.members[context.variant], parts, context, set())
        shared = {name: trained.weights[name] for name in models.sharing}
        upload, size = method.upload(options, dict(received["shared"]), shared, context)
        state = {**client_state, "weights": models.pack(trained.weights)}
        return ClientOutput({"shared": upload}, trained.loss, trained.steps, state, bytes_up=size)

    def uploads(self) -> dict[str, Mean]:
        declared = self.method.declare_upload(self.network)
        return {"shared": dataclasses.replace(declared, factory=self.aggregator)}

    def server_step(self, state: ServerState, totals: dict[str, Any]) -> ServerState:
        shared = self.method.apply(self.options, state.model["shared"], totals["shared"])
        shared = self.models.members[0].constrained(shared)
        return state._replace(model={**state.model, "shared": shared})

    def blocks(self) -> Blocks:
        def architecture(_: Any, state: Any) -> int:
            if self.architecture_of and isinstance(state, ClientHandle):
                return self.architecture_of[state.client]
            return int(state["architecture"])

        members = self.models.members
        return Blocks(
            padded=self.method.trains_in_blocks,
            variant_of=architecture,
            graphs=len(members),
            client_bytes=max(size_in_bytes(member.parameter_spec.model) for member in members),
            networks=[network for member in members for network in member.whole_networks],
        )


class PersonalProcess(RoundProcess):
    """`next: (S@SERVER, {<id, x, y>}@CLIENTS, {C}@CLIENTS ->
    <state=S@SERVER, client_states={C}@CLIENTS, metrics@SERVER>)`

    C is `<architecture=int32, weights=float32[?]>`. The caller keeps it between rounds.
    """

    def __init__(self, round: PersonalRound, training: RoundConfig) -> None:
        super().__init__(round, training)
        self.models = round.models
        self._predict = [
            tf.function(model.predict, autograph=False, reduce_retracing=True)
            for model in self.models.members
        ]

    def new_client_state(self, architecture: int) -> dict[str, Any]:
        """Returns the first state of a client whose private model has the index `architecture`."""
        if not 0 <= architecture < (count := len(self.models.members)):
            raise InputError(f"architecture must be from 0 to {count - 1}, not {architecture}.")
        return client_state(architecture, self.models.starts[architecture])

    def predict(self, state: ServerState, client_state: Any, x: Any) -> dict[str, np.ndarray]:
        """Predicts with one client's personal model.

        Args:
            state: The server's state.
            client_state: That client's state.
            x: Its rows.

        Returns:
            The `probabilities` of each row, and its `shared_weight` if the model has a gate.
        """
        index = int(client_state["architecture"])
        parts = self.models.parts(index, state.model, client_state["weights"])
        prediction = self._predict[index](parts, tf.cast(x, self.network.input_spec.dtype))
        return {name: tensor.numpy() for name, tensor in prediction.items()}


class PersonalMethod(Method[OptionsT, PersonalProcess]):
    """A method that gives each client a model of its own.

    Clients' architectures differ only if its options extend `ArchitectureOptions`. `train`,
    `upload` and `apply` are static, because scripts and `join` use them without a run.

    Attributes:
        form: The `PersonalModel` class.
        trains_in_blocks: Whether `train` allows padded blocks, as `Blocks.padded` describes.
        weighs_by_examples: Whether clients count by their examples in the mean, or else equally.
    """

    options_class: ClassVar[type[Options]] = ArchitectureOptions
    protocol = "own_test"
    defaults: ClassVar = {"rounds": 100, "local_epochs": 5}
    form: ClassVar[Any]
    trains_in_blocks = False
    weighs_by_examples = True
    features = ALL_FEATURES
    default_models = ("cnn-16-32-128-128", "mlp-64-64")

    @staticmethod
    @abc.abstractmethod
    def train(
        options: Any, model: Any, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        """Trains all parts but the `frozen` ones, and returns all parts as the result's `weights`.

        A round freezes no part. A client that joins after training freezes the shared ones.
        """

    @staticmethod
    def upload(options: Any, before: Parts, after: Parts, context: ClientContext) -> Any:
        """Returns what the client sends and its bytes, given the shared parts before and after."""
        updates = {name: Update.between(before[name], after[name]) for name in before}
        return updates, context.training.aggregation.upload_bytes(updates)

    @classmethod
    def declare_upload(cls, network: Network) -> Mean:
        """Declares how the server averages what `upload` returns."""
        return Mean(by_examples=cls.weighs_by_examples)

    @staticmethod
    def apply(options: Any, shared: Parts, mean: Any) -> Parts:
        """Returns the server's new parts, given the mean of the uploads."""
        return {name: Update(*mean[name]).added_to(part) for name, part in shared.items()}

    @classmethod
    def build_personalization(
        cls, options: Any, models: PersonalModels, training: RoundConfig
    ) -> tff.Computation:
        """Builds a query in which clients train only their private parts, and upload nothing.

        `(server model@SERVER, {<id, x, y>}@CLIENTS, {C}@CLIENTS -> <state={C}@CLIENTS>)`
        """
        local = dataclasses.replace(training.local, warmup_rounds=0)
        steady = training._replace(local=local, faults=FaultOptions())  # no server waits for it

        @steady.computation(models.server_spec, client_spec(models.network), models.state_spec)
        def train(steady: RoundConfig, server_model: Any, client: Client, state: Any) -> Any:
            context = steady.client_context(client, 0, models.network.task)

            def train_as(model: PersonalModel, parts: Parts) -> tf.Tensor:
                trained = cls.train(options, model, parts, context, set(models.sharing))
                return models.pack(trained.weights)

            state = {**state, "weights": models.switch(train_as, server_model, state)}
            return {"state": with_spec(state, models.state_spec)}

        return build_query(train, {"state": Kept()})

    @classmethod
    def resolve_options(cls, options: Any, request: RunRequest) -> Any:
        population, model, local, _ = request
        if local.adapt or local.logit_adjustment:
            flag = "--adapt" if local.adapt else "--logit_adjustment"
            raise InputError(f"A personal model learns its client's label mix. Leave out {flag}.")
        if hasattr(options, "architectures") and all("=" in name for name in options.architectures):
            all_are_named = len(options.architectures) >= len(population.ids)
            usual = [] if all_are_named else larger_models(model)[-len(population.ids) :]
            options = dataclasses.replace(options, architectures=(*usual, *options.architectures))
        _assign(_listed(options, model), population)
        return options

    @classmethod
    def model_names(cls, options: Any, model: str) -> list[str]:
        return [*dict.fromkeys([*_names(_listed(options, model)), model])]

    def form_settings(self) -> dict[str, Any]:
        """Returns the further arguments of `form`. The run stores them as JSON."""
        return {}

    def build(self) -> PersonalProcess:
        setting = self.setting
        shared, seed = Network(setting.start_model()), setting.training.seed
        members = [
            self.form(Network(setting.start_model(name)), shared, seed, **self.form_settings())
            for name in self._architectures
        ]
        models, architecture_of = PersonalModels(members), self._architecture_of
        round = PersonalRound(models, type(self), self.options, architecture_of=architecture_of)
        return PersonalProcess(round, setting.training)

    def new_client_state(self, number: int) -> Any:
        return self.process.new_client_state(self._architecture_of[number])

    def describe_model(self) -> ModelDescription:
        setting = self.setting
        predictor = {
            "kind": "personal",
            "form": self.form.form,
            "settings": self.form_settings(),
            "model": dataclasses.asdict(setting.specs[setting.model]),
            "architectures": [dataclasses.asdict(setting.specs[n]) for n in self._architectures],
            "clients": {
                name: [number, self._architecture_of[number]]
                for number, name in setting.population.ids.items()
            },
        }
        fixed = {"starts": self.process.models.starts}
        return super().describe_model()._replace(predictor=predictor, fixed=fixed)

    @functools.cached_property
    def _architectures(self) -> list[str]:
        return _names(_listed(self.options, self.setting.model))

    @functools.cached_property
    def _architecture_of(self) -> dict[int, int]:
        assigned = _assign(_listed(self.options, self.setting.model), self.setting.population)
        return {number: self._architectures.index(name) for number, name in assigned.items()}


def _listed(options: Any, model: str) -> tuple[str, ...]:
    """Returns the entries of `--architectures`, or `--model` for a method without that option."""
    return getattr(options, "architectures", (model,))


def _names(listed: tuple[str, ...]) -> list[str]:
    """Returns the distinct models in the entries of `--architectures`."""
    return [*dict.fromkeys(check_name(entry.rpartition("=")[2].strip()) for entry in listed)]


def _assign(listed: tuple[str, ...], population: Population) -> dict[int, str]:
    """Gives each client the model that is named for it, or else the next unnamed one in turn."""
    numbers = {name: number for number, name in population.ids.items()}
    unnamed = itertools.cycle(entry for entry in listed if "=" not in entry)
    assigned = dict(zip(population.ids, unnamed, strict=False))
    for client, _, model in (entry.rpartition("=") for entry in listed if "=" in entry):
        name = check_choice("training client in --architectures:", client.strip(), numbers)
        assigned[numbers[name]] = model.strip()
    if lacking := [name for name, number in numbers.items() if number not in assigned]:
        raise InputError(f"--architectures gives {lacking[0]!r} no model. Name each client once.")
    return assigned
