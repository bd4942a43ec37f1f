"""The baselines in which a private and a shared model teach each other: FedAPEN and FedKD."""

import dataclasses
from typing import Any

import tensorflow as tf

from keras_models.base.options import option
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, size_in_bytes
from keras_models.personalized.baselines import BesideShared, LogitMix
from keras_models.personalized.parts import Parts, project
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.options.rounds import ALL_FEATURES, Feature
from tff_algos.templates.personal import ArchitectureOptions, PersonalMethod, train_parts
from tff_algos.templates.setting import RunRequest

_BALANCE_STEPS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedApenOptions(ArchitectureOptions):
    holdout_share: float = option(
        0.05, "Share of a client's rows held out to refit its mixing weight.", least=0, below=1
    )
    balance_learning_rate: float = option(
        0.01, "Learning rate of the ten steps that refit the mixing weight.", least=0
    )


class FedApen(PersonalMethod[FedApenOptions]):
    """In FedAPEN (Qin et al., KDD 2023) a mix of both models' logits predicts."""

    options_class = FedApenOptions
    form = LogitMix

    @classmethod
    def resolve_options(cls, options: FedApenOptions, request: RunRequest) -> Any:
        request.population.check_holdout(options.holdout_share)
        return super().resolve_options(options, request)

    @staticmethod
    def train(
        options: Any, model: LogitMix, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        context, (x, y) = context.hold_out(options.holdout_share)
        limit = context.task.rows_at_once
        balance = _refit(model, parts, x[:limit], y[:limit], options.balance_learning_rate)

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


def _refit(model: LogitMix, parts: Parts, x: tf.Tensor, y: tf.Tensor, rate: float) -> tf.Tensor:
    """Refits the mixing weight by projected gradient descent on the mix's loss."""
    (balance,), (private, shared) = parts["balance"].statistics, model.logits(parts, x)
    task, rows = model.network.task, tf.cast(tf.shape(y)[0], tf.float32)
    for _ in range(_BALANCE_STEPS):
        errors = task.loss_gradient(y, shared + balance * (private - shared))
        slope = tf.math.divide_no_nan(tf.reduce_sum(errors * (private - shared)), rows)
        balance = tf.clip_by_value(balance - rate * slope, 0, 1)
    return balance


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedKdOptions(ArchitectureOptions):
    first_energy: float = option(
        0.95, "Share of an update's energy that the SVD keeps in round 1.", least=0, below=1
    )
    last_energy: float = option(
        0.98, "Share that it keeps after --energy_rounds.", least=0, below=1
    )
    energy_rounds: int = option(100, "Rounds over which that share rises linearly.", least=1)


class FedKd(PersonalMethod[FedKdOptions]):
    """In FedKD (Wu et al. 2022, arXiv:2108.13323) the shared update travels as a truncated SVD."""

    options_class = FedKdOptions
    form = BesideShared
    features = ALL_FEATURES - {Feature.COMPRESSION, Feature.SECURE_SUM}
    limitation = "its clients send low-rank factors"

    @staticmethod
    def train(
        options: Any, model: BesideShared, parts: Parts, context: ClientContext, frozen: set[str]
    ) -> ClientResult:
        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Any:
            teacher = model.network(parts["private"], x, seed)
            student = model.shared(parts["shared"], x, derive_seed(seed, -1))
            fit = context.loss(y, teacher.logits) + context.loss(y, student.logits)
            gaps = teacher.features - project(parts, student.features)
            distillation = tf.reduce_mean(gaps**2)
            for learner, other in ((teacher, student), (student, teacher)):
                soft = tf.stop_gradient(context.task.soft_targets(other.logits))
                distillation += context.task.divergence(soft, learner.logits)
            # The divisor is at least 1, since `fit` soon nears 0 on a client with few rows.
            total = fit + distillation / tf.stop_gradient(tf.maximum(fit, 1.0))
            statistics = {"private": teacher.statistics, "shared": student.statistics}
            return total + teacher.penalty + student.penalty, statistics

        return train_parts(loss, parts, context, frozen)

    @staticmethod
    def upload(options: Any, before: Parts, after: Parts, context: ClientContext) -> Any:
        progress = tf.minimum(tf.cast(context.round, tf.float32) / options.energy_rounds, 1.0)
        energy = options.first_energy + progress * (options.last_energy - options.first_energy)
        update = Update.between(before["shared"], after["shared"])
        sent = [truncated(tensor, energy) for tensor in update.trainable]
        tensors, counts = zip(*sent, strict=True)
        size = 4 * tf.add_n(counts) + size_in_bytes(update.statistics)
        return {"shared": update._replace(trainable=tensors)}, size


def truncated(tensor: tf.Tensor, energy: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the tensor as the server rebuilds it from its truncated SVD, and how many numbers
    were sent. It is sent whole if its factors would be no smaller."""
    whole = tf.constant(tensor.shape.num_elements(), tf.int64)
    if tensor.shape.rank < 2:
        return tensor, whole
    matrix = tf.reshape(tensor, [-1, tensor.shape[-1]])
    values, left, right = tf.linalg.svd(matrix)
    kept = tf.cumsum(values**2, exclusive=True) < energy * tf.reduce_sum(values**2)
    count = tf.math.count_nonzero(kept) * (sum(matrix.shape) + 1)
    rebuilt = tf.matmul(left * tf.where(kept, values, 0.0), right, transpose_b=True)
    smaller = (count < whole) & tf.reduce_all(tf.math.is_finite(values))
    return tf.where(smaller, tf.reshape(rebuilt, tensor.shape), tensor), tf.minimum(count, whole)
