"""DDOME under differential privacy.

If ε protects clients, all that a client gives is one clipped, noisy sum. If it protects people,
which experts a client trains may not depend on its rows.
"""

import dataclasses
import logging
import math
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.experts.routing import by_expert
from tff_algos.aggregators.factory import Aggregation
from tff_algos.aggregators.mean import WeightedFactory
from tff_algos.aggregators.top_k import ExpertUpdates, sum_by_key
from tff_algos.client.context import ClientContext
from tff_algos.core.types import Client, Metrics, ServerState, at_clients
from tff_algos.methods.ddome.client import Sent
from tff_algos.methods.ddome.extensions.options import ExtendedOptions
from tff_algos.methods.ddome.options import AUTO, CLUSTER, DATASET
from tff_algos.methods.ddome.round import DdomeRound, is_anchor
from tff_algos.methods.ddome.survey import anchors_by_name
from tff_algos.rounds.round import ClientOutput, Selected
from tff_algos.rounds.step import clipped
from tff_algos.rounds.uploads import Mean, MeanByKey, Upload
from tff_algos.templates.setting import FederatedSetting, Plan, Population

_MARKS_SHARE = 0.1  # of the squared clip
_log = logging.getLogger("fedweave")


def resolve_private_options(options: ExtendedOptions, population: Population) -> ExtendedOptions:
    """Refuses whatever would read clients' rows outside the noisy rounds."""
    if "pretrain" not in population.pools:
        raise InputError(
            "A private ddome run needs rows at the server for its common expert, since ε does "
            "not cover training it on the clients. Partition again with --server_data FILE."
        )
    if options.anchors == AUTO:
        raise InputError(
            "--anchors auto chooses by the clients' exact scores, which ε does not cover. "
            "Name the anchors, or train without any: --anchor_share 0."
        )
    source = options.anchors or DATASET
    from_rows = source == CLUSTER or (source == DATASET and not population.anchors)
    if options.anchor_share != 0 and from_rows:
        raise InputError(
            "A private run can't use anchors that were picked by looking at clients' rows. "
            "Name them with --anchors, or train without any: --anchor_share 0."
        )
    # Anchors are sampled like everyone else, or ε would not hold for them.
    return dataclasses.replace(options, anchors=source, anchor_rounds=0)


def resolve_person_options(options: ExtendedOptions, population: Population) -> ExtendedOptions:
    """Settles which experts each client trains. By default there is only one."""
    if options.experts == 1 or not (options.anchors or options.experts or options.top_k):
        return dataclasses.replace(options, experts=1, anchors=DATASET, anchor_share=0)
    return _with_fixed_experts(resolve_private_options(options, population), population)


def private_plan(options: ExtendedOptions, setting: FederatedSetting) -> Plan | None:
    """Returns the plan of a run that protects people and has one expert, or else None."""
    if not (setting.training.aggregation.options.protects_people and options.experts == 1):
        return None
    reason = (
        "Finding kinds of client would read their rows without noise. So there is one expert, "
        "trained as by FedAvg. To have more, name their --anchors."
    )
    _log.info("%s", reason)
    return {"experts": 1, "reason": reason, "bytes_down": 0, "bytes_up": 0, "trial_rounds": 0}


def private_round(aggregation: Aggregation) -> type[DdomeRound]:
    """Returns the round that suits whom ε protects."""
    return FixedExpertsRound if aggregation.options.protects_people else PrivateRound


def _with_fixed_experts(options: ExtendedOptions, population: Population) -> ExtendedOptions:
    """Gives every client that is not an anchor all experts, since it can't choose by its rows."""
    if options.anchors in (CLUSTER, DATASET):
        experts = options.experts or len(population.anchors) or options.top_k
        tied = set(population.anchors)
    else:
        by_expert = anchors_by_name(options.anchors, population.ids)
        experts, tied = len(by_expert), set().union(*by_expert)
    if options.anchor_share != 0 and tied >= population.ids.keys():
        return options
    if options.top_k not in (None, experts):
        raise InputError(
            "With --privacy_unit person a client can't choose experts by its rows. Make every "
            f"client an anchor, or let the others train all {experts} experts: leave out --top_k."
        )
    return dataclasses.replace(options, experts=experts, top_k=experts)


