"""What a training driver needs to know of DDOME."""

import functools
import math
from typing import Any

import tensorflow as tf

from keras_models.network import size_in_bytes
from keras_models.options import InputError
from tff_algos.method import Method, Population, sample
from tff_algos.methods.ddome.options import DdomeOptions
from tff_algos.methods.ddome.process import DdomeProcess, build_ddome
from tff_algos.options import LocalOptions
from tff_algos.rounds import Client


class Ddome(Method):
    options_class = DdomeOptions
    process: DdomeProcess

    @classmethod
    def settle(
        cls, options: Any, population: Population, local: LocalOptions, model: str
    ) -> DdomeOptions:
        if "pretrain" not in population.pools:
            raise InputError(
                "ddome needs data at the server to pretrain its common expert, and this dataset "
                "has none. Partition again with --server_data FILE, or a larger --server_share."
            )
        experts = len(population.anchors) or min(5, len(population.ordinary))
        # A second expert is there to supply labels that the first one lacks. If none lacks any,
        # it only draws rows away from the expert of the client's own kind.
        top_k = 1 if population.anchors_hold_every_label else 2
        return options.settled(adapt=local.adapt, experts=experts, top_k=top_k)

    def build(self) -> DdomeProcess:
        setting = self.setting
        start = setting.start_model()
        return build_ddome(
            lambda: start,
            start,
            setting.server_rows("pretrain")[0],
            options=self.options,
            **setting.training._asdict(),
        )

    def cohort(self, round_number: int) -> list[int]:
        population, size = self.setting.population, self.setting.clients_per_round
        random = self.setting.random(round_number)
        share = self.options.anchor_share
        if population.anchors and share and round_number <= self.options.anchor_rounds:
            return sample(random, population.anchors, size)
        # Rounded at random, so that a cohort of one is not always an anchor, or never.
        wanted = math.floor(size * share + random.random())
        anchors = sample(random, population.anchors, max(wanted, size - len(population.ordinary)))
        return anchors + sample(random, population.ordinary, size - len(anchors))

    def client(self, number: int, x: tf.Tensor, y: tf.Tensor) -> Client:
        return self.process.client((x, y), id=number, anchor=self._expert_of_anchor.get(number))

    @functools.cached_property
    def _expert_of_anchor(self) -> dict[int, int]:
        anchors = self.setting.population.anchors
        return {number: rank % self.options.experts for rank, number in enumerate(anchors)}

    def first_visit_bytes(self) -> int:
        return size_in_bytes(self.process.common.weights)  # the experts' frozen layers are in it

    def predictor_spec(self) -> dict[str, Any]:
        spec = super().predictor_spec()
        routed = {name: getattr(self.options, name) for name in ("experts", "top_k", "mix")}
        return {**spec, "kind": "routed", "common": spec["model"], **routed}

    def fixed_parameters(self) -> dict[str, Any]:
        return {**super().fixed_parameters(), "common": self.process.common}
