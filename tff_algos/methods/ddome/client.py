"""What a DDOME client does: choose experts, then train them together with the gate."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models import routing
from keras_models.inference import RoutedExperts
from keras_models.network import Tensors, Weights, derive_seed
from tff_algos import local_training
from tff_algos.aggregators.top_k import PADDING, ExpertUpdates
from tff_algos.rounds import Client, Update
from tff_algos.visits import Visit

NOT_AN_ANCHOR = -1


class Result(NamedTuple):
    gate: Update
    experts: ExpertUpdates
    loss: tf.Tensor
    steps: tf.Tensor


@dataclasses.dataclass(frozen=True)
class ClientWork:
    model: RoutedExperts
    gate_learning_rate: float

    def choose(self, gate: Tensors, client: Client) -> tf.Tensor:
        """K keys. `federated_select` wants as many from everyone, so an anchor repeats its own."""
        top, _ = routing.top_experts(self.model.gate(gate, client["embedding"]), self.model.top_k)
        return tf.where(tf.equal(client["anchor"], NOT_AN_ANCHOR), top, client["anchor"])

    def train(self, gate: Tensors, keys: tf.Tensor, experts: Weights, visit: Visit) -> Result:
        """`experts` are the K that `keys` name, stacked."""
        return tf.cond(
            tf.equal(visit.client["anchor"], NOT_AN_ANCHOR),
            lambda: self._train(gate, keys, experts, visit, is_anchor=False),
            lambda: self._train(gate, keys[:1], experts, visit, is_anchor=True),
        )

    def _train(
        self,
        gate: Tensors,
        keys: tf.Tensor,
        stacked: Weights,
        visit: Visit,
        is_anchor: bool,
    ) -> Result:
        network, held = self.model.network, keys.shape[0]
        before = [routing.take(Update(*stacked[:2]), slot) for slot in range(held)]

        def loss(groups: Any, statistics: Any, batch: Any, step_seed: tf.Tensor) -> Any:
            x, y, embedding = batch
            outputs = [
                network(Weights(*own, stacked.frozen), x, derive_seed(step_seed, slot))
                for slot, own in enumerate(zip(groups["experts"], statistics, strict=True))
            ]
            gate_logits = self.model.gate(groups["gate"], embedding)
            if is_anchor:
                logits = outputs[0].logits
                tie = local_training.cross_entropy(tf.fill(tf.shape(y), keys[0]), gate_logits)
            else:
                # A product with one-hot rows: the gradient of a gather would be a slow scatter.
                picked = tf.matmul(gate_logits, tf.one_hot(keys, self.model.experts, axis=0))
                shares = tf.split(tf.nn.softmax(picked), held, axis=1)
                logits = tf.add_n([s * out.logits for s, out in zip(shares, outputs, strict=True)])
                tie = 0.0
            penalty = tf.add_n([output.penalty for output in outputs])
            fit = visit.fit(y, logits)
            return fit + tie + penalty, [output.statistics for output in outputs]

        trained = visit.train(
            loss,
            {"gate": gate, "experts": [expert.trainable for expert in before]},
            [expert.statistics for expert in before],
            beside=(visit.client["embedding"],),
            optimizers={"gate": tff.learning.optimizers.build_sgdm(self.gate_learning_rate)},
        )
        after = zip(trained.groups["experts"], trained.statistics, strict=True)
        updates = [Update.between(*pair) for pair in zip(before, after, strict=True)]
        padding = self.model.top_k - held
        return Result(
            Update.between((gate, ()), (trained.groups["gate"], ())),
            ExpertUpdates(
                tf.pad(keys, [[0, padding]], constant_values=PADDING),
                routing.stack(
                    updates + [tf.nest.map_structure(tf.zeros_like, updates[0])] * padding
                ),
            ),
            trained.loss,
            trained.steps,
        )
