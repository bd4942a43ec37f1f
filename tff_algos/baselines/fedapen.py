"""FedAPEN (Qin et al., KDD 2023): a private and a shared model teach each other, and a mix of
their logits predicts."""

import dataclasses
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from keras_models.base.options import option
from keras_models.core.random import derive_seed
from keras_models.personalized.baselines import LogitMix
from keras_models.personalized.parts import Parts
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.templates.personal import (
    ArchitectureOptions,
    PersonalMethod,
    PersonalWork,
    train_parts,
)

_BALANCE_STEPS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedApenOptions(ArchitectureOptions):
    holdout_share: float = option(
        0.05, "Share of a client's rows held out to refit its mixing weight.", least=0, below=1
    )
    balance_learning_rate: float = option(
        0.01, "Learning rate of the ten steps that refit the mixing weight.", least=0
    )


class EnsembleWork(PersonalWork):
    def train(
        self, model: LogitMix, parts: Parts, context: ClientContext, frozen: Collection[str]
    ) -> ClientResult:
        context, (x, y) = context.hold_out(self.options.holdout_share)
        limit = context.task.rows_at_once
        balance = self._refit(model, parts, x[:limit], y[:limit])

        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Any:
            private = model.network(parts["private"], x, seed)
            shared = model.shared(parts["shared"], x, derive_seed(seed, -1))
            total = private.penalty + shared.penalty
            for logits, other in ((private.logits, shared), (shared.logits, private)):
                teacher = tf.stop_gradient(context.task.soft_targets(other.logits))
                total += context.loss(y, logits) + context.task.divergence(teacher, logits)
            # The mix's loss is added once, since each model's gradient holds the other fixed.
            total += context.loss(y, balance * private.logits + (1 - balance) * shared.logits)
            return total, {"private": private.statistics, "shared": shared.statistics}

        refitted = parts["balance"]._replace(statistics=(balance,))
        return train_parts(loss, {**parts, "balance": refitted}, context, frozen)

    def _refit(self, model: LogitMix, parts: Parts, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Refits the mixing weight by projected gradient descent on the mix's loss."""
        (balance,), (private, shared) = parts["balance"].statistics, model.logits(parts, x)
        task, rows = model.network.task, tf.cast(tf.shape(y)[0], tf.float32)
        for _ in range(_BALANCE_STEPS):
            errors = task.loss_gradient(y, shared + balance * (private - shared))
            slope = tf.math.divide_no_nan(tf.reduce_sum(errors * (private - shared)), rows)
            balance = tf.clip_by_value(balance - self.options.balance_learning_rate * slope, 0, 1)
        return balance


class FedApen(PersonalMethod[FedApenOptions]):
    options_class = FedApenOptions
    form, work_class = LogitMix, EnsembleWork
