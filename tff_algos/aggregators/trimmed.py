"""The trimmed mean and the median, entry by entry (Yin et al. 2018, arXiv:1803.01498)."""

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested, flatten, unflatten
from tff_algos.aggregators.mean import no_rows, stateless
from tff_algos.aggregators.top_k import ExpertUpdates, checked_keys


class TrimmedMeanFactory(tff.aggregators.WeightedAggregationFactory):
    """Averages each entry over the clients, leaving out the `share` lowest and the `share` highest
    values, rounded down to whole clients. A `share` of 0.5 gives the median.

    A client could lie about its weight, so all positive weights count the same. The server holds
    every value at once. Given `experts`, the values are `ExpertUpdates`, and each expert is
    combined over the clients that held it, as by `TopKMeanFactory`. A client may name each
    expert only once.
    """

    def __init__(self, share: float, *, experts: int | None = None) -> None:
        self._share, self._experts = share, experts

    def create(
        self, value_type: tff.Type, weight_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        like = tff.types.type_to_tf_tensor_specs(value_type)

        def as_rows(value: Nested, weight: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if self._experts:
                keys = checked_keys(value.keys, self._experts)
                value = ExpertUpdates(keys, value.values)
            else:
                value = ExpertUpdates(tf.zeros([1], tf.int32), flatten(value)[None])
            stacks = tf.nest.flatten(value.values)
            rows = [tf.reshape(stack, [-1, stack.shape[1:].num_elements()]) for stack in stacks]
            counted = (value.keys >= 0) & (weight > 0)
            return value.keys[counted], tf.concat(rows, axis=1)[counted]

        rows_type = tff.tensorflow.computation(as_rows, value_type, weight_type).type_signature
        specs = tuple(tff.types.type_to_tf_tensor_specs(rows_type.result))
        nothing = tff.tensorflow.computation(lambda: no_rows(specs))

        def gather(left: Nested, right: Nested) -> Nested:
            return tuple(tf.concat(pair, 0) for pair in zip(left, right, strict=True))

        # The server makes the rows, so that no client can send more of them than its share.
        @tff.tensorflow.computation(specs, (value_type, weight_type))
        def accumulate(rows: Nested, client: Nested) -> Nested:
            return gather(rows, as_rows(*client))

        @tff.tensorflow.computation(*specs)
        def combine(keys: tf.Tensor, rows: tf.Tensor) -> Nested:
            if not self._experts:
                return unflatten(self._trimmed_mean(rows), like)
            row_spec = tf.nest.map_structure(lambda s: tf.TensorSpec(s.shape[1:]), like.values)
            held = tf.sort(tf.unique(keys).y)
            values = tf.map_fn(
                lambda key: unflatten(self._trimmed_mean(rows[tf.equal(keys, key)]), row_spec),
                held,
                fn_output_signature=row_spec,
            )
            return ExpertUpdates(held, values)

        def aggregate(value: tff.Value, weight: tff.Value) -> tff.Value:
            clients = tff.federated_zip((value, weight))
            merge = tff.tensorflow.computation(gather, specs, specs)
            return tff.federated_aggregate(clients, nothing(), accumulate, merge, combine)

        return stateless(aggregate, value_type, weight_type)

    def _trimmed_mean(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns the trimmed mean of each column, or zeros if there are no rows."""
        count = tf.shape(rows)[0]
        cut = tf.cast(self._share * tf.cast(count, tf.float64) + 1e-9, tf.int32)
        cut = tf.minimum(cut, tf.maximum(count - 1, 0) // 2)
        kept = tf.math.top_k(tf.transpose(rows), count - cut).values[:, cut:]
        return tf.math.divide_no_nan(tf.reduce_sum(kept, 1), tf.cast(count - 2 * cut, tf.float32))
