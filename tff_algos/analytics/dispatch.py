"""Sends each client that evaluates a routed model only the K experts that it chooses."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, Weights, stack, unflatten
from keras_models.experts.bank import ExpertBank
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.routed import RoutedExperts
from tff_algos.aggregators.top_k import PADDING, sum_by_key
from tff_algos.rounds.query import select


def dispatcher_for(predictor: Predictor) -> Callable[..., tff.Value] | None:
    """Returns the `distribute` of a query, or None if each client needs the whole model."""
    routed = predictor.unadapted
    if isinstance(routed, RoutedExperts) and routed.top_k < routed.experts:
        return functools.partial(_dispatch, routed)
    return None


def _dispatch(routed: RoutedExperts, parameters: tff.Value, *clients: tff.Value) -> tff.Value:
    """Replaces the broadcast of `parameters`, given the clients' rows and perhaps their states.

    A client puts zeros in place of the experts that it was not sent. The predictor then chooses the
    same experts again, and never reads the others.
    """
    bank = routed.bank

    @tff.tensorflow.computation
    def split(parameters: Parameters) -> tuple[Parameters, list[Update]]:
        stacks = bank.stacks(parameters.model.experts)
        frozen = [weights.frozen for weights in stacks]  # which the experts share
        return _with_experts(parameters, frozen), [Update(*weights[:2]) for weights in stacks]

    @tff.tensorflow.computation
    def choose(shared: Parameters, client: Any) -> tf.Tensor:
        (x, _), *state = client
        shared = routed.for_client(shared, *state) if state else shared
        keys, _ = routed.select(shared, routed.gate_logits(shared, x))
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

    shared, stacks = tff.federated_map(split, parameters)
    shared = tff.federated_broadcast(shared)
    keys = tff.federated_map(choose, (shared, clients))
    return tff.federated_map(join, (shared, keys, select(keys, bank.experts, stacks, pick)))


def _stack(
    bank: ExpertBank, architecture: int, keys: tf.Tensor, vectors: list[tf.Tensor]
) -> Update:
    """Stacks one architecture's experts from the flat `vectors`, with zeros for all the others."""
    spec, size = bank.row_specs[architecture], bank.sizes[architecture] // 4
    # A vector of another architecture has another size, and is dropped as padding.
    experts = [unflatten(tf.pad(vector, [[0, size]])[:size], spec) for vector in vectors]
    rows = tf.where(tf.equal(bank.architecture(keys), architecture), bank.row(keys), PADDING)
    return sum_by_key(stack(experts), rows, bank.counts[architecture])


def _with_experts(parameters: Parameters, experts: Any) -> Parameters:
    return parameters._replace(model=parameters.model._replace(experts=experts))
