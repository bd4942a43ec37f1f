"""An ensemble: several FedAvg runs train on separate cohorts, and average their predictions."""

import dataclasses

import numpy as np
import tensorflow as tf

from keras_models.base.options import Options, option
from keras_models.experts import routing
from keras_models.predictors.single import Members
from tff_algos import runtime
from tff_algos.baselines.fedavg import FedAvg
from tff_algos.core.types import Metrics, ServerState
from tff_algos.options.rounds import ALL_FEATURES, Feature
from tff_algos.rounds.process import Process
from tff_algos.rounds.step import add_up_metrics
from tff_algos.templates.method import Cohort, Method, ModelDescription
from tff_algos.templates.setting import sample


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnsembleOptions(Options):
    members: int = option(2, "How many independent FedAvg runs to train.", least=1)


class Ensemble(Method[EnsembleOptions, Process]):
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
        return [client for _ in members for client in sample(random, everyone, size)]

    def run_round(self, state: ServerState, cohort: Cohort) -> tuple[ServerState, Metrics]:
        size, outputs = len(cohort.clients) // self.options.members, []
        for member in range(self.options.members):
            handles = cohort.clients[member * size : (member + 1) * size]
            clients = [_with_own_shuffle(member, handle) for handle in handles]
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


def _with_own_shuffle(member: int, handle: runtime.ClientHandle) -> runtime.ClientHandle:
    """Gives a client another id in each run, since its shuffles derive from its id."""
    return dataclasses.replace(handle, arguments=(("id", handle.client + (member << 32)),))
