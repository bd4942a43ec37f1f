"""A reference for federated methods: one model trained on the training clients' rows, pooled."""

import dataclasses
import functools

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.options import Options
from keras_models.core.network import Network
from tff_algos import runtime
from tff_algos.baselines.fedavg import FedAvg
from tff_algos.core.types import Metrics, ServerState
from tff_algos.options.rounds import FaultOptions
from tff_algos.rounds.process import Process
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import PerClient
from tff_algos.templates.averaging import AveragingRound
from tff_algos.templates.method import Cohort, ModelDescription


class Centralized(FedAvg[Options]):
    """Each round trains on a random sample of the pooled rows, as large as a cohort's."""

    features = frozenset()
    limitation = "it pools the clients' rows"
    pools_rows = True

    def build(self) -> Process:
        training = self.setting.training._replace(faults=FaultOptions())  # there are no clients
        local, cohort = training.local, len(self.sample_cohort(0))
        local = dataclasses.replace(local, steps_per_epoch=local.steps_per_epoch * cohort)
        round = AveragingRound(Network(self.setting.start_model()), blocks=None)
        return Process(round, training._replace(local=local))

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        (x, y), number = self._pooled, int(state.round) + 1
        sizes = self.setting.population.sizes  # in rows, and a row of text is several examples
        count = sum(map(sizes.__getitem__, self.sample_cohort(number)))
        count = count * len(y) // sum(sizes.values())
        rows = self.setting.random(number).choice(len(y), count, replace=False)
        drawn = self.process.client((tf.gather(x, rows), tf.gather(y, rows)), id=0)
        state, metrics = self.process.next(state, [drawn])
        return state, {**metrics, "bytes_down": np.int64(0), "bytes_up": np.int64(0)}

    def describe_model(self) -> ModelDescription:
        return super().describe_model()._replace(one_time_bytes=0)

    @functools.cached_property
    def _pooled(self) -> list[tf.Tensor]:
        """Collects every training client's rows, which only a simulation can deliver."""
        everyone = [runtime.ClientHandle(number, "rows") for number in self.setting.population.ids]
        spec = self.process.network.rows_spec
        step = tff.tensorflow.computation(lambda _, rows: {"rows": rows}, (), spec)
        by_client = build_query(step, {"rows": PerClient(leaves_site=False)})((), everyone)["rows"]
        return [tf.concat(part, 0) for part in zip(*by_client, strict=True)]
