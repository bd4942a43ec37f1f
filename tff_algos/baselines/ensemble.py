"""Independent FedAvg runs, each with cohorts of its own, whose probabilities are averaged."""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from keras_models.base.options import Options, option
from keras_models.experts import routing
from keras_models.predictors.single import Members
from tff_algos.baselines.fedavg import FedAvg
from tff_algos.core.types import Client, ServerState
from tff_algos.templates.method import Cohort, Method, sample


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnsembleOptions(Options):
    members: int = option(2, "FedAvg runs.", least=1)


class Ensemble(Method):
    options_class = EnsembleOptions

    @classmethod
    def refusal(cls, wish: str, options: Any) -> str | None:
        return "a round has several cohorts, and ε counts one" if wish == "privacy" else None

    def build(self) -> Any:
        return FedAvg(self.setting, Options()).process

    def initialize(self) -> ServerState:
        self._blank = super().initialize()
        return self._joined([self._blank] * self.options.members)

    def cohort(self, round_number: int) -> list[int]:
        random, size = self.setting.random(round_number), self.setting.clients_per_round
        return [
            n for _ in range(self.options.members) for n in sample(random, self._everyone, size)
        ]

    def round(self, state: ServerState, cohort: Cohort) -> tuple[Any, dict[str, Any]]:
        size, outputs = len(cohort.clients) // self.options.members, []
        for member in range(self.options.members):
            own = cohort.clients[member * size : (member + 1) * size]
            model = routing.take_experts(state.model.stacked, member)
            outputs.append(
                self.process.next(
                    self._blank._replace(round=state.round, model=model),
                    [functools.partial(_as_seen_by, member, load) for load in own],
                )
            )
        each = [output.metrics for output in outputs]
        metrics = tree.map_structure(lambda *values: np.sum(values), *each)
        loss = np.mean([one["loss"] for one in each])
        return self._joined([output.state for output in outputs]), {**metrics, "loss": loss}

    def predictor_spec(self) -> dict[str, Any]:
        return {**super().predictor_spec(), "kind": "ensemble", "members": self.options.members}

    def _joined(self, states: list[ServerState]) -> ServerState:
        stacked = routing.stack_experts([state.model for state in states])
        shares = tf.fill([len(states)], 1 / len(states))
        return ServerState(states[0].round, Members(stacked, shares), (), ())


def _as_seen_by(member: int, load: Any) -> Client:
    """Shuffles derive from a client's id, and must differ between the runs."""
    client = load()
    return {**client, "id": client["id"] + (member << 32)}
