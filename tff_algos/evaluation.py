"""Federated evaluation: each client predicts without its labels, then counts what was right."""

from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.inference import Parameters, Predictor, RoutedExperts
from tff_algos import rounds


class Tally(NamedTuple):
    """One client's counts. Every score is a function of these."""

    actual: Any  # int32[classes]: rows by true class
    predicted: Any  # int32[classes]: rows by predicted class
    correct: Any  # int32[classes]
    experts: Any  # int32[M]: rows by best expert; empty unless routed
    # With two classes, the second's probability on the rows of each, for an exact AUC.
    negatives: Any
    positives: Any


def build_evaluation(predictor: Predictor, *, zero_shot: bool) -> tff.Computation:
    """`(Parameters@SERVER, {<x, y>}@CLIENTS -> <{Tally}@CLIENTS, confusion@SERVER>)`

    With `zero_shot` a client's rows are predicted together, and otherwise each alone. The pooled
    confusion matrix has a row for each true class.
    """
    classes = predictor.network.classes
    experts = predictor.experts if isinstance(predictor, RoutedExperts) else 0
    data_spec = (predictor.network.input_spec, tf.TensorSpec([None], tf.int32))
    predict = predictor.zero_shot if zero_shot else predictor.each_row

    @tff.tensorflow.computation(predictor.parameter_spec, data_spec)
    def score(parameters: Parameters, data: Any) -> tuple[Tally, tf.Tensor]:
        x, y = data
        prediction = tf.function(predict, autograph=False)(parameters, x)
        probabilities = prediction["probabilities"]
        cells = y * classes + tf.argmax(probabilities, axis=1, output_type=tf.int32)
        confusion = tf.reshape(_count(cells, classes**2), [classes, classes])
        second = probabilities[:, 1]
        tally = Tally(
            actual=tf.reduce_sum(confusion, axis=1),
            predicted=tf.reduce_sum(confusion, axis=0),
            correct=tf.linalg.diag_part(confusion),
            experts=_count(prediction.get("expert", y[:0]), experts),
            negatives=second[tf.equal(y, 0) & (classes == 2)],
            positives=second[tf.equal(y, 1) & (classes == 2)],
        )
        return tally, confusion

    @tff.federated_computation(
        rounds.at_server(predictor.parameter_spec), rounds.at_clients(data_spec)
    )
    def evaluate(parameters: Any, clients: Any) -> Any:
        tallies, confusion = tff.federated_map(
            score, (tff.federated_broadcast(parameters), clients)
        )
        return tallies, tff.federated_sum(confusion)

    return evaluate


def _count(values: tf.Tensor, length: int) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.ones_like(values), values, length)
