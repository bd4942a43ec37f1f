"""What a client computes in an evaluation: it predicts without its labels, then measures.

Both functions score the `model` and, on the same rows, the task's `trivial` predictor, which knows
the training population's `label_counts`.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_models.adaptation.calibration import calibration_sums
from keras_models.core.network import sum_over_batches
from keras_models.predictors.base import Parameters, Predictor
from keras_models.tasks.base import RANKED, MetricState, Prediction, Task, count

Rows = tuple[tf.Tensor, tf.Tensor]
Predict = Callable[[tf.Tensor], Prediction]
JACKKNIFE_GROUPS = 20


def measure_rows(
    predictor: Predictor, label_counts: tf.Tensor, parameters: Parameters, rows: Rows
) -> dict[str, Any]:
    """Predicts each row alone, for scores over the rows of many clients.

    Returns:
        The metric states of `model` and `trivial`, in three parts. `ranked` has an entry for each
        row. `binned` has the sums by bins of probability, where a bin may hold a single row.
        `states` has the other sums.
    """
    predict = functools.partial(predictor.each_row, parameters)
    states, _ = _measure(predictor, predict, rows, label_counts)
    ranked = {who: state.pop(RANKED, tf.zeros([0])) for who, state in states.items()}
    binned = {
        who: {name: state.pop(name) for name in predictor.task.row_level if name in state}
        for who, state in states.items()
    }
    return {"ranked": ranked, "binned": binned, "states": states}


def score_client(
    predictor: Predictor,
    label_counts: tf.Tensor,
    parameters: Parameters,
    rows: Rows,
    detailed: bool = False,
    with_states: bool = False,
) -> dict[str, Any]:
    """Predicts the rows together, and scores them as one client's.

    Returns:
        The client's `scores`, and the `sums` to add up over clients. If `detailed`, the scores have
        their standard `errors`, and for classes there are also the sums for `calibration`.
        `with_states` adds the metric `states`.
    """
    (x, y), task = rows, predictor.task
    prediction = {} if predictor.rows_at_once else predictor.zero_shot(parameters, x)
    predict = (
        (lambda _: prediction) if prediction else predictor.zero_shot_in_batches(parameters, x)
    )
    states, gate = _measure(predictor, predict, rows, label_counts)
    result = _summarize(task, states, gate)

    def scores_without(mask: tf.Tensor) -> dict[str, tf.Tensor]:
        if prediction:
            kept = {name: values[~mask] for name, values in prediction.items()}
            return task.scores(predictor.measure(y[~mask], kept))
        left_out, _ = _measure(predictor, predict, (x[mask], y[mask]), label_counts)
        return task.scores(tf.nest.map_structure(tf.subtract, states["model"], left_out["model"]))

    if detailed:
        result["scores"]["errors"] = _standard_errors(scores_without, tf.shape(y)[0])
        if task.has_classes:
            result["calibration"] = calibration_sums(y, prediction)
    return {**result, "states": states} if with_states else result


def score_prediction(
    predictor: Predictor, label_counts: tf.Tensor, prediction: Prediction, y: tf.Tensor
) -> dict[str, Any]:
    """Returns what `score_client` does, for a prediction that has been made already."""
    states, gate = _measure(predictor, lambda _: prediction, (y, y), label_counts)
    return _summarize(predictor.task, states, gate)


def _measure(
    predictor: Predictor, predict: Predict, rows: Rows, label_counts: tf.Tensor
) -> tuple[dict[str, MetricState], MetricState]:
    """Returns the metric states, and the sums of what a gate did."""
    task = predictor.task

    def measure(x: tf.Tensor, y: tf.Tensor) -> tuple[dict[str, MetricState], MetricState]:
        prediction, gate = predict(x), {}
        if predictor.experts:
            gate["rows_by_expert"] = count(prediction["expert"], predictor.experts)
        if "shared_weight" in prediction:
            gate["shared_weight"] = tf.reduce_sum(prediction["shared_weight"])
        trivial = task.measure(y, task.guess(y, label_counts))
        return {"model": predictor.measure(y, prediction), "trivial": trivial}, gate

    return sum_over_batches(measure, rows, predictor.rows_at_once)


def _summarize(task: Task, states: dict[str, MetricState], gate: MetricState) -> dict[str, Any]:
    """Splits a client's results into its scalar `scores`, and the `sums` over clients.

    A score by class is summed, beside whether it is defined, so that nothing grows with clients
    times classes.
    """
    score = tf.function(task.scores, autograph=False)  # traced once for both
    scores = {who: score(state) for who, state in states.items()}
    scalars = {who: _scalars(values) for who, values in scores.items()}
    sums = {name: as_term(values) for name, values in scores["model"].items() if values.shape.rank}
    state = states["model"]
    sums |= {name: state[name] for name in ("examples", "confusion") if name in state}
    counts = {"examples": state["examples"]}
    if (actual := state.get("actual")) is not None:
        # With more than two classes, a class that the client lacks affects none of its scores.
        held = actual if task.outputs == 2 else tf.where(actual > 0, actual, actual.dtype.max)
        counts["rarest_class"] = tf.reduce_min(held)
    if "shared_weight" in gate:
        gate["shared_weight"] /= tf.cast(state["examples"], tf.float32)
    return {"scores": {**scalars, **gate, "counts": counts}, "sums": sums}


def as_term(scores: tf.Tensor) -> tf.Tensor:
    """Returns a client's term in a mean: the scores, and 1 for each that is defined."""
    return tf.where(tf.math.is_nan(scores), tf.zeros_like(scores), [scores, scores**0])


def _scalars(scores: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {name: score for name, score in scores.items() if not score.shape.rank}


def _standard_errors(
    scores_without: Callable[[tf.Tensor], dict[str, tf.Tensor]], rows: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Estimates the error of each scalar score by the delete-a-group jackknife, so that no row's
    score has to leave the client. `scores_without` takes a mask of the rows to leave out."""
    groups = tf.minimum(rows, JACKKNIFE_GROUPS)
    group_of_row = tf.argsort(tf.random.stateless_uniform([rows], (0, 0))) % groups
    names: list[str] = []

    def replicate(group: tf.Tensor) -> tf.Tensor:
        scores = _scalars(scores_without(tf.equal(group_of_row, group)))
        names[:] = scores
        return tf.stack([*scores.values()])

    replicates = tf.map_fn(replicate, tf.range(groups), fn_output_signature=tf.float64)
    errors = tf.sqrt(tf.cast(groups - 1, tf.float64) * tf.math.reduce_variance(replicates, axis=0))
    return dict(zip(names, tf.unstack(errors, len(names)), strict=True))
