"""The two queries that fit `--adapt`. The server gets only sums over clients from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.adaptation import profiles, statistics
from keras_models.adaptation.calibration import ADAPT_TEMPERATURES, Losses, losses_by_temperature
from keras_models.adaptation.profiles import Adaptation, Rows, Strengths
from keras_models.adaptation.statistics import Sums
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters
from tff_algos import runtime
from tff_algos.core.tracing import reusable
from tff_algos.rounds.query import build_query
from tff_algos.rounds.uploads import Sum

Labelled = tuple[tf.Tensor, tf.Tensor]
_MAX_ROWS = 2000  # of one client; more would cost time and change little


class Trials(NamedTuple):
    """Tells clients which strengths to try, and with what statistics."""

    sums: Sums  # of the training clients, projected on `basis`
    basis: tf.Tensor
    leave_out: tf.Tensor  # 1 if the client is among those, and must first subtract its own sums
    strengths: tf.Tensor  # [trials, fields of Strengths]
    stand_in: tf.Tensor  # bool[trials]: whether `_stand_in_logits` replace the model's


class TrialSums(NamedTuple):
    """Holds the float64 results of one client or, added up, of many."""

    clients: tf.Tensor
    scores: tf.Tensor  # [max_trials], padded with zeros
    score_products: tf.Tensor  # [max_trials, max_trials], for the variance of a gain
    losses: Losses  # of the last trial


@runtime.registered
def build_statistics(predictor: Adapted, secure_sum: bool) -> tff.Computation:
    """Builds `(Parameters@SERVER, {<x, y>}@CLIENTS -> <sums=Sums@SERVER>)`."""

    def measure(parameters: Parameters, rows: Labelled) -> Sums:
        x, y = _sample(*rows)
        _, features = predictor.logits_and_features(parameters, x)
        return statistics.client_sums(features, y, predictor.network.classes)

    return _summed(measure, predictor.parameter_spec, predictor.rows_spec, secure_sum)


@runtime.registered
def build_trials(
    predictor: Adapted, metric: str, max_trials: int, secure_sum: bool
) -> tff.Computation:
    """Builds `(<Parameters, Trials>@SERVER, {<x, y>}@CLIENTS -> <sums=TrialSums@SERVER>)`.

    A client adapts without its labels, and then scores the result by `metric`.
    """
    task, classes = predictor.task, predictor.network.classes
    width, components = predictor.unfitted.variation.projection.shape
    spec = Trials(
        sums=Sums.spec(classes, components),
        basis=tf.TensorSpec([width, components], tf.float64),
        leave_out=tf.TensorSpec([], tf.float64),
        strengths=tf.TensorSpec([None, len(Strengths._fields)]),
        stand_in=tf.TensorSpec([None], tf.bool),
    )

    def measure(sent: tuple[Parameters, Trials], rows: Labelled) -> TrialSums:
        (parameters, trials), (x, y) = sent, _sample(*rows)
        logits, features = predictor.logits_and_features(parameters, x)
        terms = statistics.client_sums(tf.cast(features, tf.float64) @ trials.basis, y, classes)
        pairs = zip(trials.sums, terms, strict=True)
        others = Sums._make(total - trials.leave_out * term for total, term in pairs)
        variation = statistics.estimate_variation(others, trials.basis)
        seen = Rows(logits, variation.coordinates(features), parameters.fixed["label_mix"])
        stand_in = _stand_in_logits(variation, seen)

        def attempt(trial: tf.Tensor, scores: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
            strengths = Strengths._make(tf.unstack(trials.strengths[trial]))
            shown = seen._replace(logits=tf.where(trials.stand_in[trial], stand_in, logits))
            profile = profiles.estimate_profile(Adaptation(variation, strengths), shown)
            adapted = profiles.adapted_logits(strengths, shown, profile)
            score = task.scores(task.measure(y, task.predict(adapted)))[metric]
            return trial + 1, tf.tensor_scatter_nd_update(scores, [[trial]], [score]), adapted

        start = (0, tf.zeros([max_trials], tf.float64), logits)
        _, scores, last = tf.while_loop(
            lambda trial, *_: trial < tf.size(trials.stand_in),
            attempt,
            start,
            parallel_iterations=1,
        )
        scores = tf.where(tf.math.is_nan(scores), tf.zeros_like(scores), scores)  # one class's AUC
        losses = losses_by_temperature(last, y, ADAPT_TEMPERATURES)
        return TrialSums(tf.ones([], tf.float64), scores, scores[:, None] * scores, losses)

    return _summed(measure, (predictor.parameter_spec, spec), predictor.rows_spec, secure_sum)


def _stand_in_logits(variation: statistics.ClientVariation, rows: Rows) -> tf.Tensor:
    """Classifies by the other clients' class means (linear discriminant analysis).

    A model makes few errors on a client that it trained on, which hides what adapting would gain
    on a new one. This classifier has not seen the client, so it errs as on a new one.
    """
    weights = variation.class_means / (1 + variation.shift_variance)
    bias = tf.math.log(rows.population_mix) - tf.reduce_sum(weights * variation.class_means, 1) / 2
    return tf.matmul(rows.coordinates, weights, transpose_b=True) + bias


def _sample(x: tf.Tensor, y: tf.Tensor) -> Labelled:
    """Picks the same rows on every call, so that a client can subtract what it once added."""
    order = tf.argsort(tf.random.stateless_uniform(tf.shape(y), [0, 0]), stable=True)
    return tf.gather(x, order[:_MAX_ROWS]), tf.gather(y, order[:_MAX_ROWS])


def _summed(
    measure: Callable[..., Any], server_spec: Any, rows_spec: Any, secure_sum: bool
) -> tff.Computation:
    @reusable((), server_spec, rows_spec)
    def step(_: tuple[()], sent: Any, rows: Labelled) -> dict[str, Any]:
        return {"sums": tf.function(measure, autograph=False)(sent, rows)}

    return build_query(step, {"sums": Sum()}, secure_sum=secure_sum)
