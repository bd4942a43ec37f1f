"""The plain weighted mean."""

from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.core.types import when


class PlainMeanFactory(tff.aggregators.WeightedAggregationFactory):
    """As `MeanFactory(no_nan_division=True)`, which would run a graph for each client just to
    multiply. With small clients that takes a tenth of a round."""

    def create(
        self, value_type: tff.Type, weight_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        @tff.tensorflow.computation(value_type, weight_type)
        def or_zeros(mean: Any, total: tf.Tensor) -> Any:
            return when(tf.not_equal(total, 0), mean, tf.nest.map_structure(tf.zeros_like, mean))

        def mean(value: Any, weight: Any) -> Any:
            found = tff.federated_mean(value, weight), tff.federated_sum(weight)
            return tff.federated_map(or_zeros, found)

        return stateless(mean, value_type, weight_type)


def stateless(aggregate: Any, *client_types: tff.Type) -> tff.templates.AggregationProcess:
    """A process with neither state nor measurements, from a function of its `CLIENTS` values."""

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_value((), tff.SERVER)

    placed = (tff.FederatedType(one, tff.CLIENTS) for one in client_types)

    @tff.federated_computation(initialize.type_signature.result, *placed)
    def next_fn(state: Any, value: Any, weight: Any) -> Any:
        nothing = tff.federated_value((), tff.SERVER)
        return tff.templates.MeasuredProcessOutput(state, aggregate(value, weight), nothing)

    return tff.templates.AggregationProcess(initialize, next_fn)
