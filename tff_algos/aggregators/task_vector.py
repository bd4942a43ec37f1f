"""The task-vector aggregator: weighted task arithmetic, TIES and DARE."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.random import derive_seed
from keras_models.core.structures import Nested
from keras_models.merging.rules import MergeRule, content_id
from tff_algos.aggregators.mean import AggregationProcess, WeightedFactory
from tff_algos.aggregators.top_k import SumFactory
from tff_algos.core.types import at_clients


class TaskVectorFactory(WeightedFactory):
    """Computes `scale * sum_i(w_i * v_i) / sum_i(w_i)`, where v_i is client i's sparsified value.

    1. Each client drops and trims entries of its value, as `rule` says.
    2. Inner factories sum the weighted values and the weights.
    3. The server divides. When signs are elected, both sums run, for each entry, only over the
       clients that agree with the sign of the weighted sum. That takes four sums, not one.

    Aggregate only trainable weights: a trimmed or rescaled variance can be negative.

    Args:
        rule: A `MergeRule`, or the name of one: "sum" (the default), "ties" or "dare".
        seed: With the round and the value itself, it decides which entries DARE drops.
        value_sum_factory: Sums the weighted values. By default a plain sum.
        weight_sum_factory: Sums the weights. By default a plain sum.
    """

    def __init__(
        self,
        rule: MergeRule | str | None = None,
        *,
        seed: int = 0,
        value_sum_factory: SumFactory | None = None,
        weight_sum_factory: SumFactory | None = None,
    ) -> None:
        self._rule = MergeRule.named(rule) if isinstance(rule, str) else rule or MergeRule()
        self._seed = seed
        self._value_sum = value_sum_factory or tff.aggregators.SumFactory()
        self._weight_sum = weight_sum_factory or tff.aggregators.SumFactory()

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> AggregationProcess:
        """`next: (S@SERVER, {V}@CLIENTS, {float32}@CLIENTS ->
        <state=S, result=V, measurements>@SERVER)`"""
        if not tff.types.is_structure_of_floats(value_type):
            raise TypeError(f"Task vectors must be floats, not {value_type}.")
        rule = self._rule

        @tff.tensorflow.computation(value_type, weight_type, tf.int32)
        def contribute(value: Nested, weight: tf.Tensor, round_number: tf.Tensor) -> Nested:
            weight = tf.cast(weight, tf.float32)
            seed = derive_seed(self._seed, round_number, content_id(value))
            return rule.terms(rule.sparsify(value, seed), weight), weight

        value_sum = self._value_sum.create(contribute.type_signature.result[0])
        weight_sum = self._weight_sum.create(contribute.type_signature.result[1])

        @tff.federated_computation
        def initialize() -> tff.Value:
            first = tff.federated_value(np.int32(0), tff.SERVER)
            return tff.federated_zip((first, value_sum.initialize(), weight_sum.initialize()))

        state_type = initialize.type_signature.result

        @tff.federated_computation(state_type, at_clients(value_type), at_clients(weight_type))
        def next_fn(state: tff.Value, value: tff.Value, weight: tff.Value) -> Any:
            terms, weight = tff.federated_map(
                contribute, (value, weight, tff.federated_broadcast(state[0]))
            )
            sums, total = value_sum.next(state[1], terms), weight_sum.next(state[2], weight)
            combine = tff.tensorflow.computation(lambda sums, total: rule.combine(sums, total))
            following = tff.federated_map(tff.tensorflow.computation(lambda n: n + 1), state[0])
            return tff.templates.MeasuredProcessOutput(
                tff.federated_zip((following, sums.state, total.state)),
                tff.federated_map(combine, (sums.result, total.result)),
                tff.federated_zip({"values": sums.measurements, "weights": total.measurements}),
            )

        return AggregationProcess(initialize, next_fn)
