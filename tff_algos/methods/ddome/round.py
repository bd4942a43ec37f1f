"""DDOME's round: send the gate, let each client select K experts, train, and average by expert."""

from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.structures import Tensors, Update, Weights, stack, take, view
from keras_models.experts.routing import Mixture
from keras_models.predictors.routed import RoutedExperts
from tff_algos.aggregators.top_k import PADDING, ExpertUpdates, SumFactory, TopKMeanFactory
from tff_algos.client.context import ClientContext
from tff_algos.client.step import Optimizer
from tff_algos.core.types import Client, Metrics, ServerState
from tff_algos.methods.ddome.client import (
    ANCHOR,
    NOT_AN_ANCHOR,
    ORDINARY,
    Expert,
    Sent,
    shared_part,
    train_experts,
)
from tff_algos.methods.ddome.counting import CountByKey, marks
from tff_algos.methods.ddome.options import DdomeOptions
from tff_algos.rounds.process import apply_update
from tff_algos.rounds.round import Blocks, ClientOutput, Selected, SelectingRound
from tff_algos.rounds.uploads import Mean, MeanByKey, Sum, Upload
from tff_algos.runtime import ClientHandle

Stack = tuple[Any, Update]  # the optimizer's state and the weights, both with a row for each key
_DEMAND_MEMORY = 0.9


class DdomeRound(SelectingRound):
    """One round of DDOME.

    Args:
        predictor: The gate's and the experts' networks.
        model: Their first weights.
        options: The options, with M and K filled in.
        optimizer: Applies the mean updates. By default they are added as they are.
        sum_factory: Replaces the plain sum inside both means.

    Attributes:
        counts_by_key: Whether the clients' choices are counted as `counting.py` describes.
    """

    variants = 2
    counts_by_key = False
    untraced = ("optimizer", "_model")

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
        self.optimizer = optimizer or tff.learning.optimizers.build_sgdm(1.0)
        self._model, self._sum_factory = model, sum_factory

    def initial_model(self) -> Mixture:
        return self._model

    def initial_optimizer(self) -> dict[str, Any]:
        """Each expert has its own optimizer state, so one that nobody held does not change."""
        bank, count = self.predictor.bank, self.predictor.experts
        shared = shared_part(self.predictor.router.client_spec, bank.trunk_spec)
        return {
            "demand": tf.fill([count], 1 / count) if self.options.balance else (),
            "experts": bank.joined([*map(self.initial_moments, bank.row_specs, bank.counts)]),
            "gate": self.optimizer.initialize(shared.trainable),
        }

    def send(self, state: ServerState) -> Sent:
        """Every client gets the gate, and any layers that all experts share."""
        gate, experts, trunk = state.model
        frozen = tuple(weights.frozen for weights in self.predictor.bank.stacks(experts))
        return Sent(gate, trunk, frozen, state.optimizer["demand"])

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
        experts = [Expert(self.network, view(rows, i), sent.frozen[0]) for i in range(held)]
        gate = self.predictor.router.logits
        trained = train_experts(self.options, sent, gate, experts, keys[:held], context)
        gate_update, updates = trained.weights

        padding = self.chosen_rows - held
        zeros = tf.nest.map_structure(tf.zeros_like, updates[0])
        # Not `tf.pad`: vectorised for a block of clients, it always pads with 0.
        keys = tf.concat([keys[:held], tf.fill([padding], PADDING)], 0)
        uploads = {
            "gate": gate_update,
            "experts": ExpertUpdates(keys, stack(updates + [zeros] * padding)),
            "load": self.choices(keys, self.offered_rows, context),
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
            "load": self.counted(experts, self.chosen_rows),
        }

    def choices(self, keys: tf.Tensor, count: int, context: ClientContext) -> Any:
        """Marks which of `count` keys a client has chosen. Anchors and empty clients mark none."""
        is_ordinary = context.variant == ORDINARY
        if self.counts_by_key:
            return marks(keys if is_ordinary else tf.fill(keys.shape, PADDING))
        has_chosen = tf.cast(context.examples > 0, tf.int32) * int(is_ordinary)
        return has_chosen * tf.reduce_sum(tf.one_hot(keys, count, dtype=tf.int32), axis=0)

    def counted(self, count: int, per_client: int) -> Upload:
        """Declares the upload of `choices`."""
        if self.counts_by_key:
            return CountByKey(keys=count, per_client=per_client, by_examples=False)
        return Sum()

    def server_step(self, state: ServerState, totals: dict[str, Any]) -> ServerState:
        """Applies the mean updates of the gate, and of the experts that some client held."""
        state = self.step_gate(state, totals["gate"], totals["load"])
        experts = state.model.experts
        old = state.optimizer["experts"], Update(*experts[:2])
        moments, new = with_rows(old, self.step_rows(old, totals["experts"], self.network))
        return with_experts(state, Weights(*new, experts.frozen), moments)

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

    def initial_moments(self, row_spec: Update, count: int) -> Any:
        """Returns the optimizer's first state for a stack of `count` rows."""
        moments = self.optimizer.initialize(row_spec.trainable)
        return tf.nest.map_structure(lambda row: tf.repeat([row], count, axis=0), moments)

    def step_gate(self, state: ServerState, mean: Update, load: tf.Tensor) -> ServerState:
        """Updates the gate and the trunk, and any running mean of the experts' `load`."""
        (gate, _, trunk), demand = state.model, state.optimizer["demand"]
        moments, gate, trunk = self.step_shared(state.optimizer["gate"], gate, trunk, mean)
        if tf.is_tensor(demand):
            moved = demand + (1 - _DEMAND_MEMORY) * (_shares(load) - demand)
            demand = tf.where(tf.reduce_sum(load) > 0, moved, demand)
        return state._replace(
            model=state.model._replace(gate=gate, trunk=trunk),
            optimizer={**state.optimizer, "gate": moments, "demand": demand},
        )

    def step_shared(
        self, moments: Any, gate: Tensors, trunk: Weights, mean: Update
    ) -> tuple[Any, Tensors, Weights]:
        """Returns the optimizer's state, the gate and the trunk after one step."""
        moments, new = apply_update(self.optimizer, moments, shared_part(gate, trunk), mean)
        trainable = self.network.constrain(new.trainable[len(gate) :])
        return moments, new.trainable[: len(gate)], Weights(trainable, new.statistics, ())

    def step_rows(self, old: Stack, means: ExpertUpdates, network: Network | None) -> ExpertUpdates:
        """Takes a step for each row that has a mean update, and returns only those rows.

        If the rows are experts, their `network`'s Keras constraints are applied to them.
        """
        in_trunk = len(self.predictor.bank.trunk_spec.trainable)

        @tf.autograph.experimental.do_not_convert
        def step(row: Any) -> Stack:
            moments, new = apply_update(self.optimizer, *row)
            if network:
                new = new._replace(trainable=network.constrain(new.trainable, start=in_trunk))
            return moments, new

        spec = tf.nest.map_structure(lambda rows: tf.TensorSpec(rows.shape[1:], rows.dtype), old)
        rows = *take(old, means.keys), means.values
        return ExpertUpdates(means.keys, tf.map_fn(step, rows, fn_output_signature=spec))


