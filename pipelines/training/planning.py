"""Lets a method make its plan for a new run, with short trials that leave nothing on disk."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tree

from keras_models.predictors.base import Parameters
from pipelines.evaluation.protocols import SharedEvaluator, evaluator_for
from pipelines.loading.server_data import ServerData
from pipelines.runs.checkpoint import Row, Snapshot
from pipelines.runs.client_states import ClientStates
from pipelines.training import health
from pipelines.training.config import RunConfig
from tff_algos import runtime
from tff_algos.templates.method import Cohort, Method
from tff_algos.templates.setting import FederatedSetting, Trial


@dataclasses.dataclass(frozen=True)
class Planning:
    config: RunConfig
    server: ServerData
    clients_for: Callable[[Method | None], runtime.ClientStore]  # without a method, only rows

    def planned(self, setting: FederatedSetting) -> FederatedSetting:
        with runtime.serving(self.clients_for(None), None):
            return self.config.method_class.plan(self.config.method_options, setting, self._trial)

    def _trial(self, setting: FederatedSetting, rounds: int) -> Trial:
        method = self.config.method_class(setting, self.config.method_options)
        description, history = method.describe_model(), list[Row]()
        seen, mean = set[int](), None
        with runtime.serving(self.clients_for(method), None):
            state = method.initialize()
            for number in range(1, rounds + 1):
                seen.update(members := method.sample_cohort(number))
                cohort = Cohort([*map(method.client_handle, members)], [], lambda *_: None)
                state, row = method.run_round(state, cohort)
                history.append(row)
                health.require_progress([{}, *history], last=number == rounds)
                if (count := number - rounds * 2 // 3) > 0:
                    mean = _running_mean(mean or state.model, state.model, count)
            snapshot = Snapshot(Parameters(mean, description.fixed), ClientStates(Path(), {}))
            scores = self._held_out_scores(setting, description.predictor, snapshot)
        down, up = (sum(int(row[way]) for row in history) for way in ("bytes_down", "bytes_up"))
        return Trial(mean, scores, down + len(seen) * description.one_time_bytes, up)

    def _held_out_scores(
        self, setting: FederatedSetting, predictor: dict[str, Any], snapshot: Snapshot
    ) -> dict[str, float]:
        evaluator = evaluator_for(self.server, predictor)
        clients = (evaluator.validate(snapshot) or {}).get("clients", {})
        left_out = [n for n in self.config.population.ids if n not in setting.population.ids]
        if left_out and isinstance(evaluator, SharedEvaluator):
            clients |= evaluator.on_training_rows(snapshot, left_out)["clients"]
        scores = {name: own[setting.metric] for name, own in clients.items()}
        return {name: score for name, score in scores.items() if score is not None}


def _running_mean(mean: object, new: object, count: int) -> object:
    return tree.map_structure(lambda a, b: a + np.asarray((b - a) / count, a.dtype), mean, new)
