"""The base of methods that train a model for each device prototype."""

import abc
import dataclasses
import functools
import itertools
import logging
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow_federated as tff

from keras_models.architectures.names import check_name, smaller_models
from keras_models.base.apportion import apportion
from keras_models.base.errors import InputError
from keras_models.base.options import Options, option
from tff_algos.core.types import Metrics, ServerState
from tff_algos.options.rounds import Feature
from tff_algos.templates.distillation.process import PrototypeConfig, PrototypeProcess
from tff_algos.templates.method import Cohort, Method, ModelDescription, OptionsT
from tff_algos.templates.setting import Population, RunRequest, sample

_log = logging.getLogger("fedweave")
_DEFAULT_SHARES = {"small": 0.5, "medium": 0.3, "large": 0.2}  # and their shares of the clients


@dataclasses.dataclass(frozen=True, kw_only=True)
class RosterOptions(Options):
    prototypes: tuple[str, ...] = option(
        (),
        "Each as [NAME=]MODEL[:SHARE_OF_CLIENTS[:PARTICIPATION]], smallest first, with commas "
        "between. By default three sizes of --model.",
    )
    server_learning_rate: float = option(1.0, "Rate of each prototype's server step.", least=0)
    server_momentum: float = option(0.0, "Its momentum. Above 0 makes it FedOpt.", least=0, below=1)


class Prototype(NamedTuple):
    name: str
    model: str
    share: float
    participation: float | None  # None divides --clients_per_round among the prototypes

    @classmethod
    def parse(cls, text: str) -> "Prototype":
        name, _, rest = text.rpartition("=")
        model, *numbers = (part.strip() for part in rest.split(":"))
        if numbers and (model == "hf" or numbers[0].isidentifier()):
            model += f":{numbers.pop(0)}"  # as in hf:org/name, or module:function
        try:
            share, participation = float((numbers or ["1"])[0]), [*map(float, numbers[1:])]
        except ValueError:
            share, participation = math.nan, []
        if not (
            0 <= share < math.inf and len(numbers) < 3 and all(0 < p <= 1 for p in participation)
        ):
            raise InputError(
                f"Can't read the prototype {text!r}. Write it like phone=mlp-64:0.3:0.2: its share "
                "of the clients, then the share of those (above 0, up to 1) in a round."
            )
        return cls(name.strip() or model, check_name(model), share, next(iter(participation), None))


class PrototypeMethod(Method[OptionsT, PrototypeProcess]):
    protocol = "global_test"
    defaults: ClassVar = {"rounds": 30, "local_epochs": 5, "distill_scale": "search"}
    takes_public_data = True
    features = frozenset({Feature.CLIPPING})
    fine_tuning_rates = ("distill_learning_rate",)
    limitation = "its server distils from each client's own model"

    @classmethod
    def resolve_options(cls, options: Any, request: RunRequest) -> Any:
        population, model, *_ = request
        options.require_task(population.task)
        if not options.prototypes:
            sizes = zip(_DEFAULT_SHARES.items(), smaller_models(model), strict=True)
            default = [f"{name}={own}:{share}" for (name, share), own in sizes]
            count = len(set(population.tiers.values())) or len(population.sizes)
            options = dataclasses.replace(options, prototypes=default[-count:])
        options.given_lambdas(len(_assign_clients(options, population)))
        if options.distill_epochs and "public" not in population.pools:
            raise InputError(
                "Distillation needs unlabelled public data, and this dataset has none. Pass "
                "--public_data FILE, or partition again with a larger --server_share."
            )
        if options.searches_scale and "validation" not in population.pools:
            _log.info("The server has no labelled rows, so each distillation is kept in full.")
            return dataclasses.replace(options, distill_scale="full")
        return options

    @classmethod
    def model_names(cls, options: Any, model: str) -> list[str]:
        return [Prototype.parse(text).model for text in options.prototypes]

    @abc.abstractmethod
    def build_from(self, settings: PrototypeConfig) -> PrototypeProcess: ...

    def build(self) -> PrototypeProcess:
        setting = self.setting
        options: Any = self.options
        self._members = _assign_clients(options, setting.population)
        default = math.ceil(setting.clients_per_round / len(self._members))
        self._cohort_sizes = [
            min(
                max(round(own.participation * len(clients)), 1) if own.participation else default,
                len(clients),
            )
            for own, clients in self._members.items()
        ]
        has_validation = "validation" in setting.population.pools
        return self.build_from(
            PrototypeConfig(
                {
                    own.name: functools.partial(setting.start_model, own.model)
                    for own in self._members
                },
                setting.server_rows("public")[0] if options.distill_epochs else None,
                setting.training,
                tff.learning.optimizers.build_sgdm(
                    options.server_learning_rate, options.server_momentum or None
                ),
                setting.server_rows("validation") if has_validation else None,
                setting.metric,
            )
        )

    def initialize(self) -> Any:
        return self.process.initialize()

    def sample_cohort(self, round_number: int) -> list[int]:
        random = self.setting.random(round_number)
        groups = zip(self._members.values(), self._cohort_sizes, strict=True)
        return [client for clients, size in groups for client in sample(random, clients, size)]

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        members, groups = iter(cohort.clients), zip(self._members, self._cohort_sizes, strict=True)
        return self.process.next(
            state, {own.name: [*itertools.islice(members, n)] for own, n in groups}
        )

    def describe_model(self) -> ModelDescription:
        single, specs = super().describe_model(), self.setting.specs
        members = {
            own.name: {
                **single.predictor,
                "model": dataclasses.asdict(specs[own.model]),
                "clients": clients,
            }
            for own, clients in self._members.items()
        }
        return single._replace(predictor={"kind": "prototypes", "members": members})


def _assign_clients(options: Any, population: Population) -> dict[Prototype, list[int]]:
    """Assigns clients to prototypes by the dataset's tiers, or else by share, smallest clients
    first."""
    prototypes = [Prototype.parse(text) for text in options.prototypes]
    if len({own.name for own in prototypes}) < len(prototypes):
        raise InputError(
            "Two prototypes have one name. Name them apart, as in phone=mlp,tablet=mlp."
        )
    if tiers := population.tiers:
        count = max(tiers.values()) + 1
        if count != len(prototypes):
            raise InputError(
                f"The dataset was partitioned with {count} --data_shares. Give {count} "
                f"prototypes, not {len(prototypes)}."
            )
        groups = [[client for client, tier in tiers.items() if tier == at] for at in range(count)]
    else:
        order = sorted(population.sizes, key=population.sizes.__getitem__)
        ends = np.cumsum(apportion([own.share for own in prototypes], len(order))).tolist()
        groups = [sorted(order[start:end]) for start, end in itertools.pairwise([0, *ends])]
    for own, clients in zip(prototypes, groups, strict=True):
        if not clients:
            raise InputError(
                f"The prototype {own.name!r} gets none of the {len(population.sizes)} clients that "
                "train. Raise its share, or use fewer prototypes."
            )
    return dict(zip(prototypes, groups, strict=True))