def is_anchor(client: Client) -> tf.Tensor:
    return tf.not_equal(client["anchor"], NOT_AN_ANCHOR)


def _names_an_anchor(member: ClientHandle | Client) -> bool:
    """Does what `is_anchor` does outside a graph, without loading the client."""
    if isinstance(member, ClientHandle):
        return dict(member.arguments).get("anchor") is not None
    return int(member["anchor"]) != NOT_AN_ANCHOR


def with_rows(old: Stack, rows: ExpertUpdates) -> Stack:
    """Returns a copy of `old` with these rows replaced."""
    keys, values = rows
    return tf.nest.map_structure(
        lambda kept, new: tf.tensor_scatter_nd_update(kept, keys[:, None], new), old, values
    )


def with_experts(state: ServerState, experts: Any, moments: Any) -> ServerState:
    """Returns `state` with other experts, and with their optimizer's state."""
    model = state.model._replace(experts=experts)
    return state._replace(model=model, optimizer={**state.optimizer, "experts": moments})


def load_metrics(name: str, load: tf.Tensor) -> Metrics:
    """Reports how many ordinary clients chose each expert, and the entropy of those counts."""
    shares = _shares(load)
    return {
        "routing_entropy": 0.0 - tf.reduce_sum(tf.math.xlogy(shares, shares)),  # never -0.0
        **{f"{name}_{index}": count for index, count in enumerate(tf.unstack(load))},
    }


def _shares(load: tf.Tensor) -> tf.Tensor:
    counts = tf.cast(load, tf.float32)
    return tf.math.divide_no_nan(counts, tf.reduce_sum(counts))
