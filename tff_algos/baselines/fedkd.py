"""FedKD (Wu et al. 2022, arXiv:2108.13323): a private teacher and a shared student teach each
other, and the student's update travels as a truncated SVD."""

import dataclasses
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from keras_models.base.options import option
from keras_models.core.random import derive_seed
from keras_models.core.structures import Update, size_in_bytes
from keras_models.personalized.baselines import BesideShared
from keras_models.personalized.parts import Parts, project
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.options.rounds import ALL_FEATURES, Feature
from tff_algos.templates.personal import (
    ArchitectureOptions,
    PersonalMethod,
    PersonalWork,
    train_parts,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedKdOptions(ArchitectureOptions):
    first_energy: float = option(
        0.95, "Share of an update's energy that the SVD keeps in round 1.", least=0, below=1
    )
    last_energy: float = option(
        0.98, "Share that it keeps after --energy_rounds.", least=0, below=1
    )
    energy_rounds: int = option(100, "Rounds over which that share rises linearly.", least=1)


class MutualWork(PersonalWork):
    def train(
        self, model: BesideShared, parts: Parts, context: ClientContext, frozen: Collection[str]
    ) -> ClientResult:
        def loss(parts: Parts, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> Any:
            teacher = model.network(parts["private"], x, seed)
            student = model.shared(parts["shared"], x, derive_seed(seed, -1))
            fit = context.loss(y, teacher.logits) + context.loss(y, student.logits)
            distillation = tf.reduce_mean(
                (teacher.features - project(parts, student.features)) ** 2
            )
            for learner, other in ((teacher, student), (student, teacher)):
                soft = tf.stop_gradient(context.task.soft_targets(other.logits))
                distillation += context.task.divergence(soft, learner.logits)
            # The divisor is at least 1, since `fit` soon nears 0 on a client with few rows.
            total = fit + distillation / tf.stop_gradient(tf.maximum(fit, 1.0))
            statistics = {"private": teacher.statistics, "shared": student.statistics}
            return total + teacher.penalty + student.penalty, statistics

        return train_parts(loss, parts, context, frozen)

    def upload(self, before: Parts, after: Parts, context: ClientContext) -> tuple[Any, Any]:
        options = self.options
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


class FedKd(PersonalMethod[FedKdOptions]):
    options_class = FedKdOptions
    form, work_class = BesideShared, MutualWork
    features = ALL_FEATURES - {Feature.COMPRESSION, Feature.SECURE_SUM}
    limitation = "its clients send low-rank factors"
