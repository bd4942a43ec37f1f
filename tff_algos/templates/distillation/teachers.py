"""Combines several client models into one teacher, and defines the student's losses."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_models.core.network import Output
from keras_models.tasks.base import Task
from tff_algos.client.loop import cross_entropy
from tff_algos.templates.distillation.options import TeacherOptions

_AEKD_TOLERANCE = 0.6  # the largest weight of one teacher
_AEKD_STEPS = 30


class DistillationBatch(NamedTuple):
    """The teachers' and the student's predictions on a batch of public rows."""

    teachers: tf.Tensor  # logits, [rows, teachers, classes]
    priors: tf.Tensor  # [teachers], summing to 1
    initial: tf.Tensor  # the student's logits before it distils, [rows, classes]
    adapter: dict[str, tf.Tensor]  # AMTML-KD's weights, if they are trained


class Objective(NamedTuple):
    loss: Callable[[Task, Output, DistillationBatch], tf.Tensor]
    has_adapter: bool = False


def new_adapter(teachers: tf.Tensor, width: int) -> dict[str, tf.Tensor]:
    return {"factors": tf.zeros([teachers, width]), "scale": tf.ones([width])}


def distillation_loss(
    options: TeacherOptions, self_weight: float = 0, self_temperature: float = 1
) -> Objective:
    """Returns `T² · KL(teacher ‖ student) + γ · T_s² · KL(initial student ‖ student)`."""

    def loss(task: Task, student: Output, batch: DistillationBatch) -> tf.Tensor:
        target = soft_target(task, options.teachers, student, batch, options.temperature)
        total = task.divergence(target, student.logits, options.temperature)
        if self_weight:
            initial = task.soft_targets(batch.initial, self_temperature)
            total += self_weight * task.divergence(initial, student.logits, self_temperature)
        return total

    return Objective(loss, has_adapter=options.teachers == "amtml")


def consensus_loss(dissent_weight: float) -> Objective:
    """Returns FedET's loss: cross-entropy on the teachers' confidence-weighted vote, plus a KL term
    towards the teachers that disagree with it."""

    def loss(task: Task, student: Output, batch: DistillationBatch) -> tf.Tensor:
        probabilities, weights = tf.nn.softmax(batch.teachers), _confidence(batch)
        consensus = tf.argmax(_mix(weights, probabilities), axis=1)
        dissents = tf.not_equal(tf.argmax(probabilities, axis=2), consensus[:, None])
        # All zeros on a row without a dissenter, which then adds nothing.
        dissent = _mix(_normalised(tf.where(dissents, weights, 0.0)), probabilities)
        return cross_entropy(consensus, student.logits) + dissent_weight * task.divergence(
            dissent, student.logits
        )

    return Objective(loss)


def soft_target(
    task: Task, rule: str, student: Output, batch: DistillationBatch, temperature: float
) -> tf.Tensor:
    """Returns the teachers' combined soft targets, [rows, outputs]."""
    if rule in ("mean", "confidence"):
        weights = batch.priors if rule == "mean" else _confidence(batch)
        return task.soft_targets(_mix(weights, task.soften(batch.teachers, temperature)))
    probabilities = task.soft_targets(batch.teachers, temperature)
    if rule == "aekd":
        gradients = task.soft_targets(student.logits, temperature)[:, None] - probabilities
        return _mix(tf.stop_gradient(_least_conflict(gradients)), probabilities)
    features = tf.stop_gradient(student.features) * batch.adapter["scale"]
    affinity = tf.matmul(features, batch.adapter["factors"], transpose_b=True)
    return _mix(tf.nn.softmax(affinity + tf.math.log(batch.priors)), probabilities)


def _mix(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(weights[..., None] * values, axis=1)


def _normalised(weights: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(weights, tf.reduce_sum(weights, axis=-1, keepdims=True))


def _confidence(batch: DistillationBatch) -> tf.Tensor:
    """Weighs each teacher on each row by the variance of its probabilities (Cho et al. 2022)."""
    variance = tf.math.reduce_variance(tf.nn.softmax(batch.teachers), axis=2)
    return _normalised((variance + 1e-12) * batch.priors)


def _least_conflict(gradients: tf.Tensor) -> tf.Tensor:
    """Returns the convex weights, none above the tolerance, that minimise the norm of the teachers'
    combined gradient on the logits (AE-KD, Du et al. 2020). It uses the Frank-Wolfe method."""
    gram = tf.einsum("rac,rbc->ab", gradients, gradients)
    count = tf.cast(tf.shape(gram)[0], tf.float32)
    cap = tf.maximum(_AEKD_TOLERANCE, 1 / count)

    def improve(step: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        slope = tf.linalg.matvec(gram, weights)
        ranks = tf.cast(tf.math.invert_permutation(tf.argsort(slope)), tf.float32)
        direction = tf.clip_by_value(1 - cap * ranks, 0, cap) - weights
        curvature = tf.reduce_sum(direction * tf.linalg.matvec(gram, direction))
        length = tf.math.divide_no_nan(-tf.reduce_sum(direction * slope), curvature)
        moved = weights + tf.clip_by_value(length, 0, 1) * direction
        return step + 1, tf.ensure_shape(moved, weights.shape)

    gram, start = tf.stop_gradient(gram), tf.ones(tf.shape(gram)[:1]) / count
    return tf.while_loop(lambda step, _: step < _AEKD_STEPS, improve, (0, start))[1]
