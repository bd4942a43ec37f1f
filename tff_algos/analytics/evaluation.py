"""Federated evaluation: each client predicts without its labels, then counts what was right."""

from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.personalized.parts import PersonalModels
from keras_models.predictors.base import Parameters, Prediction, Predictor
from keras_models.predictors.routed import RoutedExperts
from tff_algos.core.types import at_clients, at_server


class Tally(NamedTuple):
    """One client's counts. Every score is a function of these."""

    actual: Any  # int32[classes]: rows by true class
    predicted: Any  # int32[classes]: rows by predicted class
    correct: Any  # int32[classes]
    experts: Any  # int32[M]: rows by best expert; empty unless routed
    # With two classes, the second's probability on the rows of each, for an exact AUC.
    negatives: Any
    positives: Any
    shared_weight: Any = ()  # float32[1]: a gate's mean weight on its shared expert, or empty


def build_evaluation(predictor: Predictor, *, zero_shot: bool) -> tff.Computation:
    """`(Parameters@SERVER, {<x, y>}@CLIENTS -> <{Tally}@CLIENTS, confusion@SERVER>)`

    With `zero_shot` a client's rows are predicted together, and otherwise each alone. The pooled
    confusion matrix has a row for each true class.
    """
    classes = predictor.network.classes
    experts = predictor.experts if isinstance(predictor, RoutedExperts) else 0
    data_spec = predictor.network.rows_spec
    predict = predictor.zero_shot if zero_shot else predictor.each_row

    @tff.tensorflow.computation(predictor.parameter_spec, data_spec)
    def score(parameters: Parameters, data: Any) -> tuple[Tally, tf.Tensor]:
        x, y = data
        prediction = tf.function(predict, autograph=False)(parameters, x)
        return _tally(prediction, y, classes, experts)

    @tff.federated_computation(at_server(predictor.parameter_spec), at_clients(data_spec))
    def evaluate(parameters: Any, clients: Any) -> Any:
        tallies, confusion = tff.federated_map(
            score, (tff.federated_broadcast(parameters), clients)
        )
        return tallies, tff.federated_sum(confusion)

    return evaluate


def build_personal_evaluation(models: PersonalModels) -> tff.Computation:
    """`(server model@SERVER, {<x, y>}@CLIENTS, {client state}@CLIENTS ->
    <{Tally}@CLIENTS, confusion@SERVER>)`"""
    specs = (models.network.rows_spec, models.state_spec)

    @tff.tensorflow.computation(models.server_spec, *specs)
    def score(server_model: Any, data: Any, state: Any) -> tuple[Tally, tf.Tensor]:
        x, y = data
        prediction = models.switch(lambda own, parts: own.predict(parts, x), server_model, state)
        return _tally(prediction, y, models.network.classes, 0)

    @tff.federated_computation(at_server(models.server_spec), *map(at_clients, specs))
    def evaluate(server_model: Any, clients: Any, states: Any) -> Any:
        model = tff.federated_broadcast(server_model)
        tallies, confusion = tff.federated_map(score, (model, clients, states))
        return tallies, tff.federated_sum(confusion)

    return evaluate


def _tally(
    prediction: Prediction, y: tf.Tensor, classes: int, experts: int
) -> tuple[Tally, tf.Tensor]:
    probabilities = prediction["probabilities"]
    cells = y * classes + tf.argmax(probabilities, axis=1, output_type=tf.int32)
    confusion = tf.reshape(_count(cells, classes**2), [classes, classes])
    second, weights = probabilities[:, 1], prediction.get("shared_weight")
    tally = Tally(
        actual=tf.reduce_sum(confusion, axis=1),
        predicted=tf.reduce_sum(confusion, axis=0),
        correct=tf.linalg.diag_part(confusion),
        experts=_count(prediction.get("expert", y[:0]), experts),
        negatives=second[tf.equal(y, 0) & (classes == 2)],
        positives=second[tf.equal(y, 1) & (classes == 2)],
        shared_weight=tf.zeros([0]) if weights is None else tf.reduce_mean(weights)[None],
    )
    return tally, confusion


def _count(values: tf.Tensor, length: int) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.ones_like(values), values, length)
