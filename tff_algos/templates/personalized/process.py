"""The round of clients with personal models: broadcast the shared parts, train, aggregate."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.base.errors import InputError
from keras_models.core.structures import size_in_bytes
from keras_models.personalized.parts import Parts, PersonalModel, PersonalModels, client_state
from tff_algos import runtime
from tff_algos.client.context import RoundConfig
from tff_algos.client.postprocess import postprocess_update
from tff_algos.core import process
from tff_algos.core.types import (
    Client,
    ClientMetrics,
    ServerState,
    StatefulOutput,
    at_clients,
    at_server,
    client_spec,
    round_metrics,
    when,
)
from tff_algos.options.rounds import FaultOptions
from tff_algos.templates.personalized import blocks
from tff_algos.templates.personalized.client import PersonalWork


class PersonalProcess(process.StatefulProcess):
    """`next: (S@SERVER, {<id, x, y>}@CLIENTS, {C}@CLIENTS ->
    <state=S@SERVER, client_states={C}@CLIENTS, metrics@SERVER>)`

    C is `<architecture=int32, weights=float32[?]>`. The caller keeps it between rounds.
    """

    def __init__(
        self,
        models: PersonalModels,
        work: PersonalWork,
        training: RoundConfig,
        aggregator: tff.aggregators.WeightedAggregationFactory | None = None,
        architecture_of: Mapping[int, int] | None = None,
    ) -> None:
        """`architecture_of` is by client number, and is needed if states are given as handles."""
        self.models = models
        start, next_round = _build_round(models, work, training, aggregator, architecture_of or {})
        super().__init__(start, next_round, models.network, models.server_model)
        self._predict = [
            tf.function(model.predict, autograph=False, reduce_retracing=True)
            for model in models.members
        ]

    def new_client_state(self, architecture: int) -> dict[str, Any]:
        """Returns the first state of a client whose private model has that index."""
        if not 0 <= architecture < (count := len(self.models.members)):
            raise InputError(f"architecture must be from 0 to {count - 1}, not {architecture}.")
        return client_state(architecture, self.models.starts[architecture])

    def predict(self, state: ServerState, client_state: Any, x: Any) -> dict[str, np.ndarray]:
        """Returns one client's `probabilities` for each row, and its `shared_weight` if it has a
        gate."""
        index = int(client_state["architecture"])
        parts = self.models.parts(index, state.model, client_state["weights"])
        prediction = self._predict[index](parts, tf.cast(x, self.models.network.input_spec.dtype))
        return {name: tensor.numpy() for name, tensor in prediction.items()}


def _build_round(
    models: PersonalModels,
    work: PersonalWork,
    training: RoundConfig,
    aggregator: tff.aggregators.WeightedAggregationFactory | None,
    architecture_of: Mapping[int, int],
) -> tuple[tff.Computation, tff.Computation]:
    member_spec = client_spec(models.network)
    aggregation, parts = training.aggregation, models.server_spec["shared"].values()
    aggregation.check_statistics([part.statistics for part in parts])
    bytes_down = size_in_bytes([part[:2] for part in parts])

    @training.computation(models.server_spec, tf.int32, member_spec, models.state_spec)
    def train(
        training: RoundConfig,
        server_model: Any,
        round_number: tf.Tensor,
        client: Client,
        state: Any,
    ) -> Any:
        context = training.client_context(client, round_number, models.network.task)

        def train_as(model: PersonalModel, parts: Parts) -> Any:
            done = work.train(model, parts, context, frozen=())
            shared = {name: done.weights[name] for name in models.sharing}
            return models.pack(done.weights), done._replace(weights=shared)

        weights, done = models.switch(train_as, server_model, state)
        upload = work.upload(dict(server_model["shared"]), done.weights, context)
        report = ClientMetrics.of(client, done, bytes_down, upload.bytes)
        sent = postprocess_update(context, upload.value, report, kept=weights)
        state = _with_weights(state, when(sent.is_valid, weights, state["weights"]))
        return (state, sent.value, sent.weight(upload.weight), sent.report)

    _, update_type, weight_type, _ = train.type_signature.result
    mean = (aggregator or aggregation.mean()).create(update_type, weight_type)
    start = process.build_start(models.server_spec, lambda: (), {"shared": mean})

    @tff.tensorflow.computation
    def finalize(state: ServerState, update: Any, aggregator: Any) -> ServerState:
        shared = models.members[0].constrained(work.apply(state.model["shared"], update))
        model = {**state.model, "shared": shared}
        return ServerState(state.round + 1, model, state.optimizer, {"shared": aggregator})

    def build_next(train: tff.Computation, *specs: Any) -> tff.Computation:
        @tff.federated_computation(start.type_signature.result, *map(at_clients, specs))
        def next_round(state: Any, cohort: Any, client_states: Any) -> StatefulOutput:
            model, number = map(tff.federated_broadcast, (state.model, state.round))
            client_states, update, weight, report = tff.federated_map(
                train, (model, number, cohort, client_states)
            )
            averaged = mean.next(state.aggregator["shared"], update, weight)
            state = tff.federated_map(finalize, (state, averaged.result, averaged.state))
            total = aggregation.total(report, bytes_down, bytes_down)
            return StatefulOutput(state, client_states, tff.federated_map(round_metrics, total))

        return next_round

    def build_for_blocks() -> tff.Computation:
        specs = map(runtime.Block.spec, (member_spec, models.state_spec))
        return build_next(blocks.build_training(models, work, training, bytes_down), *specs)

    next_round = build_next(train, member_spec, models.state_spec)
    if not aggregator and blocks.suits(models, work, training):
        runtime.offer_blocks(next_round, build_for_blocks, blocks.grouping(models, architecture_of))
    return start, next_round


def build_personalization(
    models: PersonalModels, work: PersonalWork, training: RoundConfig
) -> tff.Computation:
    """Builds a computation in which clients train only their private parts, and send nothing.

    `(server model@SERVER, {<id, x, y>}@CLIENTS, {C}@CLIENTS -> {C}@CLIENTS)`
    """
    specs = (client_spec(models.network), models.state_spec)
    local = dataclasses.replace(training.local, warmup_rounds=0)
    steady = training._replace(local=local, faults=FaultOptions())  # no server waits for this work

    @steady.computation(models.server_spec, *specs)
    def train(steady: RoundConfig, server_model: Any, client: Client, state: Any) -> Any:
        context = steady.client_context(client, 0, models.network.task)

        def train_as(model: PersonalModel, parts: Parts) -> tf.Tensor:
            return models.pack(work.train(model, parts, context, frozen=models.sharing).weights)

        return _with_weights(state, models.switch(train_as, server_model, state))

    @tff.federated_computation(at_server(models.server_spec), *map(at_clients, specs))
    def personalize(server_model: Any, cohort: Any, client_states: Any) -> Any:
        model = tff.federated_broadcast(server_model)
        return tff.federated_map(train, (model, cohort, client_states))

    return personalize


def _with_weights(state: Any, weights: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns the state with new weights. Their length stays unknown, as the round's type says."""
    flat = tf.compat.v1.placeholder_with_default(weights, [None])
    return {"architecture": state["architecture"], "weights": flat}
