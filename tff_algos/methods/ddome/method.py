"""DDOME as a `Method`, for the training driver."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.architectures.names import Name, check_name
from keras_models.base.errors import InputError
from keras_models.core.structures import size_in_bytes
from keras_models.experts.budgets import UNLIMITED, Budgets
from keras_models.experts.router import Routing
from keras_models.tasks.metrics import CLASSIFICATION, NEXT_TOKEN
from tff_algos import runtime
from tff_algos.client.context import RoundConfig
from tff_algos.core.types import Metrics, ServerState
from tff_algos.methods.ddome import anchors, discriminant, queries
from tff_algos.methods.ddome.cache import empty_cache
from tff_algos.methods.ddome.clustering import MIN_CLIENTS_PER_CLUSTER
from tff_algos.methods.ddome.continuing import Continuation
from tff_algos.methods.ddome.extensions import check_budgets, check_extensions, check_sizes
from tff_algos.methods.ddome.options import AUTO, CLUSTER, DATASET, DdomeOptions, DdomeRunOptions
from tff_algos.methods.ddome.planning import MAX_REPORTS, Planner
from tff_algos.methods.ddome.process import (
    DdomeProcess,
    SparseProcess,
    Standardization,
    build_process,
)
from tff_algos.methods.ddome.round import expert_stacks
from tff_algos.options.rounds import ALL_FEATURES
from tff_algos.templates.method import Cohort, Method, ModelDescription
from tff_algos.templates.setting import (
    FederatedSetting,
    Plan,
    Population,
    RunRequest,
    RunTrial,
    sample,
)

_CHOICES_PER_EXPERT = 60  # after so many, an expert that nobody chose is not just unlucky


class Ddome(Method[DdomeRunOptions, DdomeProcess | SparseProcess]):
    options_class = DdomeRunOptions
    features = ALL_FEATURES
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

    def __init__(self, setting: FederatedSetting, options: Any) -> None:
        if "experts" in setting.plan:
            adapt = setting.training.local.adapt and setting.population.task == CLASSIFICATION
            options = options.planned(setting.plan, adapt=adapt)
        if setting.plan.get("only_anchors"):  # a new expert's rounds change nothing else
            options = dataclasses.replace(options, gate_learning_rate=0, anchor_share=None)
        super().__init__(setting, options)
        self._budgets = Budgets(options.budgets)
        if options.budgets:
            check_budgets(options, self.process.predictor, setting.population.ids)

    @classmethod
    def resolve_options(cls, options: Any, request: RunRequest) -> Any:
        population, model, local, aggregation = request
        check_extensions(options, aggregation)
        if options.new_experts:  # the run that it continues decides the rest
            return options
        if aggregation.private:
            options = cls._resolve_private(options, population)
        check_name(options.common_expert or model)
        for name in options.expert_names(model):
            if options.expert_start == "random" and Name.parse(name).frozen:
                raise InputError(
                    f"The frozen layers of {name} would stay random. Leave out --expert_start."
                )
        clients, adapt = len(population.ids), local.adapt and population.task == CLASSIFICATION
        if options.anchors == AUTO or cls._leaves_all_open(options):
            if (options.experts or 0) > clients:
                raise InputError(
                    f"{clients} clients can't make {options.experts} clusters. Lower --experts."
                )
            if options.experts:
                options.resolved(adapt=adapt)
                check_sizes(options, options.experts, options.top_k or 1, planned=True)
            return dataclasses.replace(options, anchors=AUTO)
        experts = options.experts or len(population.anchors) or min(5, clients)
        clusters = population.named and clients >= MIN_CLIENTS_PER_CLUSTER * experts
        source = options.anchors or (CLUSTER if clusters and population.anchors else DATASET)
        if source == CLUSTER and experts > clients:
            raise InputError(f"{clients} clients can't make {experts} clusters. Lower --experts.")
        if source not in (CLUSTER, DATASET):
            experts = len(anchors.by_name(source, population.ids))
        # A second expert is there to supply labels that the first one lacks. If none lacks any,
        # it only draws rows away from the expert of the client's own kind.
        whole = source == CLUSTER or (source == DATASET and population.anchors_hold_every_label)
        whole |= population.task == NEXT_TOKEN
        # A cluster's expert meets few clients a round. Whole steps would tilt it to their labels.
        rate = 0.3 if source == CLUSTER else 1.0
        options = dataclasses.replace(options, anchors=source).filled(
            anchor_share=0.5,
            gate_learning_rate=DdomeOptions.gate_learning_rate,
            server_learning_rate=rate,
        )
        whole |= experts == options.groups
        options = options.resolved(adapt=adapt, experts=experts, top_k=1 if whole else 2)
        check_sizes(options, options.experts, options.top_k)
        return options

    @staticmethod
    def _leaves_all_open(options: DdomeRunOptions) -> bool:
        shape = options.anchors, options.experts, options.top_k
        if options.groups or options.expert_models:  # they need experts that the plan sorts
            shape = options.anchors, None, None
        return not any(shape) and options.anchor_share is None

    @classmethod
    def _resolve_private(cls, options: Any, population: Population) -> Any:
        if "pretrain" not in population.pools:
            raise InputError(
                "A private ddome run needs rows at the server for its common expert, since ε does "
                "not cover training it on the clients. Partition again with --server_data FILE."
            )
        if options.anchors == AUTO:
            raise InputError(
                "--anchors auto chooses by the clients' exact scores, which ε does not cover. "
                "Name the anchors, or train without any: --anchor_share 0."
            )
        from_rows = options.anchors == CLUSTER or (
            options.anchors in ((), DATASET) and not population.anchors
        )
        if options.anchor_share != 0 and from_rows:
            raise InputError(
                "A private run can't use anchors that were picked by looking at clients' rows. "
                "Name them with --anchors, or train without any: --anchor_share 0."
            )
        # Anchors are sampled like everyone else, or ε would not hold for them.
        return dataclasses.replace(options, anchors=options.anchors or DATASET, anchor_rounds=0)

    @classmethod
    def model_names(cls, options: Any, model: str) -> list[str]:
        return [*dict.fromkeys([*options.expert_names(model), options.common_name(model)])]

    @classmethod
    def options_to_continue(
        cls, options: DdomeRunOptions, plan: Plan, adapt: bool
    ) -> dict[str, Any]:
        used: Any = options.planned(plan, adapt=adapt) if "experts" in plan else options
        own = vars(used.filled(commitment=0.0, logit_adjustment=False))
        return own | {"anchors": AUTO, "anchor_rounds": 0, "new_experts": 0}

    @classmethod
    def plan(
        cls, options: DdomeRunOptions, setting: FederatedSetting, run_trial: RunTrial
    ) -> FederatedSetting:
        if setting.earlier:
            return Continuation(options, setting).planned()
        if options.new_experts:
            raise InputError("--new_experts adds to a run with a gate. Name one with --init RUN.")
        return Planner(options, setting, options.common_name(setting.model), run_trial).planned()

    def build(self) -> DdomeProcess | SparseProcess:
        setting, seeds = self.setting, itertools.count(self.setting.training.seed + 1)
        start, warm = functools.cache(setting.start_model), self.options.expert_start == "warm"

        def new_expert(name: str) -> keras.Model:
            return start(name) if warm else setting.specs[name].build(next(seeds))

        return build_process(
            [functools.partial(new_expert, name) for name in self._expert_names],
            *self._common_expert(),
            self.options,
            self.options,
            self._training(),
            server_optimizer=tff.learning.optimizers.build_sgdm(self.options.server_learning_rate),
        )

    def plan_for_sites(self) -> Plan:
        if not (common := self.process.common):
            return self.setting.plan
        return {**self.setting.plan, "embedding_mean": common.mean, "embedding_scale": common.scale}

    def initialize(self) -> ServerState:
        model = self.setting.first_model or self.process.initial_model
        if affine := self.setting.plan.get("discriminant"):
            ranks = self.process.predictor.needs[: self._experts_per_kind].argsort().argsort()
            gate = discriminant.as_gate(np.asarray(affine, np.float32), model.gate, ranks.tolist())
            if "group_discriminants" in self.setting.plan:
                within = np.asarray(self.setting.plan["group_discriminants"], np.float32)
                gate = *gate, within[:, :-1], within[:, -1]
            model = model._replace(gate=gate)
        return self.process.start(model)

    def new_client_state(self, number: int) -> dict[str, Any]:
        return empty_cache(self.process.predictor.bank) if self.options.cached_experts else {}

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        if not isinstance(self.process, SparseProcess):
            return super().run_round(state, cohort)
        if not self.options.cached_experts:
            return self.process.run_round(state, cohort.clients)
        caches = cohort.states or [self.new_client_state(0)] * len(cohort.clients)  # in a trial
        given = state, cohort.clients, caches
        return runtime.stream(cohort.save_state, self.process.run_round, *given)

    def versioned_rows(self, state: ServerState) -> list[tuple[list[Any], Any]]:
        if not isinstance(self.process, SparseProcess):
            return []
        each = expert_stacks(self.process.predictor.bank, state)
        versions = state.optimizer["versions"]
        return [(tf.nest.flatten(own), versions[at :: len(each)]) for at, own in enumerate(each)]

    def _training(self) -> RoundConfig:
        training, adjusts = self.setting.training, self.options.logit_adjustment
        if not adjusts or training.local.class_weights:  # those already correct for the label mix
            return training
        return training._replace(label_mix=self.setting.population.label_mix)

    def _common_expert(self) -> tuple[Any, Any]:
        """Returns the model, and what its embeddings are standardised by."""
        setting, plan = self.setting, self.setting.plan
        if plan.get("experts") == 1:
            return None, None
        model = setting.start_model(self._common)
        if "embedding_mean" in plan:
            return model, Standardization(plan["embedding_mean"], plan["embedding_scale"])
        return model, setting.server_rows("pretrain")[0]

    def sample_cohort(self, round_number: int) -> list[int]:
        size, share = self.setting.clients_per_round, self.options.anchor_share
        random = self.setting.random(round_number)
        anchors, ordinary = self._anchors_and_others
        is_random = "discriminant" not in self.setting.plan  # the first gate
        warms_up = is_random and round_number <= self.options.anchor_rounds
        if anchors and (warms_up or self.setting.plan.get("only_anchors")):
            return sample(random, anchors, size)
        if not share:  # anchors are drawn like everyone else, if there are any
            return super().sample_cohort(round_number)
        # Rounded at random, so that a cohort of one is not always an anchor, or never.
        wanted = math.floor(size * share + random.random())
        tied = sample(random, anchors, max(wanted, size - len(ordinary)))
        return tied + sample(random, ordinary, size - len(tied))

    def client_handle(self, number: int) -> runtime.ClientHandle:
        arguments = {"anchor": self._expert_of.get(number)}
        if self.options.budgets:
            arguments["budget"] = self._budget_of(number)
        return dataclasses.replace(super().client_handle(number), arguments=(*arguments.items(),))

    def warnings(self, history: Sequence[dict[str, Any]]) -> list[str]:
        if self.options.groups:  # their rounds count the load by group
            return []
        experts, loads = self.process.experts, np.zeros(self.process.experts, int)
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
        ids, names = setting.population.ids, self._expert_names
        predictor = {
            **single.predictor,
            "kind": "routed",
            "common": dataclasses.asdict(setting.specs[self._common]) if common else None,
            **vars(Routing.of(vars(self.options))),
            "anchors": {ids[number]: expert for number, expert in self._expert_of.items()},
        }
        fixed, once = {**single.fixed, "common": common}, size_in_bytes(common and common.weights)
        if names[1:]:
            predictor["other_models"] = [dataclasses.asdict(setting.specs[n]) for n in names[1:]]
            fixed["budget"] = np.int64(UNLIMITED)
        for name in names:
            if not (common and Name.parse(self._common).base == Name.parse(name).base):
                once += size_in_bytes(setting.starts[name].frozen)  # else the common expert has it
        return ModelDescription(predictor, fixed, once)

    @functools.cached_property
    def _expert_of(self) -> dict[int, int]:
        """Maps each anchor to its expert. Only the server asks, since it may query the clients."""
        needs, each, tied = self.process.predictor.needs, self._experts_per_kind, {}
        for kind, own in enumerate(self._anchor_groups()):
            experts = (kind * each + np.arange(each)) % len(needs)
            for number in own:  # one whose budget fits none of them is an ordinary client
                if fitting := [key for key in experts if needs[key] <= self._budget_of(number)]:
                    tied[number] = int(max(fitting, key=needs.__getitem__))
        return tied

    def _budget_of(self, number: int) -> int:
        return self._budgets.of(number, self.setting.population.ids[number])

    @property
    def _experts_per_kind(self) -> int:
        kinds = self.setting.plan.get("anchors")
        return self.process.experts // len(kinds) if kinds else 1

    @property
    def _expert_names(self) -> tuple[str, ...]:
        return self.options.expert_names(self.setting.model)

    @functools.cached_property
    def _anchors_and_others(self) -> tuple[list[int], list[int]]:
        others = [n for n in self.setting.population.ids if n not in self._expert_of]
        return list(self._expert_of), others

    @property
    def _common(self) -> str:
        return self.options.common_name(self.setting.model)

    def _anchor_groups(self) -> list[list[int]]:
        setting, options, process = self.setting, self.options, self.process
        if options.anchor_share == 0:
            return []
        if "anchors" in setting.plan:
            return setting.plan["anchors"]
        if options.anchors == DATASET:
            return [[number] for number in setting.population.anchors]
        if options.anchors != CLUSTER:
            return anchors.by_name(options.anchors, setting.population.ids)

        asked = sample(setting.random(0), list(setting.population.ids), MAX_REPORTS)
        embedder = process.predictor.common
        assert embedder and process.common
        kinds = anchors.by_clustering(
            queries.summarize_clients(embedder, process.common, process.network, asked),
            process.experts,
            options.anchors_per_expert,
            setting.training.seed,
        )
        return [kind.anchors for kind in kinds]
