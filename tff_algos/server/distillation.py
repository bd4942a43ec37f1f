"""Distillation at the server: a student learns from its teachers' logits on the public rows, and
the validation rows decide how much of each resulting task vector it keeps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from keras_models.core.network import Network, Output
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Update, Weights, flatten
from keras_models.merging.rules import MergeRule
from keras_models.tasks.base import Task
from keras_models.tasks.registry import METRICS
from tff_algos.client import loop
from tff_algos.client.context import RoundConfig
from tff_algos.client.step import Groups
from tff_algos.core.tracing import traced
from tff_algos.core.types import ClientResult
from tff_algos.options.distillation import DistillationOptions, TeacherOptions

_AEKD_TOLERANCE = 0.6  # the largest weight of one teacher
_AEKD_STEPS = 30
_DRAWS, _EXPONENTS = 10, (1.0, 5.0, 10.0)
_SCALES = (1.0, 0.5, 0.25, 0.0)  # a scale above 1 could make a variance negative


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
            groups: Groups, statistics: Tensors, batch: Tensors, step_seed: tf.Tensor
        ) -> tuple[tf.Tensor, Tensors]:
            x, teachers, initial = batch
            output = network(Weights(groups["model"], statistics, start.frozen), x, step_seed)
            if task.positions:  # each token or pixel is distilled as a row of its own
                last = teachers.shape.rank - 1
                teachers = tf.transpose(teachers, [0, *range(2, last), 1, last])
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
            compiled=training.is_compiled,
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


def build_rescaling(network: Network, metric: str) -> tff.Computation:
    """Builds a computation that keeps as much of the change from `base` to `moved` as gives the
    best `metric` on labelled rows. It returns those weights and the share that it kept."""

    @traced(network.weight_spec, network.weight_spec, network.rows_spec)
    def rescale(base: Weights, moved: Weights, rows: Tensors) -> tuple[Weights, tf.Tensor]:
        vector = Update.between(base, moved)

        def scaled(scale: tf.Tensor) -> Weights:
            return tf.nest.map_structure(lambda change: scale * change, vector).added_to(base)

        scale = best_candidate(network, scaled, tf.constant(_SCALES), rows, metric)
        return network.constrained(scaled(scale)), scale

    return rescale


def best_candidate(
    network: Network,
    weights_for: Callable[[tf.Tensor], Weights],
    candidates: tf.Tensor,
    rows: Sequence[tf.Tensor],
    metric: str,
) -> tf.Tensor:
    """Returns the candidate with the best `metric` on the rows `(x, y)`. Lower loss breaks ties."""

    @tf.autograph.experimental.do_not_convert  # which would take seconds
    def judge(candidate: tf.Tensor) -> tf.Tensor:
        scores = network.score(weights_for(candidate), *rows)
        score, loss = METRICS[metric].sign * scores[metric], tf.cast(scores["loss"], tf.float64)
        return tf.stack([tf.where(tf.math.is_nan(score), tf.zeros_like(score), score), loss])

    judged = tf.map_fn(judge, candidates, parallel_iterations=1, fn_output_signature=tf.float64)
    score, loss = tf.unstack(judged, 2, axis=1)
    return candidates[tf.argmin(tf.where(score >= tf.reduce_max(score), loss, np.inf))]


def lambda_candidates(sizes: Sequence[int], seed: tf.Tensor) -> tf.Tensor:
    """Returns TAKFL's candidates, [31, prototypes]: equal weights, and 30 draws that give larger
    models larger weights."""
    count = len(sizes)
    # The powers would underflow in float32.
    uniform = tf.random.stateless_uniform([len(_EXPONENTS), _DRAWS, count], seed, dtype=tf.float64)
    beta = 1 - uniform ** (1 / 100)  # Beta(1, 100)
    powers = tf.sort(tf.reshape(beta ** np.reshape(_EXPONENTS, [-1, 1, 1]), [-1, count]), axis=1)
    ranks = np.argsort(np.argsort(sizes, kind="stable"))
    drawn = tf.concat([tf.ones([1, count], tf.float64), tf.gather(powers, ranks, axis=1)], 0)
    return tf.cast(drawn / tf.reduce_sum(drawn, axis=1, keepdims=True), tf.float32)
