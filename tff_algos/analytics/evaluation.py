"""Federated evaluation: each client predicts without its labels, then measures the result.

Each computation scores the `model` and, on the same rows, the task's `trivial` predictor, for
which it needs the training population's `label_counts`. A `detailed` one adds the standard `errors`
of each client's scores and, for classes, the sums for `calibration`.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import sum_over_batches
from keras_models.core.structures import specs_of
from keras_models.core.tensorflow_compat import vectorized_map
from keras_models.personalized.parts import PersonalModels
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.gated import Gate, with_own_gate
from keras_models.tasks.base import RANKED, MetricState, Prediction, Task
from keras_models.tasks.calibration import calibration_sums
from keras_models.tasks.classification import Classification, count
from tff_algos.analytics import jackknife
from tff_algos.core.tracing import reusable
from tff_algos.core.types import at_clients, at_server
from tff_algos.runtime import Block, offer_blocks, rebuildable

Rows = tuple[tf.Tensor, tf.Tensor]
MIN_CLIENTS_FOR_BLOCKS = 1000  # fewer would not pay for tracing a second graph
_BLOCK_CLIENTS, _BLOCK_BATCHES = 256, 4
# These sums are by bins of probability. A bin may hold one row, so a real site sends zeros instead.
BINNED = ("calibration", "overconfidence")


@rebuildable
def build_evaluation(
    predictor: Predictor, label_counts: np.ndarray, *, zero_shot: bool, detailed: bool = False
) -> tff.Computation:
    """`(Parameters@SERVER, {<x, y>}@CLIENTS -> <{own}@CLIENTS, sums@SERVER>)`"""
    evaluate = _map_and_sum(
        build_measurement(predictor, label_counts, zero_shot=zero_shot, detailed=detailed)
    )

    def build_for_blocks() -> tff.Computation:
        @reusable(label_counts, predictor.parameter_spec, Block.spec(predictor.network.rows_spec))
        def measure(*arguments: Any) -> Any:
            own = _zero_shot_in_block if zero_shot else _each_row_in_block
            return tf.function(functools.partial(own, predictor), autograph=False)(*arguments)

        return _map_and_sum(measure)

    if not (detailed or predictor.network.task.rows_at_once):
        most_rows = _BLOCK_BATCHES * predictor.network.batch
        offer_blocks(evaluate, build_for_blocks, functools.partial(_of_equal_size, most_rows))
    return evaluate


def build_measurement(
    predictor: Predictor, label_counts: np.ndarray, *, zero_shot: bool, detailed: bool = False
) -> tff.Computation:
    """`(Parameters, <x, y> -> <own, sums>)`, for a client's rows or a part of the server's.

    With `zero_shot`, the rows are predicted together, and `own` holds their scores. Otherwise
    each row is predicted alone, `sums` are metric states, and `own` is their `RANKED` part.
    """

    @reusable(label_counts, predictor.parameter_spec, predictor.network.rows_spec)
    def measure(*arguments: Any) -> Any:
        own = functools.partial(_zero_shot, detailed=detailed) if zero_shot else _each_row
        return tf.function(functools.partial(own, predictor), autograph=False)(*arguments)

    return measure


def _each_row(
    predictor: Predictor, label_counts: tf.Tensor, parameters: Parameters, rows: Rows
) -> Any:
    alone = functools.partial(predictor.each_row, parameters)
    states = _measure(predictor.network.task, alone, rows, label_counts)[0]
    return {who: own.pop(RANKED, tf.zeros([0])) for who, own in states.items()}, states


def _zero_shot(
    predictor: Predictor,
    label_counts: tf.Tensor,
    parameters: Parameters,
    rows: Rows,
    detailed: bool,
) -> Any:
    task = predictor.network.task
    if task.rows_at_once:
        predict = predictor.for_client(parameters, rows[0])
    else:
        predict = functools.partial(predictor.zero_shot, parameters)
    return _score_client(task, predict, rows, label_counts, detailed, predictor.experts)


def _of_equal_size(most_rows: int, sizes: list[int], *_: Any) -> list[list[int]]:
    """Forms blocks whose clients all have as many rows, so that none needs padding."""
    by_size, blocks = collections.defaultdict(list), []
    for position, size in enumerate(sizes):
        by_size[size].append(position)
    for size, own in by_size.items():
        count = min(max(most_rows // max(size, 1), 1), _BLOCK_CLIENTS)
        blocks += [own[at : at + count] for at in range(0, len(own), count)]
    pays = len(sizes) >= max(MIN_CLIENTS_FOR_BLOCKS, 3 * len(blocks))
    return blocks if pays and 0 not in by_size else []


def _by_client(block: Block, rows: Any) -> Any:
    leading = [tf.size(block.sizes), block.sizes[0]]
    return tf.nest.map_structure(lambda one: tf.reshape(one, [*leading, *one.shape[1:]]), rows)


def _each_row_in_block(
    predictor: Predictor, label_counts: tf.Tensor, parameters: Parameters, block: Block
) -> Any:
    ranked, states = _each_row(predictor, label_counts, parameters, block.values)
    nothing = tf.zeros([tf.size(block.sizes), 0])
    own = {
        who: _by_client(block, rows) if rows.shape.rank > 1 else nothing
        for who, rows in ranked.items()
    }
    return own, states


def _zero_shot_in_block(
    predictor: Predictor, label_counts: tf.Tensor, parameters: Parameters, block: Block
) -> Any:
    x, y = _by_client(block, block.values)
    if predictor.ignores_other_rows:
        predictions = _by_client(block, predictor.each_row(parameters, block.values[0]))
    else:
        predict = tf.function(functools.partial(predictor.zero_shot, parameters), autograph=False)
        traced = predict.get_concrete_function(predictor.network.input_spec)
        specs = specs_of(traced.structured_outputs)
        predictions = tf.map_fn(traced, x, parallel_iterations=1, fn_output_signature=specs)

    def score(own: tuple[Prediction, tf.Tensor]) -> Any:
        task, (prediction, y) = predictor.network.task, own
        rows = y, y  # the inputs are no longer needed
        return _score_client(
            task, lambda _: prediction, rows, label_counts, False, predictor.experts
        )

    own, sums = vectorized_map(score, (predictions, y))
    return own, tf.nest.map_structure(lambda each: tf.reduce_sum(each, axis=0), sums)


@rebuildable
def build_personal_evaluation(
    models: PersonalModels, label_counts: np.ndarray, *, detailed: bool = False
) -> tff.Computation:
    """`(server model@SERVER, {<x, y>}@CLIENTS, {client state}@CLIENTS ->
    <{scores}@CLIENTS, sums@SERVER>)`"""
    task = models.network.task

    @reusable(label_counts, models.server_spec, models.network.rows_spec, models.state_spec)
    def measure(label_counts: tf.Tensor, server_model: Any, rows: Rows, state: Any) -> Any:
        def predict(x: tf.Tensor) -> Prediction:
            return models.switch(lambda own, parts: own.predict(parts, x), server_model, state)

        own, sums = _score_client(task, predict, rows, label_counts, detailed)
        if "shared_weight" in own:
            own["shared_weight"] /= tf.cast(sums["examples"], tf.float32)
        return own, sums

    return _map_and_sum(measure)


@rebuildable
def build_gated_evaluation(
    predictor: Predictor, label_counts: np.ndarray, *, detailed: bool = False
) -> tff.Computation:
    """`(Parameters@SERVER, {<x, y>}@CLIENTS, {gate}@CLIENTS -> <{own}@CLIENTS, sums@SERVER>)`"""
    stacked = predictor.parameter_spec.model.gates
    gate_spec = {name: tf.TensorSpec(one.shape[1:]) for name, one in stacked.items()}

    @reusable(label_counts, predictor.parameter_spec, predictor.network.rows_spec, gate_spec)
    def measure(label_counts: tf.Tensor, parameters: Parameters, rows: Rows, gate: Gate) -> Any:
        return _zero_shot(predictor, label_counts, with_own_gate(parameters, gate), rows, detailed)

    return _map_and_sum(measure)


def _score_client(
    task: Task,
    predict: Callable[[tf.Tensor], Prediction],
    rows: Rows,
    label_counts: np.ndarray,
    detailed: bool,
    experts: int = 0,
) -> Any:
    prediction = {} if task.rows_at_once else predict(rows[0])
    once = predict if task.rows_at_once else lambda _: prediction
    states, gate = _measure(task, once, rows, label_counts, experts)
    own, sums = _client_scores(task, states, gate)

    def scores_without(mask: tf.Tensor) -> dict[str, tf.Tensor]:
        if not task.rows_at_once:
            kept = {name: values[~mask] for name, values in prediction.items()}
            return task.scores(task.measure(rows[1][~mask], kept))
        part = _measure(task, predict, (rows[0][mask], rows[1][mask]), label_counts)[0]["model"]
        return task.scores(tf.nest.map_structure(tf.subtract, states["model"], part))

    if detailed:
        own["errors"] = jackknife.standard_errors(scores_without, tf.shape(rows[1])[0])
        if isinstance(task, Classification) and prediction:
            sums["calibration"] = calibration_sums(rows[1], prediction["probabilities"])
    return own, sums


def _measure(
    task: Task,
    predict: Callable[[tf.Tensor], Prediction],
    rows: Rows,
    label_counts: np.ndarray,
    experts: int = 0,
) -> tuple[dict[str, MetricState], MetricState]:
    """Returns the metric states, and the sums of what a gate did."""

    def measure(x: tf.Tensor, y: tf.Tensor) -> tuple[dict[str, MetricState], MetricState]:
        prediction, guess = predict(x), task.guess(y, label_counts)
        gate = {"rows_by_expert": count(prediction["expert"], experts)} if experts else {}
        if "shared_weight" in prediction:
            gate["shared_weight"] = tf.reduce_sum(prediction["shared_weight"])
        return {"model": task.measure(y, prediction), "trivial": task.measure(y, guess)}, gate

    return sum_over_batches(measure, rows, task.rows_at_once)


def _client_scores(task: Task, states: dict[str, MetricState], gate: MetricState) -> Any:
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
    counts = {"examples": sums["examples"]}
    if (actual := states["model"].get("actual")) is not None:
        # Of many classes, one that the client lacks is in none of its scores.
        held = actual if task.outputs == 2 else tf.where(actual > 0, actual, actual.dtype.max)
        counts["rarest_class"] = tf.reduce_min(held)
    return {**own, **gate, "counts": counts}, {**sums, **by_output}


def _map_and_sum(measure: tff.Computation) -> tff.Computation:
    model, *of_clients = measure.type_signature.parameter

    # TFF takes no *args, so all arguments come as one structure.
    @tff.federated_computation(tff.StructType([at_server(model), *map(at_clients, of_clients)]))
    def evaluate(arguments: Any) -> Any:
        model, *clients = arguments
        own, sums = tff.federated_map(measure, (tff.federated_broadcast(model), *clients))
        return own, tff.federated_sum(sums)

    return evaluate
