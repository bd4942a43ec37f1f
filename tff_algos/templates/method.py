"""`Method`: everything that the training driver knows of a federated method."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.base.options import Options
from keras_models.core.network import Network
from keras_models.core.structures import size_in_bytes, specs_of
from tff_algos import runtime
from tff_algos.core.types import Metrics, ServerState
from tff_algos.options.rounds import ALL_FEATURES, Feature
from tff_algos.rounds.process import RoundProcess
from tff_algos.rounds.round import Round
from tff_algos.templates.setting import (
    FederatedSetting,
    Plan,
    RunRequest,
    RunTrial,
    StoredRun,
    sample,
)

OptionsT = TypeVar("OptionsT", bound=Options)
ProcessT = TypeVar("ProcessT")


class Cohort(NamedTuple):
    """A round's clients, as the `CLIENTS` arguments of a federated computation."""

    clients: list[runtime.ClientHandle]
    states: list[Any]  # each is a handle, or what `new_client_state` returned
    save_state: Callable[[int, Any], None]  # takes a position in the cohort and its new state


class ModelDescription(NamedTuple):
    """What evaluation and export need besides the server state's `model`."""

    predictor: dict[str, Any]  # JSON from which `keras_models.predictors` builds the predictor
    fixed: dict[str, Any]  # the predictor's parameters that no round changes
    one_time_bytes: int  # what a client downloads only before its first round


