"""How DDOME's server averages the gate and each expert, with and without privacy."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, Weights
from keras_models.experts.routing import by_expert
from tff_algos.aggregators.factory import Aggregation
from tff_algos.aggregators.top_k import ExpertUpdates, SumFactory, TopKMeanFactory, sum_by_key
from tff_algos.client.postprocess import clipped

_MARKS_SHARE = 0.1  # of the squared clip


class DdomeAggregator:
    def __init__(
        self,
        aggregation: Aggregation,
        sum_factory: SumFactory | None,
        shared_spec: Update,
        experts_spec: Weights,
        top_k: int,
    ) -> None:
        self._aggregation = aggregation
        # Whether a client uploads all M experts, as it must for any sum but our own sparse one.
        self.wide = bool(
            sum_factory or aggregation.hides_clients or aggregation.options.compress_bits
        )
        experts = experts_spec.trainable[0].shape[0]
        rows = tf.nest.map_structure(
            lambda spec: tf.TensorSpec([top_k, *spec.shape[1:]]), Update(*experts_spec[:2])
        )
        updates_spec = ExpertUpdates(tf.TensorSpec([top_k], tf.int32), rows)
        if aggregation.private:
            whole = _build_private_mean(aggregation, experts, shared_spec, updates_spec)
            self.processes = {"whole": whole}
            return
        for_gate, for_experts = aggregation.mean(), aggregation.expert_mean(experts)
        if sum_factory:
            for_gate = tff.aggregators.MeanFactory(sum_factory, no_nan_division=True)
            for_experts = TopKMeanFactory(experts, sum_factory)
        as_type, weight_type = tff.types.tensorflow_to_type, tff.TensorType(np.float32)
        self.processes = {
            "gate": for_gate.create(as_type(shared_spec), weight_type),
            "experts": for_experts.create(as_type(updates_spec), weight_type),
        }

    def next(self, state: Any, sent: Any, load: Any) -> tuple[Any, Any, Any, Any]:
        """From clients' `<shared, ExpertUpdates, examples>` and one-hot loads, inside a federated
        computation: the new state, the gate's mean, the experts' means and the total load."""
        if self._aggregation.private:
            output = self.processes["whole"].next(state["whole"], sent)
            return tff.federated_zip({"whole": output.state}), *output.result
        shared, held, examples = sent
        gate = self.processes["gate"].next(state["gate"], shared, examples)
        experts = self.processes["experts"].next(state["experts"], held, examples)
        state = tff.federated_zip({"gate": gate.state, "experts": experts.state})
        return state, gate.result, experts.result, self._aggregation.sum(load)


def _build_private_mean(
    aggregation: Aggregation, experts: int, shared_spec: Any, updates_spec: ExpertUpdates
) -> tff.templates.AggregationProcess:
    """One noisy sum of all that a client gives: its update of the gate, its updates of all M
    experts (zeros for those it did not hold), and a mark for each that it held.

    `next: (S@SERVER, {<shared, ExpertUpdates, weight>}@CLIENTS ->
    <state=S, result=<shared, ExpertUpdates, holders[M]>, measurements>@SERVER)`"""
    clip, top_k = aggregation.options.update_clip, updates_spec.keys.shape[0]
    assert clip
    mark = clip * math.sqrt(_MARKS_SHARE / top_k)

    @tff.tensorflow.computation(shared_spec, updates_spec, tf.float32)
    def widen(shared: Any, held: ExpertUpdates, weight: tf.Tensor) -> Any:
        # Clipped apart from the marks, or a long update would shrink its own count.
        shared, rows = clipped((shared, held.values), clip * math.sqrt(1 - _MARKS_SHARE))
        marks = tf.fill([top_k], mark * tf.sign(weight))
        return shared, *sum_by_key((rows, marks), held.keys, experts)

    noisy = aggregation.noisy_mean().create(widen.type_signature.result)

    @tff.tensorflow.computation
    def divide(shared: Any, rows: Any, marks: tf.Tensor) -> Any:
        shares = marks / mark
        # An expert in little demand counts as an average one, or its noise would be magnified.
        divisors = tf.maximum(shares, top_k / experts)
        means = tf.nest.map_structure(lambda own: own / by_expert(divisors, own), rows)
        holders = tf.cast(tf.round(tf.maximum(shares, 0.0) * aggregation.cohort), tf.int32)
        return shared, ExpertUpdates(tf.range(experts), means), holders

    @tff.federated_computation(
        noisy.state_type, tff.FederatedType(widen.type_signature.parameter, tff.CLIENTS)
    )
    def next_fn(state: Any, value: Any) -> Any:
        output = noisy.next(state, tff.federated_map(widen, value))
        return tff.templates.MeasuredProcessOutput(
            output.state, tff.federated_map(divide, output.result), output.measurements
        )

    return tff.templates.AggregationProcess(noisy.initialize, next_fn)
