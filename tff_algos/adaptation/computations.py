"""The two federated computations that fit `--adapt`. Only sums over clients reach the server."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.adaptation import profiles, statistics
from keras_models.adaptation.profiles import Adaptation, Rows, Strengths
from keras_models.adaptation.statistics import Sums
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters
from tff_algos.adaptation.calibration import Losses, losses_by_temperature
from tff_algos.core.tracing import reusable
from tff_algos.core.types import at_clients, at_server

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
    """The float64 results of one client or, added up, of many."""

    clients: tf.Tensor
    scores: tf.Tensor  # [most_trials], padded with zeros
    score_products: tf.Tensor  # [most_trials, most_trials], for the variance of a gain
    losses: Losses  # of the last trial


def build_statistics(predictor: Adapted) -> tff.Computation:
    """`(Parameters@SERVER, {<x, y>}@CLIENTS -> Sums@SERVER)`"""

    def measure(parameters: Parameters, rows: Labelled) -> Sums:
        x, y = _sample(*rows)
        _, features = predictor.logits_and_features(parameters, x)
        return statistics.client_sums(features, y, predictor.network.classes)

    return _summed(measure, [predictor.parameter_spec], predictor.network.rows_spec)


def build_trials(predictor: Adapted, metric: str, most_trials: int) -> tff.Computation:
    """`(Parameters@SERVER, Trials@SERVER, {<x, y>}@CLIENTS -> TrialSums@SERVER)`

    A client adapts without its labels, and then scores the result by `metric`.
    """
    task, classes = predictor.network.task, predictor.network.classes
    width, components = predictor.none.variation.projection.shape
    spec = Trials(
        sums=Sums.spec(classes, components),
        basis=tf.TensorSpec([width, components], tf.float64),
        leave_out=tf.TensorSpec([], tf.float64),
        strengths=tf.TensorSpec([None, len(Strengths._fields)]),
        stand_in=tf.TensorSpec([None], tf.bool),
    )

    def measure(parameters: Parameters, trials: Trials, rows: Labelled) -> TrialSums:
        x, y = _sample(*rows)
        logits, features = predictor.logits_and_features(parameters, x)
        own = statistics.client_sums(tf.cast(features, tf.float64) @ trials.basis, y, classes)
        others = Sums._make(a - trials.leave_out * b for a, b in zip(trials.sums, own, strict=True))
        variation = statistics.estimate_variation(others, trials.basis)
        seen = Rows(logits, variation.coordinates(features), parameters.fixed["label_mix"])
        stand_in = _stand_in_logits(variation, seen)

        def attempt(at: tf.Tensor, scores: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
            strengths = Strengths._make(tf.unstack(trials.strengths[at]))
            shown = seen._replace(logits=tf.where(trials.stand_in[at], stand_in, logits))
            profile = profiles.estimate_profile(Adaptation(variation, strengths), shown)
            adapted = profiles.adapted_logits(strengths, shown, profile)
            score = task.scores(task.measure(y, task.predict(adapted)))[metric]
            return at + 1, tf.tensor_scatter_nd_update(scores, [[at]], [score]), adapted

        start = (0, tf.zeros([most_trials], tf.float64), logits)
        _, scores, last = tf.while_loop(
            lambda at, *_: at < tf.size(trials.stand_in), attempt, start, parallel_iterations=1
        )
        scores = tf.where(tf.math.is_nan(scores), tf.zeros_like(scores), scores)  # one class's AUC
        losses = losses_by_temperature(last, y)
        return TrialSums(tf.ones([], tf.float64), scores, scores[:, None] * scores, losses)

    return _summed(measure, [predictor.parameter_spec, spec], predictor.network.rows_spec)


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
    measure: Callable[..., Any], server_specs: list[Any], rows_spec: Any
) -> tff.Computation:
    """Broadcasts the server's values, runs `measure` on them and each client's rows, and sums."""

    @reusable((), tuple(server_specs), rows_spec)
    def at_client(_: tuple[()], given: Any, rows: Labelled) -> Any:
        return tf.function(measure, autograph=False)(*given, rows)

    # TFF takes no *args, so all arguments come as one structure.
    @tff.federated_computation(
        tff.StructType([*map(at_server, server_specs), at_clients(rows_spec)])
    )
    def summed(arguments: Any) -> Any:
        *given, clients = arguments
        shared = tff.federated_broadcast(tff.federated_zip(tuple(given)))
        return tff.federated_sum(tff.federated_map(at_client, (shared, clients)))

    return summed
