"""A score to which each client adds the noise of differential privacy itself.

Each member, which is a person or the whole client, has a figure from 0 to 1. The client sums
`(figure, 1 - figure)`, whose length is at most 1, so the noise is that of a sum with a clip of 1.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import sum_over_batches
from keras_models.predictors.base import Parameters, Predictor
from keras_models.tasks.base import Task
from keras_models.tasks.registry import main_metric
from tff_algos import runtime
from tff_algos.core.noise_ops import with_noise
from tff_algos.core.tracing import reusable
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import Sum
from tff_algos.runtime.registry import Name

Rows = tuple[tf.Tensor, tf.Tensor]


@runtime.registered
def build_noisy_score(predictor: Predictor, *, noise: float, by_person: bool) -> tff.Computation:
    """Builds the query. If `by_person`, a client gives each row's person with its rows. They are
    one value, or a coordinator could send other people's numbers.

    Returns:
        `(Parameters@SERVER, {<x, y>}@CLIENTS[, {state}@CLIENTS] -> <sums=...@SERVER>)`, or
        with `{<<x, y>, people>}@CLIENTS` as the clients' only value.
    """
    specs = [predictor.rows_spec, *[predictor.state_spec] * bool(predictor.state_spec)]
    if by_person:
        specs = [(predictor.rows_spec, tf.TensorSpec([None], tf.int32))]
    find = functools.partial(_figures_of_people if by_person else _figure_of_client, predictor)

    @reusable(np.float64(noise), predictor.parameter_spec, *specs)
    def step(deviation: tf.Tensor, *arguments: Any) -> dict[str, tf.Tensor]:
        figures = tf.function(find, autograph=False)(*arguments)
        sums = tf.stack([figures, 1 - figures], axis=1)
        sums = tf.reduce_sum(tf.where(tf.math.is_nan(sums), tf.zeros_like(sums), sums), axis=0)
        return {"sums": with_noise(sums, deviation)}

    return build_query(step, {"sums": Sum(is_score=True, is_noisy=True)})


def noise_asked_for(computation: Name, *, by_person: bool) -> float | None:
    """Returns the `noise` of a named noisy score with those members, or None for anything else."""
    is_builder = computation.get("builder") == f"{__name__}.{build_noisy_score.__qualname__}"
    if not is_builder or computation.keys() != {"builder", "arguments", "keywords"}:
        return None
    keywords = computation["keywords"]
    noise = keywords["noise"].get("value")
    expected = {"noise": {"value": noise}, "by_person": {"value": by_person}}
    return noise if isinstance(noise, float) and keywords == expected else None


def score_from(task: Task, sums: Any) -> float:
    """Returns the task's main metric, given the noisy sums of all clients."""
    hits, misses = (max(float(total), 1e-9) for total in sums)
    return task.score_limit * (hits / (hits + misses)) ** (1 / _power(task))


def _power(task: Task) -> int:
    """An RMSE is averaged as its square. The mean of single rows' would be the MAE."""
    return 2 if main_metric(task.kind) == "rmse" else 1


def _figure(predictor: Predictor, predict: Any, rows: Rows) -> tf.Tensor:
    """Returns the main metric of these rows, scaled to lie from 0 to 1. NaN stands for none."""
    task = predictor.task
    state = sum_over_batches(lambda x, y: predictor.measure(y, predict(x)), rows, task.rows_at_once)
    scaled = task.scores(state)[main_metric(task.kind)] / task.score_limit
    clipped = tf.clip_by_value(scaled, 0, 1) ** _power(task)
    return tf.where(tf.math.is_nan(scaled), scaled, clipped)


def _figure_of_client(
    predictor: Predictor, parameters: Parameters, rows: Rows, state: Any = ()
) -> tf.Tensor:
    parameters = predictor.for_client(parameters, state) if state else parameters
    return _figure(predictor, functools.partial(predictor.zero_shot, parameters), rows)[None]


def _figures_of_people(
    predictor: Predictor, parameters: Parameters, rows_with_people: tuple[Rows, tf.Tensor]
) -> tf.Tensor:
    """Runs the model on one person at a time, so that no model can mix two people's rows."""
    rows, people = rows_with_people
    order = tf.argsort(people)
    counts = tf.unique_with_counts(tf.gather(people, order)).count
    ends, predict = tf.cumsum(counts), functools.partial(predictor.each_row, parameters)

    def of_person(index: tf.Tensor) -> tf.Tensor:
        x, y = (tf.gather(part, order[ends[index] - counts[index] : ends[index]]) for part in rows)
        return _figure(predictor, predict, (x, y))

    return tf.map_fn(of_person, tf.range(tf.size(counts)), fn_output_signature=tf.float64)
