import numpy as np
import pytest
import tensorflow as tf
from scipy.special import huber, softmax
from sklearn.metrics import f1_score, jaccard_score, r2_score

from keras_models.tasks.forecast import Forecast
from keras_models.tasks.segmentation import Segmentation
from keras_models.tasks.series import window_targets


def test_a_forecast_is_scored_in_the_users_unit_beside_the_last_value_and_season(random):
    series = np.float32(random.normal(100, 20, (9, 11)) * np.arange(1, 10)[:, None])
    history, future, logits = series[:, :6], series[:, 6:], np.float32(random.normal(size=(9, 5)))
    task = Forecast(5, {"history": "load"})
    targets, prediction = window_targets(future, history, 3), task.predict(logits)
    level, scale = history.mean(axis=1)[:, None], history.std(axis=1)[:, None]

    exported = task.with_inputs(prediction, {"load": history})["prediction"]
    np.testing.assert_allclose(exported, level + scale * logits, rtol=1e-5)
    scores = task.scores(task.measure(targets, prediction))
    for prefix, values in (("", exported.numpy()), ("seasonal_", history[:, [3, 4, 5, 3, 4]])):
        expected = {
            "rmse": np.sqrt(np.mean((values - future) ** 2)),
            "mae": np.mean(abs(values - future)),
            "r2": r2_score(future.ravel(), values.ravel()),
        }
        assert {m: float(scores[prefix + m]) for m in expected} == pytest.approx(expected, 1e-4)
    assert (task.guess(targets, np.zeros(0))["prediction"].numpy() == history[:, -1:]).all()
    losses = 2 * huber(0.5, logits - (future - level) / scale).mean(axis=1)
    np.testing.assert_allclose(task.default_loss(targets, logits), losses, rtol=1e-4)


def test_dice_pools_the_labelled_pixels_and_leaves_out_the_background(random):
    masks, logits = random.integers(-1, 3, (4, 5, 6)), np.float32(random.normal(size=(4, 5, 6, 3)))
    task, known = Segmentation(3, {"size": (5, 6)}), masks >= 0
    targets = tf.constant(masks, tf.int32)
    scores = task.scores(task.measure(targets, task.predict(logits)))
    for name, metric in (("dice", f1_score), ("iou", jaccard_score)):
        expected = metric(masks[known], logits.argmax(-1)[known], labels=[1, 2], average="macro")
        assert float(scores[name]) == pytest.approx(expected)

    chances, truth = softmax(logits[0][known[0]], axis=1), np.eye(3)[masks[0][known[0]]]
    dice = (2 * (chances * truth).sum(0) + 1) / ((chances + truth).sum(0) + 1)
    loss = -np.log(chances[truth == 1]).mean() + 1 - dice[1:].mean()
    assert float(task.default_loss(targets, logits)[0]) == pytest.approx(loss, 1e-5)
