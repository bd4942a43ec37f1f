"""Lets a method make its plan for a new run, with short trials that leave nothing on disk."""

import functools

import numpy as np
import tree

from keras_models.predictors.base import Parameters
from pipelines.evaluation.protocols import evaluator_for
from pipelines.loading.server_data import ServerData
from pipelines.runs.checkpoint import Row, Snapshot
from pipelines.training import health
from pipelines.training.config import RunConfig
from pipelines.training.driver import NO_STATES, Driver
from pipelines.training.federation import Federation
from tff_algos import runtime
from tff_algos.templates.setting import FederatedSetting, Trial


def make_plan(
    federation: Federation, config: RunConfig, server: ServerData, setting: FederatedSetting
) -> FederatedSetting:
    """Returns `setting` with the method's plan. The method may query clients, and run trials."""
    run_trial = functools.partial(_run_trial, federation, config, server)
    with runtime.serving(federation.clients(server, config.flat()), None):
        return config.method_class.plan(config.method_options, setting, run_trial)


def _run_trial(
    federation: Federation,
    config: RunConfig,
    server: ServerData,
    setting: FederatedSetting,
    rounds: int,
) -> Trial:
    """Trains for some rounds, and scores the mean of the last third's models on the clients that
    did not train."""
    method = config.method_class(setting, config.method_options)
    description, history, mean = method.describe_model(), list[Row]([{}]), None
    with runtime.serving(federation.clients(server, config.flat(), method), None):
        evaluator = evaluator_for(server, description.predictor, config.train.secure_sum)
        driver = Driver(federation, method, evaluator, config.train)
        for state, row in driver.rounds(method.initialize(), 1, rounds):
            history.append(row)
            health.require_progress(history, last=row["round"] == rounds)
            if (count := row["round"] - rounds * 2 // 3) > 0:
                mean = _running_mean(mean or state.model, state.model, count)
        snapshot = Snapshot(Parameters(mean, description.fixed), NO_STATES)
        by_client = (evaluator.validate(snapshot) or {}).get("clients", {})
        left_out = [n for n in config.population.ids if n not in setting.population.ids]
        if left_out and evaluator.predictor.has_shared_model:
            by_client |= evaluator.on_training_rows(snapshot, left_out)["clients"]
    scores = {client: figures[setting.metric] for client, figures in by_client.items()}
    scores = {client: score for client, score in scores.items() if score is not None}
    down, up = (sum(int(row[way]) for row in history[1:]) for way in ("bytes_down", "bytes_up"))
    return Trial(mean, scores, down, up)


def _running_mean(mean: object, new: object, count: int) -> object:
    return tree.map_structure(lambda a, b: a + np.asarray((b - a) / count, a.dtype), mean, new)
