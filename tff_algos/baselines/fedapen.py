"""FedAPEN (Qin et al., KDD 2023): a private and a shared model teach each other, and a mix of
their logits predicts."""

import dataclasses
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from keras_models.network import derive_seed
from keras_models.options import option
from keras_models.personal.forms import LogitMix
from keras_models.personal.parts import Parts
from tff_algos.local_training import divergence
from tff_algos.personal.method import PersonalMethod
from tff_algos.personal.options import ArchitectureOptions
from tff_algos.personal.work import Outcome, PersonalWork, train_parts
from tff_algos.visits import Visit

_BALANCE_STEPS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedApenOptions(ArchitectureOptions):
    holdout_share: float = option(0.05, "Of a client's rows, to refit its mix.", least=0, below=1)
    balance_learning_rate: float = option(0.01, "Rate of that refit's ten steps.", least=0)


class EnsembleWork(PersonalWork):
    def train(self, model: LogitMix, parts: Parts, visit: Visit, held: Collection[str]) -> Outcome:
        visit, holdout = visit.hold_out(self.options.holdout_share)
        balance = self._refit(model, parts, *holdout)

        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Any:
            private = model.network(parts["private"], x, seed)
            shared = model.shared(parts["shared"], x, derive_seed(seed, -1))
            total = private.penalty + shared.penalty
            for own, other in ((private, shared), (shared, private)):
                teacher = tf.stop_gradient(tf.nn.softmax(other.logits))
                total += visit.fit(y, own.logits) + divergence(teacher, own.logits)
            # One term serves both: each model's gradient of it holds the other fixed.
            total += visit.fit(y, balance * private.logits + (1 - balance) * shared.logits)
            return total, {"private": private.statistics, "shared": shared.statistics}

        refitted = parts["balance"]._replace(statistics=(balance,))
        return train_parts(loss, {**parts, "balance": refitted}, visit, held)

    def _refit(self, model: LogitMix, parts: Parts, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Projected gradient descent on the mix's cross-entropy."""
        (balance,), (private, shared) = parts["balance"].statistics, model.logits(parts, x)
        labels, rows = tf.one_hot(y, model.network.classes), tf.cast(tf.size(y), tf.float32)
        for _ in range(_BALANCE_STEPS):
            errors = tf.nn.softmax(shared + balance * (private - shared)) - labels
            slope = tf.math.divide_no_nan(tf.reduce_sum(errors * (private - shared)), rows)
            balance = tf.clip_by_value(balance - self.options.balance_learning_rate * slope, 0, 1)
        return balance


class FedApen(PersonalMethod):
    options_class = FedApenOptions
    form, work_class = LogitMix, EnsembleWork
