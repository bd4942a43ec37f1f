"""DDOME as a `Method`: its defaults, its cohorts of anchors and ordinary clients, and its model."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import tensorflow_federated as tff

from keras_models.architectures.names import Name, check_name
from keras_models.base.errors import InputError
from keras_models.core.structures import size_in_bytes
from keras_models.experts.routing import Mixture
from keras_models.tasks.registry import task_class
from tff_algos import runtime
from tff_algos.core.types import ServerState
from tff_algos.methods.ddome import at_sites
from tff_algos.methods.ddome.lone_expert import LoneExpertRound
from tff_algos.methods.ddome.options import (
    AUTO,
    CLUSTER,
    DATASET,
    DdomeOptions,
    DdomeRunOptions,
    adjusts_by_default,
)
from tff_algos.methods.ddome.planning import Planner, discriminant_as_gate
from tff_algos.methods.ddome.process import DdomeProcess, initial_mixture
from tff_algos.methods.ddome.round import DdomeRound
from tff_algos.methods.ddome.survey import (
    MIN_CLIENTS_PER_CLUSTER,
    Survey,
    anchors_by_name,
    common_expert_at_server,
    needs_ties,
    seen_alone,
)
from tff_algos.options.local import LocalOptions
from tff_algos.options.rounds import ALL_FEATURES, Feature
from tff_algos.templates.method import Method, ModelDescription
from tff_algos.templates.setting import (
    FederatedSetting,
    Plan,
    Population,
    RunRequest,
    RunTrial,
    sample,
)

_CHOICES_PER_EXPERT = 60  # enough that an expert which nobody chose is not just unlucky
OptionsT = TypeVar("OptionsT", bound=DdomeRunOptions)


class Ddome(Method[OptionsT, DdomeProcess]):
    """DDOME without its extensions. `--method ddome` runs the subclass in `extensions/`."""

    options_class: ClassVar[type[DdomeRunOptions]] = DdomeRunOptions
    features = ALL_FEATURES - {Feature.PRIVACY}
    presets: ClassVar = {
        "paper": {
            "anchors": "dataset",
            "top_k": 2,
            "expert_start": "random",
            "anchor_rounds": 0,
            "optimizer": "sgd",
            "learning_rate": 0.01,
            "momentum": 0.9,
            "gate_learning_rate": 0.001,
            "gate_decay": 0.5,
            "gate_decay_every": 250,
        }
    }

    def __init__(self, setting: FederatedSetting, options: OptionsT) -> None:
        adjusts = _asks_to_adjust(setting.training.local, setting.population)
        super().__init__(setting, options.planned(setting.plan, adjusts=adjusts))

    @classmethod
    def resolve_options(cls, options: OptionsT, request: RunRequest) -> OptionsT:
        population, model, local, aggregation = request
        if request.hides_clients and options.anchors == CLUSTER and options.anchor_share != 0:
            raise InputError(
                "--anchors cluster shows the server each client's label counts and mean embedding, "
                "which secure sums and privacy forbid. Pass --anchors dataset, or name them."
            )
        check_name(options.common_expert or model)
        for name in options.expert_names(model):
            if options.expert_start == "random" and Name.parse(name).frozen:
                raise InputError(
                    f"The frozen layers of {name} would stay random. Leave out --expert_start."
                )
        adjusts = _asks_to_adjust(local, population)
        is_by_hand = (options.experts or 1) > 1 or options.top_k or options.anchor_share is not None
        if not (options.anchors or is_by_hand):
            options = dataclasses.replace(options, anchors=AUTO)
        clients = len(population.ids)
        if options.anchors != AUTO:
            options = _resolve_by_hand(options, request, adjusts)
        elif options.experts:
            options.resolved(adjusts=adjusts)  # only to check K. The plan fills in the defaults
        if options.anchors in (AUTO, CLUSTER) and (options.experts or 0) > clients:
            raise InputError(
                f"{clients} clients can't make {options.experts} clusters. Lower --experts."
            )
        if needs_ties(population, aggregation) and options.anchor_share != 0:
            _require_sites_for_each_expert(options, request)
        return options

    @classmethod
    def model_names(cls, options: OptionsT, model: str) -> list[str]:
        return [*dict.fromkeys([*options.expert_names(model), options.common_name(model)])]

    @classmethod
    def plan(
        cls, options: OptionsT, setting: FederatedSetting, run_trial: RunTrial
    ) -> FederatedSetting:
        return Planner(options, setting, run_trial).planned()

    def implementation(self) -> tuple[type[DdomeRound], type[DdomeProcess]]:
        """Returns the classes of the round and of the process that the options need."""
        return DdomeRound if self._has_gate else LoneExpertRound, DdomeProcess

    @property
    def _has_gate(self) -> bool:
        return self.setting.plan.get("experts") != 1

    def build(self) -> DdomeProcess:
        setting, options, training = self.setting, self.options, self.setting.training
        names, count = options.expert_names(setting.model), options.experts or 1
        starts = [names[key % len(names)] for key in range(count)]
        if options.expert_start == "warm":
            experts = [*map(functools.cache(setting.start_model), starts)]
        else:
            seeded = enumerate(starts, training.seed + 1)
            experts = [setting.specs[name].build(seed) for seed, name in seeded]
        local = training.local
        if local.logit_adjustment is None and not local.class_weights:  # those correct it too
            local = dataclasses.replace(local, logit_adjustment=adjusts_by_default(setting.plan))
            training = training._replace(local=local)
        common_name = options.common_name(setting.model)
        embedder = setting.start_model(common_name) if self._has_gate else None
        predictor, model = initial_mixture(experts, embedder, options, training, len(names))
        common = common_expert_at_server(setting, predictor.common) if predictor.common else None
        rate, momentum = options.server_learning_rate, options.server_momentum or None
        optimizer = tff.learning.optimizers.build_sgdm(rate, momentum)
        round_class, process_class = self.implementation()
        round = round_class(predictor, model, options, optimizer)
        round.counts_by_key = self._has_gate and setting.population.has_clients_inside
        return process_class(round, training, common)

    def plan_for_sites(self) -> Plan:
        if not (common := self.process.common):
            return self.setting.plan
        return {**self.setting.plan, "embedding_mean": common.mean, "embedding_scale": common.scale}

    def initialize(self) -> ServerState:
        return self.process.start(self.first_model())

    def first_model(self) -> Mixture:
        """Returns the weights before the first round, with the gate that the plan has fitted."""
        model, predictor = self.process.initial_model, self.process.predictor
        if start := self.setting.first_expert:
            model = predictor.bank.mixture(model.gate, [start] * predictor.experts)
        if affine := self.setting.plan.get("discriminant"):
            return model._replace(gate=discriminant_as_gate(np.array(affine), model.gate))
        return model

    def sample_cohort(self, round_number: int) -> list[int]:
        """A site that may not train its expert alone brings that expert's other anchors along."""
        cohort, setting = self._draw_cohort(round_number), self.setting
        if not needs_ties(setting.population, setting.training.aggregation.options):
            return cohort
        for expert in sorted({self._expert_of[n] for n in cohort if n in self._expert_of}):
            sites = [number for number, key in self._expert_of.items() if key == expert]
            if not setting.population.may_train({*sites} & {*cohort}, setting.hides_clients):
                cohort += [number for number in sites if number not in cohort]
        return cohort

    def _draw_cohort(self, round_number: int) -> list[int]:
        size, share = self.setting.clients_per_round, self.options.anchor_share
        random = self.setting.random(round_number)
        if self._expert_of and self.only_anchors_train(round_number):
            return sample(random, [*self._expert_of], size)
        if not share:  # anchors are drawn like everyone else, if there are any
            return super().sample_cohort(round_number)
        # Rounded at random, so that a cohort of one is not always an anchor, or never.
        wanted = math.floor(size * share + random.random())
        tied = sample(random, [*self._expert_of], max(wanted, size - len(self._ordinary)))
        return tied + sample(random, self._ordinary, size - len(tied))

    def only_anchors_train(self, round_number: int) -> bool:
        """A gate that starts random first learns from the anchors alone."""
        is_fitted = "discriminant" in self.setting.plan
        return not is_fitted and round_number <= self.options.anchor_rounds

    def client_handle(self, number: int) -> runtime.ClientHandle:
        arguments = (("anchor", self._expert_of.get(number)),)
        return dataclasses.replace(super().client_handle(number), arguments=arguments)

    def expert_for_anchor(self, number: int, kind: int) -> int | None:
        """Returns the expert of an anchor of that kind, or None to make it an ordinary client."""
        return kind % self.process.predictor.experts

    @functools.cached_property
    def _expert_of(self) -> dict[int, int]:
        """Maps each anchor to its expert. Only the server asks, since it may query the clients."""
        if self.options.anchor_share == 0:
            return {}
        if not (by_kind := self.setting.plan.get("anchors")):
            kinds = Survey(self.options, self.setting).find_kinds(self.options.experts)
            by_kind = [kind.anchors for kind in kinds]
        return {
            number: expert
            for kind, numbers in enumerate(by_kind)
            for number in numbers
            if (expert := self.expert_for_anchor(number, kind)) is not None
        }

    @functools.cached_property
    def _ordinary(self) -> list[int]:
        return [number for number in self.setting.population.ids if number not in self._expert_of]

    def warnings(self, history: Sequence[dict[str, Any]]) -> list[str]:
        experts = self.process.predictor.experts
        loads = np.zeros(experts, int)
        for row in reversed(history):
            loads += [row.get(f"load_{index}") or 0 for index in range(experts)]
            if loads.sum() >= _CHOICES_PER_EXPERT * experts:
                return [
                    f"Expert {index} is going unused: no ordinary client chooses it. Lower "
                    "--experts, or try --balance 0.1."
                    for index in np.flatnonzero(loads == 0)
                ]
        return []

    def describe_model(self) -> ModelDescription:
        setting, single, common = self.setting, super().describe_model(), self.process.common
        ids, common_name = setting.population.ids, self.options.common_name(setting.model)
        predictor = {
            **single.predictor,
            "kind": "routed",
            "common": dataclasses.asdict(setting.specs[common_name]) if common else None,
            **vars(self.process.predictor.how),
            "anchors": {ids[number]: expert for number, expert in self._expert_of.items()},
        }
        one_time_bytes = size_in_bytes(common and common.weights)
        for name in self.options.expert_names(setting.model):
            # The common expert may already hold an expert's frozen weights.
            if not (common and Name.parse(common_name).base == Name.parse(name).base):
                one_time_bytes += size_in_bytes(setting.starts[name].frozen)
        return ModelDescription(predictor, {**single.fixed, "common": common}, one_time_bytes)


