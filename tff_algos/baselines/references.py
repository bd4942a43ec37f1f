"""Two points of reference that reuse FedAvg's round: pooled training, and an ensemble of runs."""

import dataclasses
import functools

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.experts import routing
from keras_models.predictors.single import Members
from tff_algos import runtime
from tff_algos.baselines.fedavg import FedAvg
from tff_algos.core.types import Metrics, ServerState
from tff_algos.options.rounds import ALL_FEATURES, FaultOptions, Feature
from tff_algos.rounds.process import Process
from tff_algos.rounds.query import build_query
from tff_algos.rounds.step import add_up_metrics
from tff_algos.rounds.uploads import PerClient
from tff_algos.templates.averaging import AveragingRound
from tff_algos.templates.method import Cohort, Method, ModelDescription
from tff_algos.templates.setting import sample


class Centralized(FedAvg[Options]):
    """Pools the clients' rows. Each round trains on a sample of them, as large as a cohort's."""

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnsembleOptions(Options):
    members: int = option(2, "How many independent FedAvg runs to train.", least=1)


class Ensemble(Method[EnsembleOptions, Process]):
    """Several FedAvg runs train on separate cohorts, and average their predictions."""

    options_class = EnsembleOptions
    features = ALL_FEATURES - {Feature.PRIVACY}
    limitation = "a round has several cohorts, and ε counts one"

    def build(self) -> Process:
        return FedAvg(self.setting, Options()).process

    def initialize(self) -> ServerState:
        self._blank = super().initialize()
        return self._joined([self._blank] * self.options.members)

    def sample_cohort(self, round_number: int) -> list[int]:
        random, size = self.setting.random(round_number), self.setting.clients_per_round
        everyone, members = self.setting.population.everyone, range(self.options.members)
        # The members start alike, so two cohorts' sums could be subtracted to show one site's.
        if self.setting.population.at_sites:
            return sample(random, everyone, size) * len(members)
        return [client for _ in members for client in sample(random, everyone, size)]

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        size, outputs = len(cohort.clients) // self.options.members, []
        for member in range(self.options.members):
            handles = cohort.clients[member * size : (member + 1) * size]
            clients = [_with_id_for_member(member, handle) for handle in handles]
            model = routing.take_experts(state.model.stacked, member)
            before = self._blank._replace(round=state.round, model=model)
            outputs.append(self.process.next(before, clients))
        states, reports = zip(*outputs, strict=True)
        metrics = add_up_metrics(reports)
        metrics["loss"] = np.mean([report["loss"] for report in reports])  # members count equally
        if "by_client" in metrics:  # a client in several cohorts is logged with its mean figures
            metrics["by_client"] /= np.maximum(metrics["by_client"][:, :1], 1)
        return self._joined([*states]), metrics

    def describe_model(self) -> ModelDescription:
        description = super().describe_model()
        description.predictor.update(kind="ensemble", members=self.options.members)
        return description

    def _joined(self, states: list[ServerState]) -> ServerState:
        stacked = routing.stack_experts([state.model for state in states])
        shares = tf.fill([len(states)], 1 / len(states))
        return ServerState(states[0].round, Members(stacked, shares), (), ())


def _with_id_for_member(member: int, handle: runtime.ClientHandle) -> runtime.ClientHandle:
    """Gives a client another id in each run, since its shuffles derive from its id."""
    return dataclasses.replace(handle, arguments=(("id", handle.client + (member << 32)),))
