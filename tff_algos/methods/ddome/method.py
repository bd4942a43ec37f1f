"""DDOME as a `Method`, for the training driver."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow_federated as tff

from keras_models.architectures.names import AS_IS, Name, check_name
from keras_models.base.errors import InputError
from keras_models.core.structures import size_in_bytes
from keras_models.predictors.routed import Routing
from keras_models.tasks.metrics import CLASSIFICATION, NEXT_TOKEN
from tff_algos import runtime
from tff_algos.client.context import RoundConfig
from tff_algos.core.types import ServerState
from tff_algos.methods.ddome import anchors, discriminant, queries
from tff_algos.methods.ddome.clustering import MIN_CLIENTS_PER_CLUSTER
from tff_algos.methods.ddome.options import AUTO, CLUSTER, DATASET, DdomeOptions, DdomeRunOptions
from tff_algos.methods.ddome.planning import MAX_REPORTS, Planner
from tff_algos.methods.ddome.process import DdomeProcess, Standardization, build_process
from tff_algos.options.rounds import ALL_FEATURES
from tff_algos.templates.method import Method, ModelDescription
from tff_algos.templates.setting import (
    FederatedSetting,
    Plan,
    Population,
    RunRequest,
    RunTrial,
    sample,
)

_CHOICES_PER_EXPERT = 60  # after so many, an expert that nobody chose is not just unlucky


class Ddome(Method[DdomeRunOptions, DdomeProcess]):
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
        super().__init__(setting, options)

    @classmethod
    def resolve_options(cls, options: Any, request: RunRequest) -> Any:
        population, model, local, aggregation = request
        if aggregation.private:
            options = cls._resolve_private(options, population)
        check_name(options.common_expert or model)
        if options.expert_start == "random" and Name.parse(model).frozen:
            raise InputError(
                f"The frozen layers of {model} would stay random. Leave out --expert_start."
            )
        clients, adapt = len(population.ids), local.adapt and population.task == CLASSIFICATION
        if options.anchors == AUTO or cls._leaves_all_open(options):
            if (options.experts or 0) > clients:
                raise InputError(
                    f"{clients} clients can't make {options.experts} clusters. Lower --experts."
                )
            if options.experts:
                options.resolved(adapt=adapt)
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
        return options.resolved(adapt=adapt, experts=experts, top_k=1 if whole else 2)

    @staticmethod
    def _leaves_all_open(options: DdomeRunOptions) -> bool:
        shape = options.anchors, options.experts, options.top_k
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
        common = options.common_expert or model
        as_is = options.common_expert and Name.parse(common).kind != "built_in"
        return [*dict.fromkeys([model, AS_IS + common if as_is else common])]

    @classmethod
    def plan(
        cls, options: DdomeRunOptions, setting: FederatedSetting, run_trial: RunTrial
    ) -> FederatedSetting:
        common = cls.model_names(options, setting.model)[-1]
        return Planner(options, setting, common, run_trial).planned()

    def build(self) -> DdomeProcess:
        setting = self.setting
        start, seeds = setting.start_model(), itertools.count(setting.training.seed + 1)
        warm = self.options.expert_start == "warm"
        return build_process(
            lambda: start if warm else setting.specs[setting.model].build(next(seeds)),
            *self._common_expert(),
            self.options,
            self._training(),
            server_optimizer=tff.learning.optimizers.build_sgdm(self.options.server_learning_rate),
        )

    def plan_for_sites(self) -> Plan:
        if not (common := self.process.common):
            return self.setting.plan
        return {**self.setting.plan, "embedding_mean": common.mean, "embedding_scale": common.scale}

    def initialize(self) -> ServerState:
        model = self.process.initial_model
        if affine := self.setting.plan.get("discriminant"):
            model = model._replace(
                gate=discriminant.as_gate(np.asarray(affine, np.float32), model.gate)
            )
        return self.process.start(model)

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
        if anchors and is_random and round_number <= self.options.anchor_rounds:
            return sample(random, anchors, size)
        if not share:  # anchors are drawn like everyone else, if there are any
            return super().sample_cohort(round_number)
        # Rounded at random, so that a cohort of one is not always an anchor, or never.
        wanted = math.floor(size * share + random.random())
        tied = sample(random, anchors, max(wanted, size - len(ordinary)))
        return tied + sample(random, ordinary, size - len(tied))

    def client_handle(self, number: int) -> runtime.ClientHandle:
        arguments = (("anchor", self._expert_of.get(number)),)
        return dataclasses.replace(super().client_handle(number), arguments=arguments)

    def warnings(self, history: Sequence[dict[str, Any]]) -> list[str]:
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
        ids = setting.population.ids
        predictor = {
            **single.predictor,
            "kind": "routed",
            "common": dataclasses.asdict(setting.specs[self._common]) if common else None,
            **vars(Routing.of(vars(self.options))),
            "anchors": {ids[number]: expert for number, expert in self._expert_of.items()},
        }
        once = size_in_bytes(common and common.weights)
        holds_frozen = common and Name.parse(self._common).base == Name.parse(setting.model).base
        if not holds_frozen:
            once += size_in_bytes(setting.starts[setting.model].frozen)
        return ModelDescription(predictor, {**single.fixed, "common": common}, once)

    @functools.cached_property
    def _expert_of(self) -> dict[int, int]:
        """Maps each anchor to its expert. Only the server asks, since it may query the clients."""
        groups = self._anchor_groups()
        return {n: at % self.process.experts for at, own in enumerate(groups) for n in own}

    @functools.cached_property
    def _anchors_and_others(self) -> tuple[list[int], list[int]]:
        others = [n for n in self.setting.population.ids if n not in self._expert_of]
        return list(self._expert_of), others

    @property
    def _common(self) -> str:
        return self.model_names(self.options, self.setting.model)[-1]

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
