import numpy as np
import pytest
import tensorflow as tf

from keras_models.predictors.base import with_fixed
from support import styled
from tff_algos import runtime
from tff_algos.analytics.adaptation import AdaptationFitter, FittingClients
from tfx_artifacts.export.signatures import Routes


@pytest.fixture(scope="module")
def predictor():
    return styled.predictor()


@pytest.fixture(scope="module")
def fit(predictor):
    fitter = AdaptationFitter(predictor)

    def fit(training, validation, sureness=1.0, extra=(), **kind):
        clients = [styled.client(seed, **kind) for seed in range(training + validation)]
        parameters = styled.parameters(predictor, sureness)
        roles = FittingClients([*extra, *clients[:training]], clients[training:])
        adaptation, report = fitter.fit(parameters, roles)
        return with_fixed(parameters, adaptation=adaptation), report

    return fit


@pytest.fixture(scope="module")
def gains(predictor):
    """Returns each client's accuracy under `zero_shot`, less that under `serving_default`."""
    both = [
        tf.function(call, autograph=False) for call in (predictor.zero_shot, predictor.each_row)
    ]

    def gains(parameters, seeds, **kind):
        def gain(x, y):
            right = [np.argmax(call(parameters, x)["probabilities"], 1) == y for call in both]
            return right[0].mean() - right[1].mean()

        return np.array([gain(*styled.client(seed, **kind)) for seed in seeds])

    return gains


@pytest.mark.parametrize(
    ("kind", "correction"), [({"shift": 1.0}, "class_means"), ({"concentration": 1}, "label_mix")]
)
def test_it_corrects_what_differs_and_reports_the_validation_gain(fit, gains, kind, correction):
    parameters, report = fit(20, 10, **kind)
    assert correction in report["chosen"]
    on_validation = gains(parameters, range(20, 30), **kind)
    assert report["gain"] == pytest.approx(on_validation.mean(), abs=1e-3)
    assert report["standard_error"] == pytest.approx(on_validation.std(ddof=1) / 10**0.5, abs=1e-3)
    assert gains(parameters, range(100, 130), **kind).mean() > 0.02


def test_clients_that_are_alike_are_only_calibrated(fit):
    _, report = fit(20, 20, sureness=4)
    assert report["chosen"] == "none" and report["gain"] == 0
    assert report["strengths"]["temperature"] == pytest.approx(4, rel=0.01)


def test_without_validation_clients_the_training_clients_take_turns(fit, gains):
    parameters, report = fit(8, 0, shift=1.0)
    assert (report["validation_clients"], report["training_clients_in_turn"]) == (0, 8)
    assert gains(parameters, range(100, 130), shift=1.0).mean() > 0.02


def test_one_client_is_too_few_to_choose(fit):
    _, report = fit(1, 0, shift=1.0)
    assert (report["chosen"], report["standard_error"]) == ("none", None)


def test_a_client_that_is_away_is_left_out(fit):
    def away():
        raise runtime.ClientUnavailable("away")

    report, expected = fit(4, 0, extra=[away], shift=1.0)[1], fit(4, 0, shift=1.0)[1]
    assert report["training_clients_in_turn"] == 4 and report["strengths"] == expected["strengths"]


def test_a_route_holds_the_whole_profile_and_serves_row_by_row(fit, predictor):
    parameters, _ = fit(20, 10, shift=1.0, concentration=3)
    x, routes = tf.constant(styled.client(99, shift=1.0)[0]), Routes(predictor, "id")
    route, expected = routes.route(parameters, x), predictor.zero_shot(parameters, x)
    for row in range(3):
        served = routes.with_experts(parameters, x[row : row + 1], **route)["probabilities"]
        np.testing.assert_allclose(served[0], expected["probabilities"][row], atol=1e-5)
    damaged = {**route, "class_means": route["class_means"] * np.nan}
    with pytest.raises(tf.errors.InvalidArgumentError, match="finite"):
        routes.with_experts(parameters, x, **damaged)
