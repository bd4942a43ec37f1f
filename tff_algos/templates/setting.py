"""What the driver tells a method about a run. None of it gives access to a client's rows."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import Weights
from keras_models.predictors.base import Parameters
from keras_models.tasks.registry import DEFAULT_TASK
from tff_algos.client.context import RoundConfig
from tff_algos.options.local import LocalOptions
from tff_algos.options.rounds import AggregationOptions
from tff_algos.runtime.backends.sites.blanking import MIN_PEOPLE_ALONE
from tff_algos.runtime.backends.sites.hiding import Claim, Need, contributors

Plan = dict[str, Any]  # JSON: what a method settled before its first round
# A key of a plan. With logit adjustment, such a run's models learn no label mix, where others
# learn the population's. Its predictor adds that.
NO_LABEL_MIX = "learns_no_label_mix"
_MAX_HOLDOUT = 0.1


@dataclasses.dataclass(frozen=True)
class Population:
    """The clients that train, which are known by their numbers in the dataset.

    A real site counts as one of them, however many clients it has inside.

    Attributes:
        anchors: The clients that the dataset marks as anchors.
        ordinary: All other clients that train.
        ids: Each client's name.
        named: Whether the clients came from a column, and not from a scheme.
        label_mix: Each class's share of their rows. It is uniform for a task without classes.
        anchors_hold_every_label: Whether each anchor has rows of every class.
        sizes: How many rows each client trains on.
        tiers: Each client's tier, if the data was partitioned with `--data_shares`.
        images: Whether the rows are images of at least 4×4 pixels.
        pools: Which of `pretrain`, `validation` and `public` the server has rows of.
        task: The kind of task.
        domains: The `--domains` of `partition`, which made an anchor for each.
        people: How many people each real site trains on. It is empty in a simulation.
        clients_inside: How many clients each real site trains. It is empty in a simulation.
        hides_sites: Whether a real site demands secure sums. Then no site may be asked for its own
            term, which could be subtracted from a sum.
    """

    anchors: Sequence[int]
    ordinary: Sequence[int]
    ids: Mapping[int, str]
    named: bool
    label_mix: np.ndarray
    anchors_hold_every_label: bool
    sizes: Mapping[int, int]
    tiers: Mapping[int, int]
    images: bool
    pools: Collection[str]
    task: str = DEFAULT_TASK.kind
    domains: int = 0
    people: Mapping[int, int] = dataclasses.field(default_factory=dict)
    clients_inside: Mapping[int, int] = dataclasses.field(default_factory=dict)
    hides_sites: bool = False

    @property
    def at_sites(self) -> bool:
        return bool(self.people)

    @property
    def client_count(self) -> int:
        """How many clients run a round's client step if everyone takes part."""
        return sum(self.clients_inside.get(number, 1) for number in self.ids)

    @functools.cached_property
    def everyone(self) -> list[int]:
        return [*self.anchors, *self.ordinary]

    @property
    def has_clients_inside(self) -> bool:
        """Whether some real site has several clients."""
        return self.client_count > len(self.ids)

    def may_train(self, numbers: Collection[int], hides: bool) -> bool:
        """Says whether real sites would release an update that only these of them make.

        With `hides`, no site's own update may be seen. In a simulation the answer is always yes.
        """
        if not self.at_sites:
            return True

        def claim(number: int) -> Claim:
            people, rows = self.people[number], self.sizes[number]
            need = Need.FEW_PEOPLE if people < MIN_PEOPLE_ALONE else Need.NONE
            return Claim(Need.DEMANDED if hides else need, people, rows)

        return bool(contributors({self.ids[number]: claim(number) for number in numbers}))

    def rule_for_updates(self, hides: bool) -> str:
        """Says what `may_train` asks for, as a part of a message."""
        hidden = f"two sites or more, with {MIN_PEOPLE_ALONE} rows besides those of the largest"
        if hides:
            return f"with secure sums, each model needs {hidden}"
        return f"each model needs a site with {MIN_PEOPLE_ALONE} people, or {hidden}"

    def check_holdout(self, share: float) -> None:
        """Refuses to set so many rows aside that far fewer people train than a site counts."""
        if self.at_sites and share > _MAX_HOLDOUT:
            raise InputError(
                f"At real sites --holdout_share can be at most {_MAX_HOLDOUT}, since a site counts "
                "all its people behind its update. Lower it."
            )

    def without(self, clients: Collection[int]) -> "Population":
        """Returns the population that remains when these clients are held out."""
        return dataclasses.replace(
            self,
            anchors=[number for number in self.anchors if number not in clients],
            ordinary=[number for number in self.ordinary if number not in clients],
            ids={number: name for number, name in self.ids.items() if number not in clients},
        )


class RunRequest(NamedTuple):
    """What the user asked for, against which a method resolves its own options."""

    population: Population
    model: str
    local: LocalOptions
    aggregation: AggregationOptions

    @property
    def hides_clients(self) -> bool:
        """Whether the server may see only sums, because the options or a real site say so."""
        return self.aggregation.hides_clients or self.population.hides_sites


class StoredRun(NamedTuple):
    """A run on disk, as a method may read it."""

    path: str  # for messages
    options: dict[str, Any]  # all of them, parsed
    plan: Plan
    predictor: dict[str, Any]  # its spec
    load_parameters: Callable[[], Parameters]
    load_arrays: Callable[[str, Any], Any]  # takes a name of `arrays_to_store` and its structure
    # Pretrains a model on the server rows of the run that continues this one.
    pretrain: Callable[[str], Weights] | None = None


@dataclasses.dataclass(frozen=True)
class FederatedSetting:
    """What every method is built from."""

    population: Population
    model: str
    specs: Mapping[str, ModelSpec]  # for each of the method's `model_names`
    starts: Mapping[str, Weights]  # their initial weights
    server_rows: Callable[[str], tuple[tf.Tensor, tf.Tensor | None]]  # `public` has no labels
    metric: str
    clients_per_round: int
    training: RoundConfig
    plan: Plan = dataclasses.field(default_factory=dict)
    # These are set only while a new run is made.
    earlier: StoredRun | None = None
    first_model: Any = None  # what the plan made of the earlier run's weights
    first_expert: Weights | None = None  # what every expert of a trial starts from

    @property
    def hides_clients(self) -> bool:
        """Whether the server may see only sums, because the options or a real site say so."""
        return self.training.aggregation.hides_clients or self.population.hides_sites

    def start_model(self, name: str | None = None) -> keras.Model:
        """Builds one of the method's models, by default `--model`, with its initial weights."""
        model = self.specs[name or self.model].build(self.training.seed)
        Network(model).set_weights(self.starts[name or self.model])
        return model

    def random(self, round_number: int) -> np.random.Generator:
        """Returns a generator that depends only on seed and round, and so needs no checkpoint."""
        return np.random.default_rng([self.training.seed, round_number])


class Trial(NamedTuple):
    """The outcome of a short run that a method asked for, to make its plan."""

    model: Any  # the mean over the last third of the rounds, which is steadier than the last
    # That model's score in the run's metric, for each validation client and for each training
    # client that the trial's population left out.
    scores: dict[str, float]
    bytes_down: int
    bytes_up: int


RunTrial = Callable[[FederatedSetting, int], Trial]  # takes the number of rounds


def sample(random: np.random.Generator, clients: Sequence[int], count: int) -> list[int]:
    """Draws `count` clients without replacement, or all if there are fewer, in ascending order."""
    picks = random.choice(len(clients), min(count, len(clients)), replace=False)
    return sorted(int(clients[pick]) for pick in picks)
