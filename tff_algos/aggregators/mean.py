"""The weighted mean, the stack of all clients' values, and the parts that aggregators share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested, batch_specs, take
from tff_algos.core.types import at_clients, at_server, when

AggregationProcess: TypeAlias = tff.templates.AggregationProcess
WeightedFactory: TypeAlias = tff.aggregators.WeightedAggregationFactory


class PlainMeanFactory(WeightedFactory):
    """Computes what `MeanFactory(no_nan_division=True)` does, without running a graph for each
    client just to multiply. With small clients, that graph takes a tenth of a round."""

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> AggregationProcess:
        @tff.tensorflow.computation(value_type, weight_type)
        def or_zeros(mean: Nested, total: tf.Tensor) -> Nested:
            return when(tf.not_equal(total, 0), mean, tf.nest.map_structure(tf.zeros_like, mean))

        def mean(value: tff.Value, weight: tff.Value) -> tff.Value:
            totals = tff.federated_mean(value, weight), tff.federated_sum(weight)
            return tff.federated_map(or_zeros, totals)

        return _stateless(mean, value_type, weight_type)


class StackFactory(WeightedFactory):
    """Joins the clients' rows. Values are [rows, ...], and rows of weight 0 are left out."""

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> AggregationProcess:
        def as_rows(values: Nested, weights: tf.Tensor) -> Nested:
            return take((weights, values), tf.where(weights > 0)[:, 0])

        return collecting_rows(as_rows, lambda rows: rows[1], value_type, weight_type)


def collecting_rows(
    as_rows: Callable[[Any, tf.Tensor], Nested],
    report: Callable[[Any], Nested],
    *client_types: tff.Type,
    compact: Callable[[Any], Nested] = lambda rows: rows,
) -> AggregationProcess:
    """Builds a process that concatenates `as_rows(value, weight)` over the clients, and returns
    `report(rows)`. `compact` may shorten the rows after each concatenation.

    The server runs `as_rows`, so that no client can send more rows than its share.
    """
    rows_type = tff.tensorflow.computation(as_rows, *client_types).type_signature.result
    specs = batch_specs(tff.types.type_to_tf_tensor_specs(rows_type))

    def join(left: Nested, right: Nested) -> Nested:
        return compact(tf.nest.map_structure(lambda *pair: tf.concat(pair, 0), left, right))

    @tff.tensorflow.computation(specs, client_types)
    def accumulate(rows: Nested, client: Nested) -> Nested:
        new = as_rows(*client)
        return when(tf.equal(tf.size(rows[0]), 0), new, lambda: join(rows, new))

    nothing = tff.tensorflow.computation(lambda: no_rows(specs))
    merge = tff.tensorflow.computation(join, specs, specs)
    finish = tff.tensorflow.computation(report, specs)

    def aggregate(value: tff.Value, weight: tff.Value) -> tff.Value:
        clients = tff.federated_zip((value, weight))
        return tff.federated_aggregate(clients, nothing(), accumulate, merge, finish)

    return _stateless(aggregate, *client_types)


def no_rows(specs: Nested) -> Nested:
    """Returns empty tensors typed [?, ...], since a reduction's zero must have its total's type."""

    def empty(spec: tf.TensorSpec) -> tf.Tensor:
        zeros = tf.zeros([0, *spec.shape[1:]], spec.dtype)
        return tf.compat.v1.placeholder_with_default(zeros, spec.shape)

    return tf.nest.map_structure(empty, specs)


def _stateless(aggregate: Callable[..., tff.Value], *client_types: tff.Type) -> AggregationProcess:
    """Wraps `aggregate(value, weight)` in a process that has no state and no measurements."""
    nothing = tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))

    @tff.federated_computation(at_server(()), *map(at_clients, client_types))
    def next_fn(state: tff.Value, value: tff.Value, weight: tff.Value) -> Any:
        return tff.templates.MeasuredProcessOutput(state, aggregate(value, weight), nothing())

    return AggregationProcess(nothing, next_fn)
