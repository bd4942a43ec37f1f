"""All that a training driver knows of a method. Each method declares a subclass in its own file."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.base.options import Options
from keras_models.core.network import Network
from keras_models.core.structures import Weights, size_in_bytes
from tff_algos import runtime
from tff_algos.client.context import RoundConfig
from tff_algos.core.rebuilding import Rebuilt
from tff_algos.core.types import Client
from tff_algos.options.local import LocalOptions
from tff_algos.runtime.contexts import Sink


@dataclasses.dataclass(frozen=True)
class Population:
    """The clients that train, by number."""

    anchors: Sequence[int]
    ordinary: Sequence[int]
    ids: Mapping[int, str]
    named: bool  # the clients came from a column, not from a scheme
    label_mix: np.ndarray
    anchors_hold_every_label: bool
    sizes: Mapping[int, int]  # the rows that each trains on
    tiers: Mapping[int, int]  # empty unless the data was dealt out in unequal shares
    images: bool  # of at least 4×4 pixels
    pools: Collection[str]  # which of `pretrain`, `validation` and `public` the server has rows of


@dataclasses.dataclass(frozen=True)
class MethodContext:
    """What every method is given alike."""

    population: Population
    model: str
    specs: Mapping[str, ModelSpec]  # for each of the method's `models`
    starts: Mapping[str, Weights]  # likewise
    server_rows: Callable[[str], tuple[tf.Tensor, Any]]  # loads a pool; public rows have no labels
    client_rows: Callable[[int], tuple[tf.Tensor, tf.Tensor]]
    metric: str
    clients_per_round: int
    training: RoundConfig

    def model_spec(self, name: str | None = None) -> ModelSpec:
        return self.specs[name or self.model]

    def start_model(self, name: str | None = None) -> Any:
        model = self.model_spec(name).build(self.training.seed)
        Network(model).set_weights(self.starts[name or self.model])
        return model

    def random(self, round_number: int) -> np.random.Generator:
        """Cohorts are a function of seed and round, so sampling needs no checkpoint."""
        return np.random.default_rng([self.training.seed, round_number])


class Cohort(NamedTuple):
    """A round's clients, each loaded when its turn comes."""

    clients: list[Callable[[], Client]]
    states: list[Callable[[], Any]]  # for a method whose clients keep state
    keep: Sink  # takes each one's new state


class Method(abc.ABC, Rebuilt):
    """The defaults suit a method with one shared model and a uniformly sampled cohort."""

    options_class: ClassVar[type[Options]] = Options
    protocol: ClassVar[str] = "unseen_clients"
    defaults: ClassVar[dict[str, Any]] = {}  # of shared options, where the method needs others
    takes_public_data: ClassVar[bool] = False
    process: Any

    def __init__(self, setting: MethodContext, options: Any) -> None:
        self.setting = setting
        self.options = options
        self.process = self.build()
        self._everyone = np.array([*setting.population.anchors, *setting.population.ordinary])

    @classmethod
    def settle(cls, options: Any, population: Population, local: LocalOptions, model: str) -> Any:
        """Fills in options that depend on the data, or raises `InputError`, before any training."""
        return options

    @classmethod
    def refusal(cls, wish: str, options: Any) -> str | None:
        """Why the method can't grant this one of `AggregationOptions.asked`, or None if it can."""
        return "its round has only the plain mean"

    @classmethod
    def settle_private(cls, options: Any, population: Population) -> Any:
        """Runs before `settle` in a private run, where no option may depend on clients' rows."""
        return options

    @classmethod
    def default_model(cls, population: Population) -> str:
        return "mlp"

    @classmethod
    def models(cls, options: Any, model: str) -> list[str]:
        """The architectures that need a start."""
        return [model]

    @abc.abstractmethod
    def build(self) -> Any:
        """The process."""

    def initialize(self) -> Any:
        """The first state. Its field `model` is what the predictor takes."""
        return self.process.start(self.process.initial_model)

    def cohort(self, round_number: int) -> list[int]:
        return sample(
            self.setting.random(round_number), self._everyone, self.setting.clients_per_round
        )

    def client(self, number: int, x: tf.Tensor, y: tf.Tensor) -> Client:
        """What a round takes for this client. The driver caches it."""
        return self.process.client((x, y), id=number)

    def round(self, state: Any, cohort: Cohort) -> tuple[Any, dict[str, Any]]:
        output = self.process.next(state, cohort.clients)
        return output.state, output.metrics

    def new_client_state(self, number: int) -> Any:
        """What a client keeps between rounds, when it is first seen: a dict of arrays."""
        return {}

    def before_evaluation(self, state: Any, everyone: Callable[[], Cohort]) -> None:
        """For a method whose clients all do some last work of their own."""

    def advice(self, history: Sequence[dict[str, Any]]) -> list[str]:
        """Warnings, from each round's metrics so far. The driver shows each once."""
        return []

    def first_visit_bytes(self) -> int:
        """What a client downloads only once."""
        return max(size_in_bytes(start.frozen) for start in self.setting.starts.values())

    def predictor_spec(self) -> dict[str, Any]:
        """JSON for `keras_models.predictors.base.build_predictor`."""
        return self.single_model_spec()

    def single_model_spec(self, name: str | None = None) -> dict[str, Any]:
        model = dataclasses.asdict(self.setting.model_spec(name))
        return {"kind": "single", "model": model, "adapt": self.setting.training.local.adapt}

    def fixed_parameters(self) -> dict[str, Any]:
        return {"label_mix": self.setting.population.label_mix}


class StatefulMethod(Method):
    """Its clients keep state, and its process's `next` gives a `StatefulOutput`."""

    def round(self, state: Any, cohort: Cohort) -> tuple[Any, dict[str, Any]]:
        output = runtime.stream(
            cohort.keep, self.process.next, state, cohort.clients, cohort.states
        )
        return output.state, output.metrics


def sample(
    random: np.random.Generator, clients: Sequence[int] | np.ndarray, count: int
) -> list[int]:
    picks = random.choice(len(clients), min(count, len(clients)), replace=False)
    return sorted(int(clients[pick]) for pick in picks)
