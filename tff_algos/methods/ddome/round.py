"""DDOME's round: send the gate, let each client select K experts, train, and average by expert."""

from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.structures import Update, stack, view
from keras_models.experts.routing import Mixture
from keras_models.predictors.routed import RoutedExperts
from tff_algos.aggregators.top_k import PADDING, ExpertUpdates, SumFactory, TopKMeanFactory
from tff_algos.client.context import ClientContext
from tff_algos.client.loop import Optimizer
from tff_algos.core.types import Client, Metrics, ServerState
from tff_algos.methods.ddome.client import (
    ANCHOR,
    NOT_AN_ANCHOR,
    ORDINARY,
    ClientTrainer,
    Expert,
    Sent,
)
from tff_algos.methods.ddome.options import DdomeOptions
from tff_algos.methods.ddome.server import Server, load_metrics
from tff_algos.rounds.round import Blocks, ClientOutput, Selected, SelectingRound
from tff_algos.rounds.uploads import Mean, MeanByKey, Sum, Upload
from tff_algos.runtime import ClientHandle


class DdomeRound(SelectingRound):
    """One round of DDOME.

    Args:
        predictor: The gate's and the experts' networks.
        model: Their first weights.
        options: The options, with M and K filled in.
        optimizer: Applies the mean updates. By default they are added as they are.
        sum_factory: Replaces the plain sum inside both means.
    """

    variants = 2
    untraced = ("server", "_model")

    def __init__(
        self,
        predictor: RoutedExperts,
        model: Mixture,
        options: DdomeOptions,
        optimizer: Optimizer | None = None,
        sum_factory: SumFactory | None = None,
    ) -> None:
        self.predictor, self.network, self.options = predictor, predictor.network, options
        self.offered_rows, self.chosen_rows = predictor.experts, predictor.top_k
        self.trainer = ClientTrainer(options)
        self.server = Server(predictor, optimizer or tff.learning.optimizers.build_sgdm(1.0))
        self._model, self._sum_factory = model, sum_factory

    def initial_model(self) -> Mixture:
        return self._model

    def initial_optimizer(self) -> dict[str, Any]:
        return self.server.initial_state(tracks_demand=bool(self.options.balance))

    def send(self, state: ServerState) -> Sent:
        """Every client gets the gate, and any layers that all experts share."""
        gate, experts, trunk = state.model
        return Sent(gate, trunk, experts.frozen, state.optimizer["demand"])

    def offer(self, state: ServerState) -> Update:
        return Update(*state.model.experts[:2])

    def choose(self, sent: Sent, client: Client) -> tf.Tensor:
        """An ordinary client asks for its top K experts. An anchor asks K times for its expert."""
        router = self.predictor.router
        top, _ = router.select(router.logits(sent.gate, client["embedding"]))
        return tf.where(is_anchor(client), client["anchor"], top)

    def client_step(self, received: Selected, _: Any, context: ClientContext) -> ClientOutput:
        """Trains the gate and the client's experts. An anchor has one, and pads its upload to K."""
        sent, keys, rows = received
        held = 1 if context.variant == ANCHOR else self.chosen_rows
        experts = [Expert(self.network, view(rows, i), sent.frozen) for i in range(held)]
        gate = self.predictor.router.logits
        trained = self.trainer.train(sent, gate, experts, keys[:held], context)
        gate_update, updates = trained.weights

        padding = self.chosen_rows - held
        zeros = tf.nest.map_structure(tf.zeros_like, updates[0])
        # Not `tf.pad`: vectorised for a block of clients, it always pads with 0.
        keys = tf.concat([keys[:held], tf.fill([padding], PADDING)], 0)
        uploads = {
            "gate": gate_update,
            "experts": ExpertUpdates(keys, stack(updates + [zeros] * padding)),
            "load": count_choices(keys, self.offered_rows, context),
        }
        return ClientOutput(uploads, trained.loss, trained.steps)

    def uploads(self) -> dict[str, Upload]:
        """The gate is averaged over all clients, and each expert over those that held it."""
        inner, experts = self._sum_factory, self.offered_rows
        top_k_mean = inner and TopKMeanFactory(experts, inner)
        return {
            "gate": Mean(
                factory=inner and tff.aggregators.MeanFactory(inner, no_nan_division=True)
            ),
            "experts": MeanByKey(keys=experts, per_client=self.chosen_rows, factory=top_k_mean),
            "load": Sum(),
        }

    def server_step(self, state: ServerState, totals: dict[str, Any]) -> ServerState:
        state = self.server.step_gate(state, totals["gate"], totals["load"])
        return self.server.step_experts(state, totals["experts"])

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        return load_metrics("load", totals["load"])

    def member_spec(self) -> Client:
        anchor, width = tf.TensorSpec([], tf.int32), self.predictor.embedding_width
        embedding = tf.TensorSpec([None, width])
        return {**super().member_spec(), "anchor": anchor, "embedding": embedding}

    def variant_of(self, client: Client, client_state: Any) -> tf.Tensor:
        return tf.where(is_anchor(client), ANCHOR, ORDINARY)

    def blocks(self) -> Blocks | None:
        return Blocks(padded=True, variant_of=_names_an_anchor)


def is_anchor(client: Client) -> tf.Tensor:
    return tf.not_equal(client["anchor"], NOT_AN_ANCHOR)


def count_choices(keys: tf.Tensor, count: int, context: ClientContext) -> tf.Tensor:
    """Marks which of `count` keys a client has chosen. Anchors and empty clients mark none."""
    has_chosen = tf.cast(context.examples > 0, tf.int32) * int(context.variant == ORDINARY)
    return has_chosen * tf.reduce_sum(tf.one_hot(keys, count, dtype=tf.int32), axis=0)


def _names_an_anchor(member: ClientHandle | Client) -> bool:
    """Does what `is_anchor` does outside a graph, without loading the client."""
    if isinstance(member, ClientHandle):
        return dict(member.arguments).get("anchor") is not None
    return int(member["anchor"]) != NOT_AN_ANCHOR