class FixedExpertsRound(DdomeRound):
    """An anchor trains its expert, and any other client trains all of them."""

    def choose(self, sent: Sent, client: Client) -> tf.Tensor:
        return tf.where(is_anchor(client), client["anchor"], tf.range(self.chosen_rows))


class PrivateRound(DdomeRound):
    """Its loads count the anchors too, and are noisy."""

    def client_step(self, received: Selected, _: Any, context: ClientContext) -> ClientOutput:
        output = super().client_step(received, (), context)
        whole = output.uploads["gate"], output.uploads["experts"]
        return output._replace(uploads={"whole": whole})

    def uploads(self) -> dict[str, Upload]:
        return {"whole": _NoisyMeans(experts=self.offered_rows, top_k=self.chosen_rows)}

    def server_step(self, state: ServerState, totals: dict[str, Any]) -> ServerState:
        return super().server_step(state, totals["whole"])

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        return super().metrics(totals["whole"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NoisyMeans(Mean):
    """Declares the pair of a client's update of the gate and its `ExpertUpdates`."""

    experts: int
    top_k: int

    def aggregator(self, aggregation: Aggregation) -> WeightedFactory:
        return _NoisyMeansFactory(aggregation, self.experts, self.top_k)

    def size(self, value: Any, aggregation: Aggregation) -> Any:
        by_key = MeanByKey(keys=self.experts, per_client=self.top_k)
        return super().size(value[0], aggregation) + by_key.size(value[1], aggregation)


@dataclasses.dataclass(frozen=True)
class _NoisyMeansFactory(tff.aggregators.WeightedAggregationFactory):
    """Sums one vector from each client: its update of the gate, its updates of all M experts (zeros
    for those that it did not hold), and a mark for each expert that it held."""

    aggregation: Aggregation
    experts: int
    top_k: int

    def create(self, value_type: tff.Type, weight_type: tff.Type) -> Any:
        aggregation, experts, top_k = self.aggregation, self.experts, self.top_k
        clip = aggregation.options.update_clip
        assert clip
        mark = clip * math.sqrt(_MARKS_SHARE / top_k)

        @tff.tensorflow.computation(value_type, weight_type)
        def widen(value: Any, weight: tf.Tensor) -> Any:
            # Clipped apart from the marks, or a long update would shrink its own count.
            gate, held = clipped(tuple(value), clip * math.sqrt(1 - _MARKS_SHARE))
            marks = tf.fill([top_k], mark * tf.sign(weight))
            return gate, *sum_by_key((held.values, marks), held.keys, experts)

        @tff.tensorflow.computation
        def divide(gate: Any, sums: Any, marks: tf.Tensor) -> dict[str, Any]:
            shares = marks / mark
            # An expert in little demand counts as an average one, or its noise would be magnified.
            divisors = tf.maximum(shares, top_k / experts)
            means = tf.nest.map_structure(lambda rows: rows / by_expert(divisors, rows), sums)
            load = tf.cast(tf.round(tf.maximum(shares, 0.0) * aggregation.cohort), tf.int32)
            return {"gate": gate, "experts": ExpertUpdates(tf.range(experts), means), "load": load}

        noisy = aggregation.noisy_mean().create(widen.type_signature.result)

        @tff.federated_computation(noisy.state_type, *map(at_clients, (value_type, weight_type)))
        def next_fn(state: Any, value: Any, weight: Any) -> Any:
            output = noisy.next(state, tff.federated_map(widen, (value, weight)))
            means = tff.federated_map(divide, output.result)
            return tff.templates.MeasuredProcessOutput(output.state, means, output.measurements)

        return tff.templates.AggregationProcess(noisy.initialize, next_fn)
