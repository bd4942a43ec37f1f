"""How DDOME's server averages the gate and each expert, with and without privacy."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update
from keras_models.experts.bank import ExpertBank
from keras_models.experts.routing import by_expert
from tff_algos.aggregators.factory import Aggregation
from tff_algos.aggregators.top_k import ExpertUpdates, SumFactory, TopKMeanFactory, sum_by_key
from tff_algos.client.postprocess import clipped
from tff_algos.methods.ddome.transport import Transport

_MARKS_SHARE = 0.1  # of the squared clip


class DdomeAggregator:
    def __init__(
        self,
        aggregation: Aggregation,
        sum_factory: SumFactory | None,
        shared_spec: Update | ExpertUpdates,
        transport: Transport,
        bank: ExpertBank,
    ) -> None:
        """A `shared_spec` with keys is averaged by group. Each architecture has its own mean."""
        self._aggregation, self._bank = aggregation, bank
        # Whether a client uploads all M experts, as it must for any sum but our own sparse one.
        self.wide = bool(
            sum_factory or aggregation.hides_clients or aggregation.options.compress_bits
        )
        specs = transport.upload_specs
        if aggregation.private:
            whole = _build_private_mean(aggregation, bank.experts, shared_spec, specs[0])
            self.processes = {"whole": whole}
            return
        by_group = isinstance(shared_spec, ExpertUpdates)
        for_gate = aggregation.expert_mean(bank.experts) if by_group else aggregation.mean()
        for_experts = [*map(aggregation.expert_mean, bank.counts)]
        if sum_factory:
            for_gate = tff.aggregators.MeanFactory(sum_factory, no_nan_division=True)
            for_experts = [TopKMeanFactory(count, sum_factory) for count in bank.counts]
        names = [f"experts_{at}" for at in range(len(specs))] if bank.is_mixed else ["experts"]
        each = zip(["gate", *names], [for_gate, *for_experts], [shared_spec, *specs], strict=True)
        self.processes = {
            name: factory.create(tff.types.tensorflow_to_type(spec), tff.TensorType(np.float32))
            for name, factory, spec in each
        }

    def next(self, state: Any, sent: Any, tally: Any) -> tuple[Any, Any, Any, Any]:
        """From clients' `<shared, ExpertUpdates, examples>` and one-hot loads, inside a federated
        computation: the new state, the gate's mean, the experts' means and the total load."""
        if self._aggregation.private:
            output = self.processes["whole"].next(state["whole"], sent)
            return tff.federated_zip({"whole": output.state}), *output.result
        shared, held, examples = sent
        values = zip(self.processes.items(), [shared, *self._bank.stacks(held)], strict=True)
        outputs = {name: own.next(state[name], value, examples) for (name, own), value in values}
        state = tff.federated_zip({name: output.state for name, output in outputs.items()})
        gate, *experts = (output.result for output in outputs.values())
        return state, gate, self._bank.joined(experts), self._aggregation.sum(tally)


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
