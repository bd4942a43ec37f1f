"""How several client models become one teacher, and the losses that a student learns by."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_models.core.network import Output
from tff_algos.client.loop import cross_entropy, divergence
from tff_algos.templates.distillation.options import TeacherOptions

_AEKD_TOLERANCE = 0.6  # the most that one teacher may weigh
_AEKD_STEPS = 30


class DistillationBatch(NamedTuple):
    """A batch of public rows, as the teachers and the student saw it."""

    teachers: tf.Tensor  # logits, [rows, teachers, classes]
    priors: tf.Tensor  # [teachers], summing to 1
    own: tf.Tensor  # the student's logits before it distils, [rows, classes]
    adapter: Any  # AMTML-KD's weights, which train with the student


class Objective(NamedTuple):
    loss: Callable[[Output, DistillationBatch], tf.Tensor]
    has_adapter: bool = False


def new_adapter(teachers: tf.Tensor, width: int) -> dict[str, tf.Tensor]:
    return {"factors": tf.zeros([teachers, width]), "scale": tf.ones([width])}


def distillation_loss(
    options: TeacherOptions, self_weight: float = 0, self_temperature: float = 1
) -> Objective:
    """`T² · KL(teacher ‖ student) + γ · T_s² · KL(the student's own start ‖ student)`"""

    def loss(student: Output, lesson: DistillationBatch) -> tf.Tensor:
        target = soft_target(options.teachers, student, lesson, options.temperature)
        total = divergence(target, student.logits, options.temperature)
        if self_weight:
            own = tf.nn.softmax(lesson.own / self_temperature)
            total += self_weight * divergence(own, student.logits, self_temperature)
        return total

    return Objective(loss, has_adapter=options.teachers == "amtml")


def consensus_loss(dissent_weight: float) -> Objective:
    """FedET's: cross-entropy on the confident consensus, and a little KL towards its dissenters."""

    def loss(student: Output, lesson: DistillationBatch) -> tf.Tensor:
        probabilities, weights = tf.nn.softmax(lesson.teachers), _confidence(lesson)
        consensus = tf.argmax(_mix(weights, probabilities), axis=1)
        dissents = tf.not_equal(tf.argmax(probabilities, axis=2), consensus[:, None])
        # All zeros on a row without a dissenter, which then adds nothing.
        dissent = _mix(_normalised(tf.where(dissents, weights, 0.0)), probabilities)
        return cross_entropy(consensus, student.logits) + dissent_weight * divergence(
            dissent, student.logits
        )

    return Objective(loss)


def soft_target(
    rule: str, student: Output, lesson: DistillationBatch, temperature: float
) -> tf.Tensor:
    """Probabilities, [rows, classes]."""
    softened = lesson.teachers / temperature
    if rule in ("mean", "confidence"):
        return tf.nn.softmax(
            _mix(lesson.priors if rule == "mean" else _confidence(lesson), softened)
        )
    probabilities = tf.nn.softmax(softened)
    if rule == "aekd":
        gradients = tf.nn.softmax(student.logits / temperature)[:, None] - probabilities
        return _mix(tf.stop_gradient(_least_conflict(gradients)), probabilities)
    features = tf.stop_gradient(student.features) * lesson.adapter["scale"]
    affinity = tf.matmul(features, lesson.adapter["factors"], transpose_b=True)
    return _mix(tf.nn.softmax(affinity + tf.math.log(lesson.priors)), probabilities)


def _mix(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(weights[..., None] * values, axis=1)


def _normalised(weights: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(weights, tf.reduce_sum(weights, axis=-1, keepdims=True))


def _confidence(lesson: DistillationBatch) -> tf.Tensor:
    """The variance of each teacher's prediction on each row (Cho et al. 2022)."""
    variance = tf.math.reduce_variance(tf.nn.softmax(lesson.teachers), axis=2)
    return _normalised((variance + 1e-12) * lesson.priors)


def _least_conflict(gradients: tf.Tensor) -> tf.Tensor:
    """AE-KD (Du et al. 2020): the convex weights, none above the tolerance, whose mix of the
    teachers' gradients on the logits is shortest. By Frank-Wolfe."""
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
