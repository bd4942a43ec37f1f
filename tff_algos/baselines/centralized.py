"""The ceiling for federated methods: one model trained on the training clients' rows, pooled."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network
from tff_algos.baselines.fedavg import FedAvg
from tff_algos.core.process import Process
from tff_algos.options.rounds import FaultOptions
from tff_algos.templates.averaging import build_averaging
from tff_algos.templates.method import Cohort


class Centralized(FedAvg):
    """A round trains on as many rows as its cohort holds, drawn from all. No model travels."""

    @classmethod
    def refusal(cls, wish: str, options: Any) -> str | None:
        return "it pools the clients' rows"

    def build(self) -> Process:
        training = self.setting.training._replace(faults=FaultOptions())  # it has no client to fail
        return build_averaging(Network(self.setting.start_model()), self.client_update, training)

    def round(self, state: Any, cohort: Cohort) -> tuple[Any, dict[str, Any]]:
        (x, y), number = self._pooled, int(state.round) + 1
        count = sum(self.setting.population.sizes[client] for client in self.cohort(number))
        rows = self.setting.random(number).choice(len(y), count, replace=False)
        drawn = self.client(0, tf.gather(x, rows), tf.gather(y, rows))
        state, metrics = self.process.next(state, [drawn])
        return state, {**metrics, "bytes_down": np.int64(0), "bytes_up": np.int64(0)}

    def first_visit_bytes(self) -> int:
        return 0

    @functools.cached_property
    def _pooled(self) -> list[tf.Tensor]:
        each = map(self.setting.client_rows, self.setting.population.ids)
        return [tf.concat(part, 0) for part in zip(*each, strict=True)]
