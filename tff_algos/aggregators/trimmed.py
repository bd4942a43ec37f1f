"""The trimmed mean and the median, entry by entry (Yin et al. 2018, arXiv:1803.01498)."""

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Nested, flatten, unflatten
from tff_algos.aggregators.mean import AggregationProcess, WeightedFactory, collecting_rows
from tff_algos.aggregators.top_k import ExpertUpdates, checked_keys


class TrimmedMeanFactory(WeightedFactory):
    """Averages each entry over the clients, leaving out the `share` lowest and the `share` highest
    values, rounded down to whole clients. A `share` of 0.5 gives the median.

    A client could lie about its weight, so all positive weights count the same. The server holds
    every value at once. Given `experts`, the values are `ExpertUpdates`, and each expert is
    combined over the clients that held it, as by `TopKMeanFactory`. A client may name each
    expert only once.
    """

    def __init__(self, share: float, *, experts: int | None = None) -> None:
        self._share, self._experts = share, experts

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> AggregationProcess:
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

        def combine(collected: tuple[tf.Tensor, tf.Tensor]) -> Nested:
            keys, rows = collected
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

        return collecting_rows(as_rows, combine, value_type, weight_type)

    def _trimmed_mean(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns the trimmed mean of each column, or zeros if there are no rows."""
        count = tf.shape(rows)[0]
        cut = tf.cast(self._share * tf.cast(count, tf.float64) + 1e-9, tf.int32)
        cut = tf.minimum(cut, tf.maximum(count - 1, 0) // 2)
        kept = tf.math.top_k(tf.transpose(rows), count - cut).values[:, cut:]
        return tf.math.divide_no_nan(tf.reduce_sum(kept, 1), tf.cast(count - 2 * cut, tf.float32))
