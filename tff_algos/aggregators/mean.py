"""The plainest aggregators: the weighted mean, and the stack of all clients' values."""

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested, take
from tff_algos.core.types import when

WeightedFactory: TypeAlias = tff.aggregators.WeightedAggregationFactory


class PlainMeanFactory(tff.aggregators.WeightedAggregationFactory):
    """Computes what `MeanFactory(no_nan_division=True)` does, without running a graph for each
    client just to multiply. With small clients, that graph takes a tenth of a round."""

    def create(
        self, value_type: tff.Type, weight_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        @tff.tensorflow.computation(value_type, weight_type)
        def or_zeros(mean: Nested, total: tf.Tensor) -> Nested:
            return when(tf.not_equal(total, 0), mean, tf.nest.map_structure(tf.zeros_like, mean))

        def mean(value: tff.Value, weight: tff.Value) -> tff.Value:
            totals = tff.federated_mean(value, weight), tff.federated_sum(weight)
            return tff.federated_map(or_zeros, totals)

        return stateless(mean, value_type, weight_type)


class StackFactory(tff.aggregators.WeightedAggregationFactory):
    """Joins the clients' rows. Values are [rows, ...], and rows of weight 0 are left out."""

    def create(
        self, value_type: tff.Type, weight_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        specs = tf.nest.map_structure(
            lambda spec: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype),
            tff.types.type_to_tf_tensor_specs(value_type),
        )

        def join(left: Nested, right: Nested) -> Nested:
            return tf.nest.map_structure(lambda *pair: tf.concat(pair, 0), left, right)

        @tff.tensorflow.computation(specs, (value_type, weight_type))
        def accumulate(rows: Nested, client: Nested) -> Nested:
            values, weights = client
            return join(rows, take(values, tf.where(weights > 0)[:, 0]))

        nothing = tff.tensorflow.computation(lambda: no_rows(specs))
        merge = tff.tensorflow.computation(join, specs, specs)
        as_it_is = tff.federated_computation(lambda rows: rows, merge.type_signature.result)

        def stack(value: tff.Value, weight: tff.Value) -> tff.Value:
            clients = tff.federated_zip((value, weight))
            return tff.federated_aggregate(clients, nothing(), accumulate, merge, as_it_is)

        return stateless(stack, value_type, weight_type)


def no_rows(specs: Nested) -> Nested:
    """Returns empty tensors typed [?, ...], since a reduction's zero must have its total's type."""

    def empty(spec: tf.TensorSpec) -> tf.Tensor:
        zeros = tf.zeros([0, *spec.shape[1:]], spec.dtype)
        return tf.compat.v1.placeholder_with_default(zeros, spec.shape)

    return tf.nest.map_structure(empty, specs)


def stateless(
    aggregate: Callable[[tff.Value, tff.Value], tff.Value], *client_types: tff.Type
) -> tff.templates.AggregationProcess:
    """Wraps `aggregate(value, weight)` in a process that has no state and no measurements."""

    @tff.federated_computation
    def initialize() -> tff.Value:
        return tff.federated_value((), tff.SERVER)

    placed = (tff.FederatedType(member, tff.CLIENTS) for member in client_types)

    @tff.federated_computation(initialize.type_signature.result, *placed)
    def next_fn(
        state: tff.Value, value: tff.Value, weight: tff.Value
    ) -> tff.templates.MeasuredProcessOutput:
        nothing = tff.federated_value((), tff.SERVER)
        return tff.templates.MeasuredProcessOutput(state, aggregate(value, weight), nothing)

    return tff.templates.AggregationProcess(initialize, next_fn)
