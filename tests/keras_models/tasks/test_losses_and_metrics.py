import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, rel_entr, softmax
from sklearn import metrics

from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.tasks.registry import build_task, for_task

RANDOM = np.random.default_rng(0)
LOGITS, OTHER = np.float32(RANDOM.normal(0, 2, (2, 60, 3)).round(1))  # with ties
MEAN, SCALE = np.float32([3e5, -2, 0.01]), np.float32([5e4, 1, 0.002])
UNITS = {"kind": "regression", "mean": MEAN.tolist(), "scale": SCALE.tolist()}
CLASSES = np.int32(RANDOM.integers(3, size=60))
NUMBERS, LABELS = MEAN + SCALE * OTHER, np.float32(LOGITS + OTHER > 0)
KNOWN = RANDOM.random((60, 3)) > 0.2


def scores(task, targets, logits):
    actual = task.scores(task.measure(tf.constant(targets), task.predict(tf.constant(logits))))
    return {name: actual[name].numpy() for name in task.metrics if name in actual}


def by_column(metric, targets, outputs):
    return np.mean(
        [metric(y[k], p[k]) for y, p, k in zip(targets.T, outputs.T, KNOWN.T, strict=True)]
    )


@pytest.mark.filterwarnings("ignore:The y_")
@pytest.mark.parametrize("classes", [2, 3])
def test_the_scores_of_probabilities_are_scikit_learns(classes):
    y, logits = CLASSES % classes, LOGITS[:, :classes] + 0.01 * OTHER[:, :classes]
    actual, p = scores(build_task(None, classes), y, logits), softmax(logits, axis=1)
    assert actual["log_loss"] == pytest.approx(metrics.log_loss(y, p), 1e-5)
    assert actual["brier"] == pytest.approx(metrics.brier_score_loss(y, p), 1e-5)
    bins, right = np.digitize(p.max(1), np.linspace(0, 1, 16), right=True), p.argmax(1) == y
    gaps = [abs(right[bins == b].mean() - p.max(1)[bins == b].mean()) for b in bins]
    assert actual["calibration_error"] == pytest.approx(np.mean(gaps), 1e-5)


def test_regression_scores_are_scikit_learns_on_the_known_targets():
    actual = scores(build_task(UNITS, 3), np.where(KNOWN, NUMBERS, np.nan), LOGITS)
    references = {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    expected = {n: by_column(f, NUMBERS, MEAN + SCALE * LOGITS) for n, f in references.items()}
    assert actual == pytest.approx(expected, 1e-5)


def test_multilabel_scores_are_scikit_learns_on_the_known_labels():
    actual = scores(build_task({"kind": "multilabel"}, 3), np.where(KNOWN, LABELS, np.nan), LOGITS)
    expected = {
        "micro_f1": metrics.f1_score(LABELS[KNOWN], LOGITS[KNOWN] > 0),
        "macro_f1": by_column(metrics.f1_score, LABELS, LOGITS > 0),
        "auc": by_column(metrics.roc_auc_score, LABELS, LOGITS),
        "log_loss": metrics.log_loss(LABELS[KNOWN], expit(LOGITS[KNOWN])),
    }
    assert actual == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "loss", "reference"),
    [
        ("regression", None, "mean_squared_error"),
        ("regression", "huber", "huber"),
        ("regression", "keras.losses:LogCosh", "log_cosh"),
        ("multilabel", None, "binary_crossentropy"),
        ("multilabel", "binary_focal_crossentropy", "binary_focal_crossentropy"),
        ("classification", None, "categorical_crossentropy"),
        ("classification", "categorical_focal_crossentropy", "categorical_focal_crossentropy"),
    ],
)
def test_each_loss_is_keras(kind, loss, reference):
    targets, truth, outputs = {
        "regression": (OTHER, OTHER, LOGITS),
        "multilabel": (LABELS, LABELS, expit(LOGITS)),
        "classification": (CLASSES, np.eye(3, dtype="f")[CLASSES], softmax(LOGITS, axis=1)),
    }[kind]
    task = build_task({"kind": kind, "loss": loss}, 3)
    actual = task.loss(tf.constant(targets), tf.constant(LOGITS))
    expected = getattr(keras.losses, reference)(truth, outputs)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("loss", [None, "mse", "mae"])
def test_a_regression_loss_is_the_same_in_every_unit(loss):
    actual = build_task({**UNITS, "loss": loss}, 3).loss(tf.constant(NUMBERS), tf.constant(LOGITS))
    expected = keras.losses.get(loss or "mse")(OTHER, LOGITS)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("loss", [None, "mse", lambda y, out: tf.reduce_mean((y - out) ** 2, 1)])
@pytest.mark.parametrize("kind", ["regression", "multilabel"])
def test_a_missing_target_has_no_gradient(kind, loss):
    targets = tf.constant(np.where(KNOWN, LABELS + 0.0, np.nan))
    logits = tf.constant(LOGITS + 0.05)
    slopes = build_task({"kind": kind, "loss": loss}, 3).loss_gradient(targets, logits).numpy()
    assert np.isfinite(slopes).all() and ((slopes != 0) == KNOWN).all()


@pytest.mark.parametrize(
    ("kind", "loss", "message"),
    [
        ("regression", "hubert", "huber"),
        ("regression", "binary_crossentropy", "not for regression"),
        ("multilabel", "categorical_crossentropy", "not for several labels"),
        ("classification", "absent_module:loss", "Can't import"),
        ("classification", lambda y, out: y + out, "fails on classification"),
        ("regression", lambda y, out: y, "no gradient"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused_before_training(kind, loss, message):
    with pytest.raises(InputError, match=message):
        build_task({"kind": kind, "loss": loss}, 3).check_loss()


def test_labels_are_distilled_and_averaged_as_pairs_of_classes():
    task, (p, q) = build_task({"kind": "multilabel"}, 3), expit(np.stack([OTHER, LOGITS]) / 2)
    actual = task.divergence(task.soft_targets(OTHER, 2.0), LOGITS, 2.0).numpy()
    assert actual == pytest.approx(4 * np.mean(rel_entr(p, q) + rel_entr(1 - p, 1 - q)), 1e-4)
    mean = task.average(tf.constant([OTHER / 2, LOGITS / 2]), tf.constant([0.25, 0.75]))
    np.testing.assert_allclose(expit(mean), 0.25 * p + 0.75 * q, atol=1e-6)


def test_a_model_with_one_sigmoid_unit_keeps_its_loss():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, "sigmoid")])
    task = Network(for_task(lambda: model, None, lambda _, logits: 0 * logits[:, 0] + 7)()).task
    assert (
        task.outputs == 2
        and (task.loss(CLASSES % 2, tf.constant(LOGITS[:, :2])) == 7).numpy().all()
    )
