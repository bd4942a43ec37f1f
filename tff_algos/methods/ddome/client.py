"""What a DDOME client does: choose experts, then train them together with the gate."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights, stack, view
from keras_models.experts.routing import by_expert
from keras_models.predictors.routed import RoutedExperts
from tff_algos.aggregators.top_k import PADDING, ExpertUpdates
from tff_algos.client.context import ClientContext
from tff_algos.client.loop import Optimizer, cross_entropy
from tff_algos.core.types import Client, ClientResult
from tff_algos.methods.ddome.options import DdomeOptions

NOT_AN_ANCHOR = -1


class Broadcast(NamedTuple):
    gate: Tensors
    trunk: Weights
    frozen: Tensors
    demand: Any  # for `balance`: each expert's recent share of the clients' choices; else empty


@dataclasses.dataclass(frozen=True)
class ClientWork:
    model: RoutedExperts
    options: DdomeOptions

    def choose(self, gate: Tensors, client: Client) -> tf.Tensor:
        """K keys. `federated_select` wants as many from everyone, so an anchor repeats its own."""
        top, _ = self.model.select(self.model.gate(gate, client["embedding"]))
        return tf.where(tf.equal(client["anchor"], NOT_AN_ANCHOR), top, client["anchor"])

    def train(
        self, given: Broadcast, keys: tf.Tensor, experts: Update, context: ClientContext
    ) -> ClientResult:
        """Trains the gate and `experts`, which are the K that `keys` name, stacked. The result's
        `weights` are the `Update` of the gate and trunk, and the `ExpertUpdates`."""
        return tf.cond(
            tf.equal(context.client["anchor"], NOT_AN_ANCHOR),
            lambda: self._train(given, keys, experts, context, is_anchor=False),
            lambda: self._train(given, keys[:1], experts, context, is_anchor=True),
        )

    def _train(
        self,
        given: Broadcast,
        keys: tf.Tensor,
        stacked: Update,
        context: ClientContext,
        is_anchor: bool,
    ) -> ClientResult:
        network, held, trunk = self.model.network, keys.shape[0], given.trunk
        before = [view(stacked, slot) for slot in range(held)]

        def loss(groups: Any, statistics: Any, batch: Any, step_seed: tf.Tensor) -> Any:
            x, y, embedding = batch
            outputs = [
                network(
                    Weights((*groups["trunk"], *own), statistics[slot], given.frozen),
                    x,
                    derive_seed(step_seed, slot) if given.gate else step_seed,
                )
                for slot, own in enumerate(groups["experts"])
            ]
            gate_logits = self.model.gate(groups["gate"], embedding)
            if is_anchor:
                logits = outputs[0].logits
                auxiliary_loss = cross_entropy(tf.fill(tf.shape(y)[:1], keys[0]), gate_logits)
            else:
                # A product with one-hot rows: the gradient of a gather would be a slow scatter.
                picked = tf.matmul(gate_logits, tf.one_hot(keys, self.model.experts, axis=0))
                shares = tf.split(tf.nn.softmax(picked), held, axis=1)
                shares = [by_expert(share, outputs[0].logits) for share in shares]
                logits = tf.add_n([s * out.logits for s, out in zip(shares, outputs, strict=True)])
                auxiliary_loss = self._imbalance(gate_logits, given.demand)
                auxiliary_loss += self._commitment(gate_logits, picked)
            penalty = tf.add_n([output.penalty for output in outputs])
            return context.loss(y, logits) + auxiliary_loss + penalty, [
                one.statistics for one in outputs
            ]

        trained = context.train(
            loss,
            {
                "gate": given.gate,
                "trunk": trunk.trainable,
                "experts": [expert.trainable for expert in before],
            },
            [(*trunk.statistics, *expert.statistics) for expert in before],
            extra_inputs=(context.client["embedding"],),
            optimizers=self._optimizers(context),
        )
        groups, shared = trained.weights.groups, len(trunk.statistics)
        after = zip(
            groups["experts"], [own[shared:] for own in trained.weights.statistics], strict=True
        )
        changes = [Update.between(*pair) for pair in zip(before, after, strict=True)]
        padding = self.model.top_k - held
        updates = (
            Update.between(
                shared_part(given.gate, trunk),
                ((*groups["gate"], *groups["trunk"]), trained.weights.statistics[0][:shared]),
            ),
            ExpertUpdates(
                tf.pad(keys, [[0, padding]], constant_values=PADDING),
                stack(changes + [tf.nest.map_structure(tf.zeros_like, changes[0])] * padding),
            ),
        )
        return trained._replace(weights=updates)

    def _commitment(self, gate_logits: tf.Tensor, picked: tf.Tensor) -> tf.Tensor | float:
        """Returns minus the log of the probability that the gate gives the client's experts. The
        mixture's likelihood has this term before it is renormalised, and with K = 1 no other
        reaches the gate."""
        if not self.options.commitment:
            return 0.0
        lost = tf.reduce_logsumexp(gate_logits, axis=1) - tf.reduce_logsumexp(picked, axis=1)
        return self.options.commitment * tf.reduce_mean(lost)

    def _imbalance(self, gate_logits: tf.Tensor, demand: Any) -> Any:
        """The Switch Transformer's loss (Fedus et al. 2022), but on the population's demand: one
        client's rows should not be spread over the experts."""
        if not self.options.balance:
            return 0.0
        chances = tf.reduce_mean(tf.nn.softmax(gate_logits), axis=0)
        return self.options.balance * self.model.experts * tf.reduce_sum(demand * chances)

    def _optimizers(self, context: ClientContext) -> dict[str, Optimizer]:
        options, done = self.options, tf.cast(context.round, tf.float32)
        decays = tf.floor(done / options.gate_decay_every)
        gate_rate = options.gate_learning_rate * (1 - options.gate_decay) ** decays
        if options.order == "joint":
            return {"gate": tff.learning.optimizers.build_sgdm(gate_rate)}
        early = tf.cast(done < options.switch_round, tf.float32)
        gates_turn = early if options.order == "gate_first" else 1 - early
        return {
            "gate": tff.learning.optimizers.build_sgdm(gate_rate * gates_turn),
            **dict.fromkeys(("trunk", "experts"), context.optimizer(1 - gates_turn)),
        }


def shared_part(gate: Tensors, trunk: Weights) -> Update:
    """What every client trains, and the server averages over all of them."""
    return Update((*gate, *trunk.trainable), tuple(trunk.statistics))
