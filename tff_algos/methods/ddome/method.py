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
from keras_models.tasks.metrics import NEXT_TOKEN
from tff_algos import runtime
from tff_algos.methods.ddome import anchors
from tff_algos.methods.ddome.options import DdomeRunOptions
from tff_algos.methods.ddome.process import DdomeProcess, build_process
from tff_algos.options.rounds import ALL_FEATURES
from tff_algos.templates.method import Method, ModelDescription
from tff_algos.templates.setting import Population, RunRequest, sample

_CLUSTER, _DATASET = ("cluster",), ("dataset",)
_MIN_PER_CLUSTER, _MAX_REPORTS = 4, 2000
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

    @classmethod
    def resolve_options(cls, options: Any, request: RunRequest) -> Any:
        population, model, local, aggregation = request
        if aggregation.private:
            options = cls._resolve_private(options, population)
        if "pretrain" not in population.pools:
            raise InputError(
                "ddome needs data at the server to pretrain its common expert, and this dataset "
                "has none. Partition again with --server_data FILE, or a larger --server_share."
            )
        check_name(options.common_expert or model)
        if options.expert_start == "random" and Name.parse(model).frozen:
            raise InputError(
                f"The frozen layers of {model} would stay random. Leave out --expert_start."
            )
        clients = len(population.ids)
        experts = options.experts or len(population.anchors) or min(5, clients)
        clusters = population.named and clients >= _MIN_PER_CLUSTER * experts
        source = options.anchors or (_CLUSTER if clusters and population.anchors else _DATASET)
        if source == _CLUSTER and experts > clients:
            raise InputError(f"{clients} clients can't make {experts} clusters. Lower --experts.")
        if source not in (_CLUSTER, _DATASET):
            experts = len(anchors.by_name(source, population.ids))
        # A second expert is there to supply labels that the first one lacks. If none lacks any,
        # it only draws rows away from the expert of the client's own kind.
        whole = source == _CLUSTER or (source == _DATASET and population.anchors_hold_every_label)
        whole |= population.task == NEXT_TOKEN
        # A cluster's expert meets few clients a round. Whole steps would tilt it to their labels.
        usual, given = 0.3 if source == _CLUSTER else 1.0, options.server_learning_rate
        rate = usual if given is None else given
        options = dataclasses.replace(options, anchors=source, server_learning_rate=rate)
        return options.resolved(adapt=local.adapt, experts=experts, top_k=1 if whole else 2)

    @classmethod
    def _resolve_private(cls, options: Any, population: Population) -> Any:
        from_rows = options.anchors == _CLUSTER or (
            options.anchors in ((), _DATASET) and not population.anchors
        )
        if options.anchor_share and from_rows:
            raise InputError(
                "A private run can't use anchors that were picked by looking at clients' rows. "
                "Name them with --anchors, or train without any: --anchor_share 0."
            )
        # Anchors are sampled like everyone else, or ε would not hold for them.
        return dataclasses.replace(options, anchors=options.anchors or _DATASET, anchor_rounds=0)

    @classmethod
    def model_names(cls, options: Any, model: str) -> list[str]:
        common = options.common_expert or model
        as_is = options.common_expert and Name.parse(common).kind != "built_in"
        return [*dict.fromkeys([model, AS_IS + common if as_is else common])]

    def build(self) -> DdomeProcess:
        setting = self.setting
        start, seeds = setting.start_model(), itertools.count(setting.training.seed + 1)
        warm = self.options.expert_start == "warm"
        return build_process(
            lambda: start if warm else setting.specs[setting.model].build(next(seeds)),
            setting.start_model(self._common),
            setting.server_rows("pretrain")[0],
            self.options,
            setting.training,
            server_optimizer=tff.learning.optimizers.build_sgdm(self.options.server_learning_rate),
        )

    def sample_cohort(self, round_number: int) -> list[int]:
        size, share = self.setting.clients_per_round, self.options.anchor_share
        random = self.setting.random(round_number)
        if not share:  # then no client is tied
            return super().sample_cohort(round_number)
        anchors, ordinary = self._anchors_and_others
        if anchors and round_number <= self.options.anchor_rounds:
            return sample(random, anchors, size)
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
            "common": dataclasses.asdict(setting.specs[self._common]),
            **vars(Routing.of(vars(self.options))),
            "anchors": {ids[number]: expert for number, expert in self._expert_of.items()},
        }
        once = size_in_bytes(common.weights)
        if Name.parse(self._common).base != Name.parse(setting.model).base:  # or it holds them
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
        if not options.anchor_share:
            return []
        if options.anchors == _DATASET:
            return [[number] for number in setting.population.anchors]
        if options.anchors != _CLUSTER:
            return anchors.by_name(options.anchors, setting.population.ids)

        asked = sample(setting.random(0), list(setting.population.ids), _MAX_REPORTS)
        handles = [runtime.ClientHandle(number, "member") for number in asked]
        member, classes = process.next.type_signature.parameter[1].member, process.network.classes
        groups = anchors.by_clustering(
            anchors.summarize_clients(handles, member, classes),
            process.experts,
            options.anchors_per_expert,
            setting.training.seed,
        )
        return [[asked[position] for position in group] for group in groups]
