"""Distillation at the server: a student learns from its teachers' logits on the public rows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network, Output
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights, flatten
from keras_models.merging.rules import MergeRule
from keras_models.tasks.base import Task
from tff_algos.client import loop
from tff_algos.client.context import RoundConfig
from tff_algos.core.types import ClientResult
from tff_algos.options.distillation import DistillationOptions, TeacherOptions

_AEKD_TOLERANCE = 0.6  # the largest weight of one teacher
_AEKD_STEPS = 30


class DistillationBatch(NamedTuple):
    """The teachers' and the student's predictions on a batch of public rows."""

    teachers: tf.Tensor  # logits, [rows, teachers, classes]
    priors: tf.Tensor  # [teachers], summing to 1
    initial: tf.Tensor  # the student's logits before it distils, [rows, classes]
    adapter: dict[str, tf.Tensor]  # AMTML-KD's weights, if they are trained


class Objective(NamedTuple):
    """What a student minimises, and how its task vector is sparsified afterwards."""

    loss: Callable[[Task, Output, DistillationBatch], tf.Tensor]
    has_adapter: bool = False
    rule: MergeRule = MergeRule()


def build_distillation(
    network: Network, objective: Objective, options: DistillationOptions, training: RoundConfig
) -> tff.Computation:
    """Builds a computation that trains one student with a fresh Adam.

    It takes the student's weights; the public inputs with the teachers' and the student's logits on
    them; a weight for each teacher; and the (round, student, job) from which its seed derives. It
    returns the sparsified task vector, flattened.
    """
    # Without the options that it does not read, more runs can share this graph.
    task, options = network.task, dataclasses.replace(options.only(DistillationOptions), lambdas=())
    logits_spec = tf.TensorSpec([None, *task.positions, network.classes])
    rows_spec = network.input_spec, tf.TensorSpec([None, *logits_spec.shape]), logits_spec

    @training.computation(network.weight_spec, rows_spec, tf.TensorSpec([None]), [tf.int32] * 3)
    def distill(
        training: RoundConfig, start: Weights, rows: Tensors, priors: tf.Tensor, job: Tensors
    ) -> tf.Tensor:
        seed = derive_seed(training.seed, job[0], -2, job[1], job[2])
        priors /= tf.reduce_sum(priors)

        def loss(
            groups: loop.Groups, statistics: Tensors, batch: Tensors, step_seed: tf.Tensor
        ) -> tuple[tf.Tensor, Tensors]:
            x, teachers, initial = batch
            output = network(Weights(groups["model"], statistics, start.frozen), x, step_seed)
            if task.positions:  # each token is distilled as a row of its own
                teachers = tf.transpose(teachers, [0, 2, 1, 3])
                logits, features, teachers, initial = (
                    task.by_prediction(x, values)
                    for values in (output.logits, output.features, teachers, initial)
                )
                output = output._replace(logits=logits, features=features)
            predictions = DistillationBatch(teachers, priors, initial, groups.get("adapter", {}))
            return objective.loss(task, output, predictions) + output.penalty, output.statistics

        groups: dict[str, object] = {"model": start.trainable}
        if objective.has_adapter:
            factors = tf.zeros([tf.size(priors), network.width])
            groups["adapter"] = {"factors": factors, "scale": tf.ones([network.width])}
        adam = tff.learning.optimizers.build_adam(options.distill_learning_rate)
        trained = loop.train(
            loss,
            groups,
            start.statistics,
            rows,
            optimizers=dict.fromkeys(groups, adam),
            epochs=options.distill_epochs,
            batch_size=options.distill_batch_size,
            seed=seed,
            strategy=training.strategy,
        )
        vector = Update.between(start, ClientResult.of(trained, start).weights)
        sparse = objective.rule.sparsify(vector.trainable, derive_seed(seed, -1))
        return flatten(vector._replace(trainable=sparse))

    return distill


def distillation_loss(
    options: TeacherOptions, self_weight: float = 0, self_temperature: float = 1
) -> Objective:
    """Returns `T² · KL(teacher ‖ student) + γ · T_s² · KL(initial student ‖ student)`."""
    rule, temperature = options.teachers, options.temperature

    def loss(task: Task, student: Output, batch: DistillationBatch) -> tf.Tensor:
        target = soft_target(task, rule, student, batch, temperature)
        total = task.divergence(target, student.logits, temperature)
        if self_weight:
            initial = task.soft_targets(batch.initial, self_temperature)
            total += self_weight * task.divergence(initial, student.logits, self_temperature)
        return total

    return Objective(loss, has_adapter=rule == "amtml")


def consensus_loss(dissent_weight: float) -> Objective:
    """Returns FedET's loss: cross-entropy on the teachers' confidence-weighted vote, plus a KL term
    towards the teachers that disagree with it."""

    def loss(task: Task, student: Output, batch: DistillationBatch) -> tf.Tensor:
        probabilities, weights = tf.nn.softmax(batch.teachers), _confidence(batch)
        consensus = tf.argmax(_mix(weights, probabilities), axis=1)
        dissents = tf.not_equal(tf.argmax(probabilities, axis=2), consensus[:, None])
        # A row on which no teacher disagrees gets a target of zeros, which adds no loss.
        dissent = _mix(_normalised(tf.where(dissents, weights, 0.0)), probabilities)
        fit = loop.cross_entropy(consensus, student.logits)
        return fit + dissent_weight * task.divergence(dissent, student.logits)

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
