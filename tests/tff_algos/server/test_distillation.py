import numpy as np
import pytest
import tensorflow as tf
from scipy.optimize import minimize
from scipy.special import log_softmax, rel_entr, softmax

from keras_models.core.network import Output
from keras_models.tasks.classification import Classification
from support import models
from tff_algos.server import distillation

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(0, 3, (12, 3, 4)).astype(np.float32)
LOGITS[0] = [9, 0, 0, 0]  # a row without a dissenter
TASK = Classification(3)
STUDENT = Output(*(RANDOM.normal(size=(12, n)).astype(np.float32) for n in (4, 5)), (), 0)
ADAPTER = {
    "factors": np.float32(RANDOM.normal(size=(3, 5))),
    "scale": np.float32(RANDOM.normal(size=5)),
}
LESSON = tf.nest.map_structure(
    tf.constant,
    distillation.DistillationBatch(LOGITS, np.float32([1 / 3] * 3), STUDENT.logits, ADAPTER),
)
CONFIDENCE = softmax(LOGITS, 2).var(2) / softmax(LOGITS, 2).var(2).sum(1, keepdims=True)


def target(rule):
    return distillation.soft_target(TASK, rule, STUDENT, LESSON, 2.0).numpy()


def test_mean_and_confidence_mix_logits():
    models.assert_close(target("mean"), softmax(LOGITS.mean(1) / 2, 1))
    models.assert_close(
        target("confidence"), softmax(np.einsum("rt,rtc->rc", CONFIDENCE, LOGITS) / 2, 1)
    )


def test_amtml_weighs_teachers_row_by_row_from_the_students_features():
    weights = softmax((STUDENT.features * ADAPTER["scale"]) @ ADAPTER["factors"].T, 1)
    models.assert_close(target("amtml"), np.einsum("rt,rtc->rc", weights, softmax(LOGITS / 2, 2)))


def test_aekd_finds_the_weights_that_scipy_does():
    soft = softmax(LOGITS.astype(float) / 2, 2)
    gradients = softmax(STUDENT.logits / 2, 1)[:, None] - soft
    best = minimize(
        lambda w: np.sum(np.einsum("t,rtc->rc", w, gradients) ** 2),
        np.full(3, 1 / 3),
        bounds=[(0, 0.6)] * 3,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
    ).x
    assert np.ptp(best) > 0.05
    models.assert_close(target("aekd"), np.einsum("t,rtc->rc", best, soft), 2e-3)


def test_fedets_loss_agrees_with_numpy_also_without_a_dissenter():
    soft, losses = softmax(LOGITS, 2), []
    for row, student in enumerate(STUDENT.logits):
        label = (CONFIDENCE[row] @ soft[row]).argmax()
        losses.append(-log_softmax(student)[label])
        if (dissents := soft[row].argmax(1) != label).any():
            mean = np.average(soft[row][dissents], 0, CONFIDENCE[row][dissents])
            losses[-1] += 0.1 * rel_entr(mean, softmax(student)).sum()
    assert distillation.consensus_loss(0.1).loss(TASK, STUDENT, LESSON).numpy() == pytest.approx(
        np.mean(losses), 1e-5
    )
