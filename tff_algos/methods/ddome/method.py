"""What a training driver needs to know of DDOME."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.architectures.names import AS_IS, Name, check_name
from keras_models.base.errors import InputError
from keras_models.core.structures import size_in_bytes
from keras_models.predictors.routed import Routing
from tff_algos.core.types import Client
from tff_algos.methods.ddome import anchors
from tff_algos.methods.ddome.options import DdomeRunOptions
from tff_algos.methods.ddome.process import DdomeProcess, build_process
from tff_algos.options.local import LocalOptions
from tff_algos.templates.method import Method, MethodContext, Population, sample

_CLUSTER, _DATASET = ("cluster",), ("dataset",)
_MIN_PER_CLUSTER, _MAX_REPORTS = 4, 2000
_CHOICES_PER_EXPERT = 60  # after so many, an expert that nobody chose is not just unlucky


class Ddome(Method):
    options_class = DdomeRunOptions
    process: DdomeProcess

    def __init__(self, setting: MethodContext, options: Any) -> None:
        super().__init__(setting, options)
        groups = self._anchor_groups()
        self._expert_of = {n: at % options.experts for at, own in enumerate(groups) for n in own}
        self._anchors = list(self._expert_of)
        self._ordinary = [n for n in setting.population.ids if n not in self._expert_of]

    @classmethod
    def settle(cls, options: Any, population: Population, local: LocalOptions, model: str) -> Any:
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
        # A cluster's expert meets few clients a round. Whole steps would tilt it to their labels.
        usual, given = 0.3 if source == _CLUSTER else 1.0, options.server_learning_rate
        rate = usual if given is None else given
        options = dataclasses.replace(options, anchors=source, server_learning_rate=rate)
        return options.settled(adapt=local.adapt, experts=experts, top_k=1 if whole else 2)

    @classmethod
    def refusal(cls, wish: str, options: Any) -> str | None:
        return None

    @classmethod
    def settle_private(cls, options: Any, population: Population) -> Any:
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
    def models(cls, options: Any, model: str) -> list[str]:
        common = options.common_expert or model
        as_is = options.common_expert and Name.parse(common).kind != "built_in"
        return [*dict.fromkeys([model, AS_IS + common if as_is else common])]

    def build(self) -> DdomeProcess:
        setting = self.setting
        start, seeds = setting.start_model(), itertools.count(setting.training.seed + 1)
        warm = self.options.expert_start == "warm"
        return build_process(
            lambda: start if warm else setting.model_spec().build(next(seeds)),
            setting.start_model(self._common),
            setting.server_rows("pretrain")[0],
            self.options,
            setting.training,
            server_optimizer=tff.learning.optimizers.build_sgdm(self.options.server_learning_rate),
        )

    def cohort(self, round_number: int) -> list[int]:
        size, share = self.setting.clients_per_round, self.options.anchor_share
        random = self.setting.random(round_number)
        if not share:  # then no client is tied
            return super().cohort(round_number)
        if self._anchors and round_number <= self.options.anchor_rounds:
            return sample(random, self._anchors, size)
        # Rounded at random, so that a cohort of one is not always an anchor, or never.
        wanted = math.floor(size * share + random.random())
        tied = sample(random, self._anchors, max(wanted, size - len(self._ordinary)))
        return tied + sample(random, self._ordinary, size - len(tied))

    def client(self, number: int, x: tf.Tensor, y: tf.Tensor) -> Client:
        return self.process.client((x, y), id=number, anchor=self._expert_of.get(number))

    def advice(self, history: Sequence[dict[str, Any]]) -> list[str]:
        experts, loads = self.options.experts, np.zeros(self.options.experts, int)
        for row in reversed(history):
            loads += [row.get(f"load_{index}") or 0 for index in range(experts)]
            if loads.sum() >= _CHOICES_PER_EXPERT * experts:
                return [
                    f"Expert {index} is going unused: no ordinary client chooses it. Lower "
                    "--experts, or try --balance 0.1."
                    for index in np.flatnonzero(loads == 0)
                ]
        return []

    def first_visit_bytes(self) -> int:
        common = size_in_bytes(self.process.common.weights)
        frozen = size_in_bytes(self.setting.starts[self.setting.model].frozen)
        apart = Name.parse(self._common).base != Name.parse(self.setting.model).base
        return common + frozen * apart  # or else they are in it

    def predictor_spec(self) -> dict[str, Any]:
        ids = self.setting.population.ids
        return {
            **super().predictor_spec(),
            "kind": "routed",
            "common": dataclasses.asdict(self.setting.specs[self._common]),
            **vars(Routing.of(vars(self.options))),
            "anchors": {ids[number]: expert for number, expert in self._expert_of.items()},
        }

    def fixed_parameters(self) -> dict[str, Any]:
        return {**super().fixed_parameters(), "common": self.process.common}

    @property
    def _common(self) -> str:
        return self.models(self.options, self.setting.model)[-1]

    def _anchor_groups(self) -> list[list[int]]:
        setting, options, process = self.setting, self.options, self.process
        if not options.anchor_share:
            return []
        if options.anchors == _DATASET:
            return [[number] for number in setting.population.anchors]
        if options.anchors != _CLUSTER:
            return anchors.by_name(options.anchors, setting.population.ids)

        def embedded(number: int) -> Any:
            x, y = setting.client_rows(number)
            return process.embed(process.common, x), y

        asked = sample(setting.random(0), list(setting.population.ids), _MAX_REPORTS)
        loaders = [functools.partial(embedded, number) for number in asked]
        width, classes = process.common.mean.shape[0], process.network.classes
        groups = anchors.by_clustering(
            anchors.collect_reports(loaders, width, classes),
            options.experts,
            options.anchors_per_expert,
            setting.training.seed,
        )
        return [[asked[position] for position in group] for group in groups]
