"""Counts clients by expert, where a real site has several clients and one of them may be a person.

In a plain sum, the count of an expert that one such client chose would leave the site. A site
releases an upload with keys only for the keys that enough people are behind.
"""

import dataclasses
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_algos.aggregators.factory import Aggregation
from tff_algos.aggregators.mean import AggregationProcess, WeightedFactory
from tff_algos.aggregators.top_k import ExpertUpdates, sum_by_key
from tff_algos.core.types import at_clients
from tff_algos.rounds.uploads import MeanByKey


@dataclasses.dataclass(frozen=True, kw_only=True)
class CountByKey(MeanByKey):
    """A client gives `marks(keys)`. The server gets each key's number of clients or examples."""

    is_statistic: bool = True

    def aggregator(self, aggregation: Aggregation) -> WeightedFactory:
        return _WeightSumFactory(self.keys)


def marks(keys: tf.Tensor) -> ExpertUpdates:
    return ExpertUpdates(keys, tf.ones_like(keys))


@dataclasses.dataclass(frozen=True)
class _WeightSumFactory(tff.aggregators.WeightedAggregationFactory):
    keys: int

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> AggregationProcess:
        @tff.tensorflow.computation(value_type, weight_type)
        def scatter(marked: ExpertUpdates, weight: tf.Tensor) -> tf.Tensor:
            counts = tf.fill(tf.shape(marked.keys), tf.cast(tf.round(weight), tf.int32))
            return sum_by_key(counts, marked.keys, self.keys)

        initialize = tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))
        state_type = initialize.type_signature.result

        @tff.federated_computation(state_type, at_clients(value_type), at_clients(weight_type))
        def next_fn(state: Any, marked: Any, weight: Any) -> Any:
            total = tff.federated_sum(tff.federated_map(scatter, (marked, weight)))
            return tff.templates.MeasuredProcessOutput(state, total, state)

        return AggregationProcess(initialize, next_fn)
