"""Federated evaluation: each client predicts without its labels, then measures the result.

Each computation scores the `model` and, on the same rows, the task's `trivial` predictor, for
which it needs the training population's `label_counts`.
"""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.personalized.parts import PersonalModels
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.routed import RoutedExperts
from keras_models.tasks.base import RANKED, MetricState, Prediction, Task
from keras_models.tasks.classification import count
from tff_algos.core.types import at_clients, at_server

Rows = tuple[tf.Tensor, tf.Tensor]


def build_evaluation(
    predictor: Predictor, label_counts: np.ndarray, *, zero_shot: bool
) -> tff.Computation:
    """`(Parameters@SERVER, {<x, y>}@CLIENTS -> <{own}@CLIENTS, sums@SERVER>)`"""
    return _map_and_sum(build_measurement(predictor, label_counts, zero_shot=zero_shot))


def build_measurement(
    predictor: Predictor, label_counts: np.ndarray, *, zero_shot: bool
) -> tff.Computation:
    """`(Parameters, <x, y> -> <own, sums>)`, for a client's rows or a part of the server's.

    With `zero_shot`, the rows are predicted together, and `own` holds their scores. Otherwise
    each row is predicted alone, `sums` are metric states, and `own` is their `RANKED` part.
    """
    task = predictor.network.task
    predict = predictor.zero_shot if zero_shot else predictor.each_row

    @tff.tensorflow.computation(predictor.parameter_spec, predictor.network.rows_spec)
    def measure(parameters: Parameters, rows: Rows) -> Any:
        prediction = tf.function(predict, autograph=False)(parameters, rows[0])
        states = _states(task, rows[1], prediction, label_counts)
        if not zero_shot:
            return {who: own.pop(RANKED, tf.zeros([0])) for who, own in states.items()}, states
        own, sums = _client_scores(task, states)
        if isinstance(predictor, RoutedExperts):
            own["rows_by_expert"] = count(prediction["expert"], predictor.experts)
        return own, sums

    return measure


def build_personal_evaluation(models: PersonalModels, label_counts: np.ndarray) -> tff.Computation:
    """`(server model@SERVER, {<x, y>}@CLIENTS, {client state}@CLIENTS ->
    <{scores}@CLIENTS, sums@SERVER>)`"""
    task = models.network.task

    @tff.tensorflow.computation(models.server_spec, models.network.rows_spec, models.state_spec)
    def measure(server_model: Any, rows: Rows, state: Any) -> Any:
        x, y = rows
        prediction = models.switch(lambda own, parts: own.predict(parts, x), server_model, state)
        own, sums = _client_scores(task, _states(task, y, prediction, label_counts))
        if "shared_weight" in prediction:
            own["shared_weight"] = tf.reduce_mean(prediction["shared_weight"])
        return own, sums

    return _map_and_sum(measure)


def _states(
    task: Task, targets: tf.Tensor, prediction: Prediction, label_counts: np.ndarray
) -> dict[str, MetricState]:
    guess = task.guess(targets, label_counts)
    return {"model": task.measure(targets, prediction), "trivial": task.measure(targets, guess)}


def _client_scores(task: Task, states: dict[str, MetricState]) -> tuple[Any, Any]:
    """Returns a client's scalar scores, and what is summed over clients. A score by class is
    summed, beside whether it is defined, so that nothing grows with clients times classes."""
    score = tf.function(task.scores, autograph=False)  # traced once for both
    found = {who: score(state) for who, state in states.items()}
    own = {who: {n: v for n, v in found[who].items() if not v.shape.rank} for who in found}
    by_output = {
        name: tf.where(tf.math.is_nan(values), tf.zeros_like(values), [values, values**0])
        for name, values in found["model"].items()
        if values.shape.rank
    }
    sums = {n: v for n, v in states["model"].items() if n in ("examples", "confusion")}
    return own, {**sums, **by_output}


def _map_and_sum(measure: tff.Computation) -> tff.Computation:
    model, *of_clients = measure.type_signature.parameter

    # TFF takes no *args, so all arguments come as one structure.
    @tff.federated_computation(tff.StructType([at_server(model), *map(at_clients, of_clients)]))
    def evaluate(arguments: Any) -> Any:
        model, *clients = arguments
        own, sums = tff.federated_map(measure, (tff.federated_broadcast(model), *clients))
        return own, tff.federated_sum(sums)

    return evaluate
