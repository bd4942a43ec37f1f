"""The top-k aggregator: each of M experts is averaged over the clients that held it."""

from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested
from keras_models.experts.routing import by_expert
from tff_algos.aggregators.mean import AggregationProcess, WeightedFactory, collecting_rows
from tff_algos.core.types import at_clients, checked

SumFactory: TypeAlias = tff.aggregators.UnweightedAggregationFactory
PADDING = -1


class ExpertUpdates(NamedTuple):
    keys: tf.Tensor  # int32[k]: which experts. A negative key marks padding, which is ignored.
    values: Nested  # any structure of float32[k, ...]


class _KeyedSums(NamedTuple):
    keys: tf.Tensor
    values: Nested
    weights: tf.Tensor


class TopKMeanFactory(WeightedFactory):
    """Averages each expert over the clients that hold it.

    For expert m, the result is `sum_i(w_i * value_i[m]) / sum_i(w_i)` over those clients i. Each
    client gives `ExpertUpdates` with distinct keys, and a float32 weight. A block of clients gives
    a weight for each row instead, and may repeat a key. The result is `ExpertUpdates` in key
    order, with a row for each expert whose total weight is positive.

    By default a client sends its K rows and its keys, and the server's work does not grow with M.
    With a sum factory (for clipping, differential privacy or secure sum) each client first
    scatters its rows to M, which hides its choice and costs M rows of traffic.

    Args:
        experts: The number of experts, M.
        value_sum_factory: Sums the clients' weighted rows.
        weight_sum_factory: Sums the clients' weights for each expert.
    """

    def __init__(
        self,
        experts: int,
        value_sum_factory: SumFactory | None = None,
        weight_sum_factory: SumFactory | None = None,
    ) -> None:
        self._experts = experts
        self._dense = value_sum_factory is not None or weight_sum_factory is not None
        self._value_sum = value_sum_factory or tff.aggregators.SumFactory()
        self._weight_sum = weight_sum_factory or tff.aggregators.SumFactory()

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> AggregationProcess:
        """Builds the aggregation process.

        `next: (S@SERVER, {<keys[k], values[k, ...]>}@CLIENTS, {float32}@CLIENTS ->
        <state=S@SERVER, result=<keys[?], values[?, ...]>@SERVER, measurements@SERVER>)`
        """
        if not isinstance(value_type, tff.StructType) or dir(value_type) != ["keys", "values"]:
            raise TypeError(f"The values to aggregate must be ExpertUpdates, not {value_type}.")
        if self._dense:
            return self._build_dense(value_type, weight_type)

        def as_rows(updates: ExpertUpdates, weight: tf.Tensor) -> _KeyedSums:
            rows = _weigh(updates, weight)
            is_block = weight.shape.rank > 0
            return rows if is_block else rows._replace(keys=checked_keys(rows.keys, self._experts))

        return collecting_rows(
            as_rows, lambda rows: _divide(_grouped(rows)), value_type, weight_type, compact=_grouped
        )

    def _build_dense(self, value_type: tff.Type, weight_type: tff.Type) -> AggregationProcess:
        @tff.tensorflow.computation(value_type, weight_type)
        def scatter(updates: ExpertUpdates, weight: tf.Tensor) -> Nested:
            keys, *rows = _weigh(updates, weight)
            return tuple(sum_by_key(rows, keys, self._experts))

        @tff.tensorflow.computation
        def divide(values: Nested, weights: tf.Tensor) -> ExpertUpdates:
            return _divide(_KeyedSums(tf.range(self._experts), values, weights))

        value_sum = self._value_sum.create(scatter.type_signature.result[0])
        weight_sum = self._weight_sum.create(scatter.type_signature.result[1])

        @tff.federated_computation
        def initialize() -> tff.Value:
            return tff.federated_zip((value_sum.initialize(), weight_sum.initialize()))

        state_type = initialize.type_signature.result

        @tff.federated_computation(state_type, at_clients(value_type), at_clients(weight_type))
        def next_fn(state: tff.Value, updates: tff.Value, weight: tff.Value) -> Any:
            values, weights = tff.federated_map(scatter, (updates, weight))
            values, weights = value_sum.next(state[0], values), weight_sum.next(state[1], weights)
            return tff.templates.MeasuredProcessOutput(
                tff.federated_zip((values.state, weights.state)),
                tff.federated_map(divide, (values.result, weights.result)),
                tff.federated_zip({"values": values.measurements, "weights": weights.measurements}),
            )

        return AggregationProcess(initialize, next_fn)


def stacked_rows(row_spec: Nested, count: int | None) -> ExpertUpdates:
    """Returns the spec of `count` keys and rows, or of any number."""
    values = tf.nest.map_structure(lambda spec: tf.TensorSpec([count, *spec.shape]), row_spec)
    return ExpertUpdates(tf.TensorSpec([count], tf.int32), values)


def checked_keys(keys: tf.Tensor, experts: int) -> tf.Tensor:
    """Asserts that a client's keys name distinct experts.

    A real site may send any keys, and a repeated one would give it several votes on that expert.
    """
    votes = sum_by_key(tf.ones_like(keys), tf.minimum(keys, experts), experts + 1)
    is_valid = (votes[experts] < 1) & (tf.reduce_max(votes) <= 1)
    return checked(keys, is_valid, "A client's keys must name distinct experts.")


def _weigh(updates: ExpertUpdates, weight: tf.Tensor) -> _KeyedSums:
    keys, values = updates.values() if isinstance(updates, dict) else updates
    weighted = tf.nest.map_structure(
        lambda rows: rows * (by_expert(weight, rows) if weight.shape.rank else weight), values
    )
    return _KeyedSums(keys, weighted, tf.broadcast_to(weight, tf.shape(keys)))


def sum_by_key(rows: Nested, slots: tf.Tensor, count: int | tf.Tensor) -> Nested:
    """Sums the rows into `count` slots. Rows whose slot is negative are dropped."""
    return tf.nest.map_structure(
        lambda tensor: tf.math.unsorted_segment_sum(tensor, slots, count), rows
    )


def _grouped(sums: _KeyedSums) -> _KeyedSums:
    """Returns the sums with one row for each key, in key order, and without padding."""
    keys, values, weights = sums
    held = tf.sort(tf.unique(tf.boolean_mask(keys, keys >= 0)).y)
    slots = tf.where(keys >= 0, tf.searchsorted(held, keys), PADDING)
    return _KeyedSums(held, *sum_by_key((values, weights), slots, tf.size(held)))


def _divide(sums: _KeyedSums) -> ExpertUpdates:
    held = tf.where(sums.weights > 0)[:, 0]
    weights = tf.gather(sums.weights, held)

    def mean(rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(rows, held) / by_expert(weights, rows)

    return ExpertUpdates(tf.gather(sums.keys, held), tf.nest.map_structure(mean, sums.values))
