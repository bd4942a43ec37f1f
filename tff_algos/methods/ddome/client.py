"""What a DDOME client does: choose experts, then train them together with the gate."""

import dataclasses
import functools
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights
from keras_models.experts.routing import by_expert, masked
from keras_models.predictors.routed import RoutedExperts
from tff_algos.client.context import ClientContext
from tff_algos.client.loop import Optimizer
from tff_algos.core.types import Client, ClientResult
from tff_algos.methods.ddome.options import DdomeOptions
from tff_algos.methods.ddome.transport import Transport

NOT_AN_ANCHOR = -1


class Given(NamedTuple):
    """What a client has before it chooses its experts."""

    gate: Tensors  # with groups, the first level and then its own group's layer
    trunk: Weights
    frozen: tuple[Tensors, ...]  # for each architecture
    demand: Any  # for `balance`: each expert's recent share of the clients' choices; else empty
    group: Any  # empty without groups
    round: tf.Tensor


@dataclasses.dataclass(frozen=True)
class ClientWork:
    model: RoutedExperts
    options: DdomeOptions
    transport: Transport

    def choose(self, given: Given, client: Client) -> tf.Tensor:
        """Returns K keys, in the order of their architectures. `federated_select` wants as many
        from everyone, so an anchor repeats its own."""
        router, bank = self.model.router, self.model.bank
        logits = router.client_logits(given.gate, client["embedding"], given.group)
        offered = self.model.offered(client.get("budget"))
        top, _ = router.select_in_group(logits[:, : router.group_size], offered)
        if router.groups > 1:
            top += given.group * router.group_size
        if bank.is_mixed:
            top = tf.gather(top, tf.argsort(bank.architecture(top), stable=True))
        return tf.where(tf.equal(client["anchor"], NOT_AN_ANCHOR), top, client["anchor"])

    def train(
        self, given: Given, keys: tf.Tensor, experts: Any, context: ClientContext
    ) -> ClientResult:
        """Trains the gate and `experts`, which are the K that `keys` name. The result's `weights`
        are the `Update` of the gate and trunk, and each architecture's `ExpertUpdates`."""
        bank = self.model.bank

        def run(own: tf.Tensor, is_anchor: bool) -> ClientResult:
            # Each set of architectures has a loop of its own, in which every shape is known.
            sets = [*combinations_with_replacement(range(len(bank.networks)), own.shape[0])]
            train = functools.partial(self.train_experts, given, own, experts, context, is_anchor)
            if len(sets) == 1:
                return train(sets[0])
            index = tf.where(tf.reduce_all(tf.equal(bank.architecture(own), sets), axis=1))[0, 0]
            branches = [functools.partial(train, one) for one in sets]
            return tf.switch_case(tf.cast(index, tf.int32), branches)

        return tf.cond(
            tf.equal(context.client["anchor"], NOT_AN_ANCHOR),
            lambda: run(keys, is_anchor=False),
            lambda: run(keys[:1], is_anchor=True),
        )

    def train_experts(
        self,
        given: Given,
        keys: tf.Tensor,
        experts: Any,
        context: ClientContext,
        is_anchor: bool,
        architectures: tuple[int, ...],
    ) -> ClientResult:
        """Does what `train` does, for a client whose role and architectures are known."""
        router, held, trunk = self.model.router, len(architectures), given.trunk
        before = [self.transport.expert(experts, *pair) for pair in enumerate(architectures)]
        places = keys % router.group_size  # the columns of the client's gate

        def loss(groups: Any, statistics: Any, batch: Any, step_seed: tf.Tensor) -> Any:
            x, y, embedding = batch
            outputs = [
                self.model.bank.networks[at](
                    Weights((*groups["trunk"], *own), statistics[slot], given.frozen[at]),
                    x,
                    derive_seed(step_seed, slot) if given.gate else step_seed,
                )
                for slot, (own, at) in enumerate(zip(groups["experts"], architectures, strict=True))
            ]
            gate_logits = router.client_logits(groups["gate"], embedding, given.group)
            gate_logits = masked(gate_logits, self.model.offered(context.client.get("budget")))
            if is_anchor:
                logits = outputs[0].logits
                own = tf.fill(tf.shape(y)[:1], places[0])
                lost = tf.nn.sparse_softmax_cross_entropy_with_logits(own, gate_logits)
                auxiliary_loss = tf.reduce_mean(context.unpadded(lost))
            else:
                # A product with one-hot rows: the gradient of a gather would be a slow scatter.
                picked = tf.matmul(gate_logits, tf.one_hot(places, gate_logits.shape[1], axis=0))
                shares = tf.split(tf.nn.softmax(picked), held, axis=1)
                shares = [by_expert(share, outputs[0].logits) for share in shares]
                logits = tf.add_n([s * out.logits for s, out in zip(shares, outputs, strict=True)])
                auxiliary_loss = self._imbalance(gate_logits, given.demand, context)
                auxiliary_loss += self._commitment(gate_logits, picked, context)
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
            # On text nearly every step is clipped, and the gate would use up the experts' share.
            clipped_apart=["gate"] if given.gate and context.task.positions else [],
        )
        groups, shared = trained.weights.groups, len(trunk.statistics)
        after = zip(
            groups["experts"], [own[shared:] for own in trained.weights.statistics], strict=True
        )
        changes = [Update.between(*pair) for pair in zip(before, after, strict=True)]
        updates = (
            Update.between(
                shared_part(given.gate, trunk),
                ((*groups["gate"], *groups["trunk"]), trained.weights.statistics[0][:shared]),
            ),
            self.transport.pack(experts, keys, changes, architectures),
        )
        return trained._replace(weights=updates)

    def _commitment(self, gate_logits: tf.Tensor, picked: tf.Tensor, context: ClientContext) -> Any:
        """Returns minus the log of the probability that the gate gives the client's experts. The
        mixture's likelihood has this term before it is renormalised, and with K = 1 no other
        reaches the gate."""
        if not self.options.commitment:
            return 0.0
        lost = tf.reduce_logsumexp(gate_logits, axis=1) - tf.reduce_logsumexp(picked, axis=1)
        return self.options.commitment * tf.reduce_mean(context.unpadded(lost))

    def _imbalance(self, gate_logits: tf.Tensor, demand: Any, context: ClientContext) -> Any:
        """The Switch Transformer's loss (Fedus et al. 2022), but on the population's demand: one
        client's rows should not be spread over the experts."""
        if not self.options.balance:
            return 0.0
        chances = tf.reduce_mean(context.unpadded(tf.nn.softmax(gate_logits)), axis=0)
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
