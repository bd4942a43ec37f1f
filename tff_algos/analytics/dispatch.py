"""Evaluation of a routed model in which each client is sent only the K experts that it chooses."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, Weights, stack, unflatten
from keras_models.experts.bank import ExpertBank
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.routed import RoutedExperts
from tff_algos.aggregators.top_k import PADDING, sum_by_key
from tff_algos.analytics.evaluation import Rows, build_measurement
from tff_algos.core.types import at_clients, at_server
from tff_algos.runtime import rebuildable


def can_dispatch(predictor: Predictor) -> bool:
    """Says whether a client needs only some of the predictor's experts."""
    return isinstance(_unadapted(predictor), RoutedExperts) and predictor.top_k < predictor.experts


@rebuildable
def build_dispatched_evaluation(
    predictor: Predictor, label_counts: np.ndarray, *, detailed: bool = False
) -> tff.Computation:
    """Has the type and the results of `build_evaluation` with `zero_shot`.

    A client puts zeros in place of the experts that it was not sent. The predictor then chooses the
    same experts again, and never reads the others.
    """
    routed, rows_spec = _unadapted(predictor), predictor.network.rows_spec
    bank = routed.bank
    measure = build_measurement(predictor, label_counts, zero_shot=True, detailed=detailed)

    @tff.tensorflow.computation(predictor.parameter_spec)
    def split(parameters: Parameters) -> tuple[Parameters, list[Update]]:
        stacks = bank.stacks(parameters.model.experts)
        frozen = [one.frozen for one in stacks]  # which the experts share
        return _with_experts(parameters, frozen), [Update(*one[:2]) for one in stacks]

    @tff.tensorflow.computation
    def choose(shared: Parameters, rows: Rows) -> tf.Tensor:
        keys, _ = routed.select(shared, routed.gate_logits(shared, rows[0]))
        return tf.ensure_shape(keys, [routed.top_k])

    @tff.tensorflow.computation
    def pick(stacks: list[Update], key: tf.Tensor) -> tf.Tensor:
        return bank.flat(stacks, key)

    @tff.tensorflow.computation
    def join(shared: Parameters, keys: tf.Tensor, sent: tf.data.Dataset) -> Parameters:
        vectors = [sent.skip(slot).take(1).get_single_element() for slot in range(routed.top_k)]
        stacks = [
            Weights(*_stack(bank, architecture, keys, vectors), frozen)
            for architecture, frozen in enumerate(shared.model.experts)
        ]
        return _with_experts(shared, bank.joined(stacks))

    @tff.federated_computation(at_server(predictor.parameter_spec), at_clients(rows_spec))
    def evaluate(parameters: tff.Value, clients: tff.Value) -> Any:
        shared, stacks = tff.federated_map(split, parameters)
        shared = tff.federated_broadcast(shared)
        keys = tff.federated_map(choose, (shared, clients))
        last_key = tff.federated_value(np.int32(bank.experts - 1), tff.SERVER)
        sent = tff.federated_select(keys, last_key, stacks, pick)
        joined = tff.federated_map(join, (shared, keys, sent))
        own, sums = tff.federated_map(measure, (joined, clients))
        return own, tff.federated_sum(sums)

    return evaluate


def _stack(
    bank: ExpertBank, architecture: int, keys: tf.Tensor, vectors: list[tf.Tensor]
) -> Update:
    """Stacks one architecture's experts from the flat `vectors`, with zeros for all the others."""
    spec, size = bank.row_specs[architecture], bank.sizes[architecture] // 4
    # A vector of another architecture has another size, and is dropped as padding.
    each = [unflatten(tf.pad(vector, [[0, size]])[:size], spec) for vector in vectors]
    rows = tf.where(tf.equal(bank.architecture(keys), architecture), bank.row(keys), PADDING)
    return sum_by_key(stack(each), rows, bank.counts[architecture])


def _with_experts(parameters: Parameters, experts: Any) -> Parameters:
    return parameters._replace(model=parameters.model._replace(experts=experts))


def _unadapted(predictor: Predictor) -> Any:
    return predictor.base if isinstance(predictor, Adapted) else predictor