def _asks_to_adjust(local: LocalOptions, population: Population) -> bool:
    return bool(local.logit_adjustment) and task_class(population.task).has_classes


def _require_sites_for_each_expert(options: DdomeRunOptions, request: RunRequest) -> None:
    """Refuses anchors that would leave an expert untrained, before any site is asked."""
    population, hides = request.population, request.hides_clients
    if options.anchors not in (AUTO, CLUSTER, DATASET):
        anchors = anchors_by_name(options.anchors, population.ids)
        at_sites.require_trainable(population, anchors, hides)
    elif options.experts and (hides or options.anchors == DATASET):
        at_sites.require_ties(population, options.experts, hides)


def _resolve_by_hand(options: OptionsT, request: RunRequest, adjusts: bool) -> OptionsT:
    """Fills in the defaults of a run in which the user has chosen M, K or the anchors."""
    population, hides = request.population, request.hides_clients
    experts = options.experts or len(population.anchors) or min(5, len(population.ids))
    is_enough = len(seen_alone(population, hides)) >= MIN_CLIENTS_PER_CLUSTER * experts
    clusters = population.named and population.anchors and is_enough
    source = options.anchors or (CLUSTER if clusters else DATASET)
    if needs_ties(population, request.aggregation) and options.anchor_share != 0:
        experts = at_sites.most_experts(population, experts, hides)
    if source not in (CLUSTER, DATASET):
        experts = len(anchors_by_name(source, population.ids))
    # A second expert supplies the labels that the first one lacks. If no expert lacks any, it only
    # draws rows away from the expert of the client's own kind.
    one_suffices = source == CLUSTER or (source == DATASET and population.anchors_hold_every_label)
    one_suffices |= not task_class(population.task).has_labels
    options = dataclasses.replace(options, anchors=source).filled(
        anchor_share=DdomeOptions.anchor_share,
        gate_learning_rate=DdomeOptions.gate_learning_rate,
        # A cluster's expert meets few clients a round. Whole steps would tilt it to their labels.
        server_learning_rate=0.3 if source == CLUSTER else 1.0,
    )
    return options.resolved(adjusts=adjusts, experts=experts, top_k=1 if one_suffices else 2)
