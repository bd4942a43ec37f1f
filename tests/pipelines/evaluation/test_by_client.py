import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from keras_models.architectures.spec import ModelSpec
from keras_models.core.network import Network
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel
from keras_models.tasks import histogram
from keras_models.tasks.registry import counted_clients
from pipelines.evaluation import scores
from pipelines.evaluation.scores import client_interval
from tff_algos.analytics.evaluation import build_evaluation


@pytest.fixture(scope="module")
def scored():
    """Sixty clients of 100 rows and one with two positives, under a model that is too sure."""
    random, network = np.random.default_rng(0), Network(ModelSpec("linear", (1,), 2).build())
    weights = network.get_weights()
    weights = weights._replace(trainable=[np.float32([[0, 3]]), np.zeros(2, "f")])
    x = np.float32(random.normal(size=(61, 100, 1)))
    y = np.int32(random.uniform(size=(61, 100)) < expit(1.5 * x[..., 0]))
    y[60] = x[60, :, 0] <= np.sort(x[60, :, 0])[1]
    predictor = SingleModel(network, adapt=False)
    evaluate = build_evaluation(predictor, np.ones(2), detailed=True)
    result = evaluate(
        Parameters(weights, {"label_mix": np.ones(2, "f")}), [*zip(x, y, strict=True)]
    )
    return scores.by_client(network.task, result, range(61), "ab"), x[..., 0], y


def test_a_client_with_few_rows_of_a_class_is_flagged_and_left_out_of_the_mean(scored):
    figures, x, y = scored
    rare = figures["clients"][60]
    assert (rare["examples"], rare["rarest_class"], rare["auc"]) == (100, 2, 0)
    assert "auc" in rare["flagged"] and "flagged" not in figures["clients"][0]
    assert figures["auc"] == pytest.approx(np.mean([*map(metrics.roc_auc_score, y[:60], x[:60])]))
    assert figures["accuracy"] == pytest.approx(np.mean((x > 0) == y))
    assert counted_clients({0: rare, 1: rare, 2: figures["clients"][0]}, "auc").keys() == {0, 1, 2}


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "auc", "log_loss", "brier"])
def test_intervals_are_as_wide_as_the_spread_of_like_clients(scored, metric):
    clients = [*scored[0]["clients"].values()][:60]
    values = np.array([client[metric] for client in clients])
    low, high = np.transpose([client["intervals"][metric] for client in clients])
    assert np.mean((low < values.mean()) & (values.mean() < high)) >= 0.88
    assert np.mean(high - low) == pytest.approx(4 * values.std(), rel=0.3)


def test_a_perfect_score_on_few_rows_has_a_wide_interval():
    client = {"auc": 1.0, "accuracy": 1.0, "r2": 0.5, "examples": 10, "rarest_class": 2}
    assert client_interval("accuracy", client, 0.0) == pytest.approx([0.7225, 1], abs=1e-4)
    assert client_interval("auc", client, 0.0) == pytest.approx([0.3424, 1], abs=1e-4)
    low, high = client_interval("r2", client, 0.4)
    assert low < 0 and 0.5 < high < 1


def test_the_calibration_sums_give_the_curves_and_the_temperature(scored):
    figures, x, y = scored
    counts, p = np.array(figures["calibration"]["histogram"]), expit(3.0 * x.ravel())
    false, true = histogram.roc(counts)
    assert -np.trapezoid(true, false) == pytest.approx(
        metrics.roc_auc_score(y.ravel(), p), abs=1e-3
    )
    stated, seen = histogram.reliability(counts, 2)
    halves = p < np.median(p), p > np.median(p)
    assert stated == pytest.approx([p[half].mean() for half in halves], abs=0.01)
    assert seen == pytest.approx([y.ravel()[half].mean() for half in halves], abs=0.01)
    index = [*histogram.TEMPERATURES].index(2)
    halved = softmax(np.stack([0 * x.ravel(), 1.5 * x.ravel()], 1), axis=1)
    losses = figures["calibration"]["log_loss_by_temperature"]
    assert losses[index] == pytest.approx(metrics.log_loss(y.ravel(), halved), rel=1e-4)
    assert abs(np.argmin(losses) - index) <= 1
