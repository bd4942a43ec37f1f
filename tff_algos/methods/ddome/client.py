"""How a DDOME client trains its experts together with the gate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights
from keras_models.experts.routing import by_expert
from tff_algos.client.context import ClientContext
from tff_algos.client.step import Optimizer
from tff_algos.core.types import ClientResult
from tff_algos.methods.ddome.options import DdomeOptions

ORDINARY, ANCHOR = 0, 1  # the values of `context.variant`
NOT_AN_ANCHOR = -1  # an ordinary client's `anchor`


class Sent(NamedTuple):
    """What a client gets before it chooses its experts."""

    gate: Tensors
    trunk: Weights  # with `expert_layers`, the first layers, which all experts share
    frozen: Any  # the experts' frozen weights, for each architecture
    demand: Any  # with `balance`, each expert's recent share of the clients' choices


class Expert(NamedTuple):
    network: Network
    weights: Update  # those that train, without the trunk
    frozen: Tensors


def train_experts(
    options: DdomeOptions,
    sent: Sent,
    gate: Callable[[Tensors, tf.Tensor], tf.Tensor],
    experts: list[Expert],
    columns: tf.Tensor,
    context: ClientContext,
) -> ClientResult:
    """Trains the gate and the client's experts.

    An ordinary client minimises the loss of its experts' logits, mixed by the gate. An anchor
    trains its one expert, and trains the gate to choose that expert.

    Args:
        options: How the gate trains.
        sent: The weights of the gate and the trunk.
        gate: Maps the gate's weights and a batch of embeddings to logits.
        experts: The experts that the client holds.
        columns: Which of the gate's logits belongs to each of those experts.
        context: The client's rows, seed and training loop.

    Returns:
        A result whose `weights` are the update of `shared_part`, and each expert's update.
    """

    def loss(groups: Any, statistics: Any, batch: Any, seed: tf.Tensor) -> Any:
        x, y, embedding = batch
        outputs = [
            network(
                Weights((*groups["trunk"], *groups["experts"][i]), statistics[i], frozen),
                x,
                derive_seed(seed, i) if sent.gate else seed,  # a lone expert's seed is FedAvg's
            )
            for i, (network, _, frozen) in enumerate(experts)
        ]
        gate_logits = gate(groups["gate"], embedding)
        if context.variant == ANCHOR:
            logits, target = outputs[0].logits, tf.fill(tf.shape(y)[:1], columns[0])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(target, gate_logits)
            gate_loss = tf.reduce_mean(context.unpadded(losses))
        else:
            # A product with one-hot rows: the gradient of a gather would be a slow scatter.
            held = tf.matmul(gate_logits, tf.one_hot(columns, gate_logits.shape[1], axis=0))
            shares = zip(tf.split(tf.nn.softmax(held), len(outputs), 1), outputs, strict=True)
            logits = tf.add_n([by_expert(s, out.logits) * out.logits for s, out in shares])
            gate_loss = 0.0
            if options.balance:
                gate_loss += options.balance * _imbalance(gate_logits, sent.demand, context)
            if options.commitment:
                gate_loss += options.commitment * _commitment(gate_logits, held, context)
        penalty = tf.add_n([output.penalty for output in outputs])
        total = context.loss(y, logits) + gate_loss + penalty
        return total, [output.statistics for output in outputs]

    trunk, starts = sent.trunk, [expert.weights for expert in experts]
    trained = context.train(
        loss,
        {"gate": sent.gate, "trunk": trunk.trainable, "experts": [w.trainable for w in starts]},
        [(*trunk.statistics, *weights.statistics) for weights in starts],
        extra_inputs=(context.client["embedding"],),
        optimizers=_optimizers(options, context),
        # On text nearly every step is clipped, and the gate would use up the experts' share.
        clipped_apart=["gate"] if sent.gate and context.task.positions else [],
    )
    groups, statistics, _ = trained.weights
    in_trunk = len(trunk.statistics)
    shared = (*groups["gate"], *groups["trunk"]), statistics[0][:in_trunk]
    updates = [
        Update.between(start, (groups["experts"][i], statistics[i][in_trunk:]))
        for i, start in enumerate(starts)
    ]
    gate_update = Update.between(shared_part(sent.gate, trunk), shared)
    return trained._replace(weights=(gate_update, updates))


def _commitment(gate_logits: tf.Tensor, held: tf.Tensor, context: ClientContext) -> tf.Tensor:
    """Returns minus the log of the probability that the gate gives the client's experts.

    The mixture's likelihood has this term before it is renormalised over the K experts. With
    K = 1, no other term trains the gate.
    """
    losses = tf.reduce_logsumexp(gate_logits, axis=1) - tf.reduce_logsumexp(held, axis=1)
    return tf.reduce_mean(context.unpadded(losses))


def _imbalance(gate_logits: tf.Tensor, demand: tf.Tensor, context: ClientContext) -> tf.Tensor:
    """Returns the Switch Transformer's balancing loss (Fedus et al. 2022).

    It uses the whole population's demand, since one client's rows should stay together.
    """
    chances = tf.reduce_mean(context.unpadded(tf.nn.softmax(gate_logits)), axis=0)
    return demand.shape[0] * tf.reduce_sum(demand * chances)


def _optimizers(options: DdomeOptions, context: ClientContext) -> dict[str, Optimizer]:
    """Gives the gate its own SGD. With `order`, the part that has to wait gets the rate 0."""
    rounds_done = tf.cast(context.round, tf.float32)
    decays = tf.floor(rounds_done / options.gate_decay_every)
    gate_rate = options.gate_learning_rate * (1 - options.gate_decay) ** decays
    if options.order == "joint":
        return {"gate": tff.learning.optimizers.build_sgdm(gate_rate)}
    is_early = tf.cast(rounds_done < options.switch_round, tf.float32)
    gate_trains = is_early if options.order == "gate_first" else 1 - is_early
    return {
        "gate": tff.learning.optimizers.build_sgdm(gate_rate * gate_trains),
        **dict.fromkeys(("trunk", "experts"), context.optimizer(1 - gate_trains)),
    }


def shared_part(gate: Tensors, trunk: Weights) -> Update:
    """Joins the gate and the trunk, which every client trains and the server averages as one."""
    return Update((*gate, *trunk.trainable), tuple(trunk.statistics))