class Method(abc.ABC, Generic[OptionsT, ProcessT]):
    """A federated method, as the training driver sees it.

    Only `build` is required. The other defaults suit one shared model and a cohort that is sampled
    uniformly. Most methods extend `AveragingMethod`, `PersonalMethod` or `RoundMethod`.

    Attributes:
        options_class: The method's own options. Each field becomes a flag.
        defaults: The method's defaults for the options that all methods share.
        presets: Named sets of options for `--preset`. They override `defaults`.
        default_models: The default `--model` for images, and for other rows.
        fine_tuning_rates: The names of its own learning rates, whose defaults are lowered for a
            pretrained model.
        protocol: The protocol of its headline figure.
        features: The ways of aggregating that it supports, besides the plain mean.
        limitation: Why it supports no others, as the end of a sentence.
        pools_rows: Whether it brings clients' rows to the server, which no real site allows.
        takes_public_data: Whether it accepts `--public_data`.
        needs: The flags that its task must have, such as `has_classes`, each with the reason.
        takes_loss: Whether it accepts `--loss`.
    """

    options_class: ClassVar[type[Options]] = Options
    defaults: ClassVar[Mapping[str, Any]] = {}
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    default_models: ClassVar[tuple[str, str]] = ("mlp", "mlp")
    fine_tuning_rates: ClassVar[tuple[str, ...]] = ()
    protocol: ClassVar[str] = "unseen_clients"
    features: ClassVar[frozenset[Feature]] = frozenset()
    limitation: ClassVar[str] = "its round has only the plain mean"
    pools_rows: ClassVar[bool] = False
    takes_public_data: ClassVar[bool] = False
    needs: ClassVar[Mapping[str, str]] = {}
    takes_loss: ClassVar[bool] = True

    def __init__(self, setting: FederatedSetting, options: OptionsT) -> None:
        self.setting = setting
        self.options = options
        self.process = self.build()

    @classmethod
    def resolve_options(cls, options: OptionsT, request: RunRequest) -> OptionsT:
        """Returns `options` with the defaults that depend on the data filled in.

        It runs before any training, and raises `InputError` if the method can't run as requested.
        """
        return options

    @classmethod
    def model_names(cls, options: OptionsT, model: str) -> list[str]:
        """Lists the architectures that the driver must load and pretrain, given `--model`."""
        return [model]

    @classmethod
    def plan(
        cls, options: OptionsT, setting: FederatedSetting, run_trial: RunTrial
    ) -> FederatedSetting:
        """Decides what must be settled before the first round, such as which clients are anchors.

        It runs once for a new run. It may query the clients, and train briefly with `run_trial`.
        It returns `setting` with a `plan`, or with other `starts`, which the run then stores.
        """
        return setting

    @classmethod
    def options_to_continue(
        cls, earlier: StoredRun, given: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """Returns the options that a new run takes over from the run of this method in `--init`.

        `given` holds the options that the user passed. With None, the default, the new run only
        starts from the earlier run's model. Otherwise `plan` finds that run in `setting.earlier`.
        """
        return None

    def arrays_to_store(self, run: StoredRun, earlier: StoredRun | None) -> dict[str, Any]:
        """Returns nested arrays by name, which the finished run stores as `NAME.npz`.

        It runs after the last round, and may query the clients. `run` is this run, and `earlier`
        is the run that it continues, if any.
        """
        return {}

    @abc.abstractmethod
    def build(self) -> ProcessT:
        """Builds the federated computations, usually as a `RoundProcess`.

        Sites and Ray's workers call it too, so it must not query any client.
        """

    def computations(self) -> dict[str, tff.Computation]:
        """Names the method's computations that reach clients.

        A real site runs only these, and the queries that are `runtime.registered`.
        """
        process: Any = self.process
        return {"round": process.next}

    @property
    def keeps_client_state(self) -> bool:
        """Whether the clients keep state between rounds."""
        return getattr(self.process, "keeps_client_state", False)

    def plan_for_sites(self) -> Plan:
        """Returns the plan from which a real site builds this method.

        A site has none of the server's rows, so the plan must hold what clients need of those.
        """
        return self.setting.plan

    def initialize(self) -> ServerState:
        """Returns the server's state before the first round."""
        process: Any = self.process
        return process.start(process.initial_model)

    def sample_cohort(self, round_number: int) -> list[int]:
        """Returns the numbers of a round's clients. A resumed run must get the same ones."""
        setting = self.setting
        clients = setting.population.everyone
        return sample(setting.random(round_number), clients, setting.clients_per_round)

    def client_handle(self, number: int) -> runtime.ClientHandle:
        """Names a cohort member. The client passes the handle's arguments to `process.client`."""
        return runtime.ClientHandle(number, "member")

    def new_client_state(self, number: int) -> dict[str, Any]:
        """Returns a client's state before its first round, as a dict of arrays.

        Args:
            number: The client's number in the dataset.

        Returns:
            The state, which is empty if clients keep none.
        """
        return {}

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        """Trains one round, and returns the new state and the row for `metrics.csv`."""
        process: Any = self.process
        if not self.keeps_client_state:
            return process.next(state, cohort.clients)
        output = runtime.stream(
            cohort.save_state, process.next, state, cohort.clients, cohort.states
        )
        return output.state, output.metrics

    def describe_model(self) -> ModelDescription:
        """Describes the model that the server's state holds."""
        setting = self.setting
        spec = setting.specs[self.model_names(self.options, setting.model)[0]]
        model, mix = dataclasses.asdict(spec), setting.population.label_mix
        if len(mix) != spec.classes:  # the outputs are tokens, which only the tokeniser knows
            mix = np.full(spec.classes, 1 / spec.classes, np.float32)
        return ModelDescription(
            {"kind": "single", "model": model, "adapt": setting.training.learns_no_label_mix},
            {"label_mix": mix},
            max(size_in_bytes(start.frozen) for start in setting.starts.values()),
        )

    def versioned_rows(self, state: ServerState) -> list[tuple[list[Any], Any]]:
        """Lists groups of the state's stacked arrays, each with a version for every row.

        A checkpoint writes such a row only if its version has changed.
        """
        return []

    def before_evaluation(self, state: ServerState, everyone: Callable[[], Cohort]) -> None:
        """Lets all clients do some work of their own, such as fine-tuning, before a score."""

    def warnings(self, history: Sequence[Metrics]) -> list[str]:
        """Returns warnings about the rounds so far. The driver shows each of them once."""
        return []


class RoundMethod(Method[OptionsT, RoundProcess], Round):
    """A method with a round of its own. Write `client_step`, `uploads` and `server_step`.

    `self.network` is `--model`. If the clients keep state, write `new_client_state` too. The
    method supports every way of aggregating that its uploads allow.
    """

    features = ALL_FEATURES

    def build(self) -> RoundProcess:
        self.network = Network(self.setting.start_model())
        state = self.new_client_state(self.setting.population.everyone[0])
        if not isinstance(state, dict) or not all(hasattr(a, "dtype") for a in state.values()):
            raise InputError(
                "new_client_state must return a dict with one NumPy array for each key."
            )
        self.client_state_spec = specs_of(state) or ()
        return RoundProcess(self, self.setting.training)
