"""The plain weighted mean."""

from collections.abc import Callable

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested
from tff_algos.core.types import when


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
            found = tff.federated_mean(value, weight), tff.federated_sum(weight)
            return tff.federated_map(or_zeros, found)

        return stateless(mean, value_type, weight_type)


def stateless(
    aggregate: Callable[[tff.Value, tff.Value], tff.Value], *client_types: tff.Type
) -> tff.templates.AggregationProcess:
    """Wraps `aggregate(value, weight)` in a process that has no state and no measurements."""

    @tff.federated_computation
    def initialize() -> tff.Value:
        return tff.federated_value((), tff.SERVER)

    placed = (tff.FederatedType(one, tff.CLIENTS) for one in client_types)

    @tff.federated_computation(initialize.type_signature.result, *placed)
    def next_fn(
        state: tff.Value, value: tff.Value, weight: tff.Value
    ) -> tff.templates.MeasuredProcessOutput:
        nothing = tff.federated_value((), tff.SERVER)
        return tff.templates.MeasuredProcessOutput(state, aggregate(value, weight), nothing)

    return tff.templates.AggregationProcess(initialize, next_fn)
