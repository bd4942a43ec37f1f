import functools

import keras
import numpy as np
import pytest

from keras_models.core.network import Network
from keras_models.predictors.adapted import Adapted
from keras_models.predictors.base import Parameters
from keras_models.predictors.single import SingleModel
from support import styled
from support.bare_sites import Sites
from tff_algos import runtime
from tff_algos.analytics import adaptation
from tff_algos.runtime.backends.sites.driver import SitesBackend

WIDTH = 8


@functools.cache
def statistics_query():
    """The hidden layer is the ReLU of the inputs."""
    layers = [keras.Input([WIDTH]), keras.layers.Dense(WIDTH, "relu"), keras.layers.Dense(2)]
    network = Network(keras.Sequential(layers))
    network.model.layers[0].set_weights([np.eye(WIDTH), np.zeros(WIDTH)])
    predictor = Adapted(SingleModel(network, adapt=True))
    stored = Parameters(network.get_weights(), {"label_mix": np.full(2, 0.5, np.float32)})
    return adaptation.build_statistics(predictor, True), predictor.complete(stored)


def gathered(rows, **layout):
    query, parameters = statistics_query()
    sites = Sites(query, {"rows": rows}, **{"people": [len(y) for _, y in rows], **layout})
    return sites(parameters)["sums"]


def client(*counts, seed=0):
    y = np.repeat(np.arange(2, dtype=np.int32), counts)
    return np.float32(np.random.default_rng(seed).uniform(1, 4, [len(y), WIDTH])), y


def test_a_unit_that_one_person_activates_is_taken_out():
    x, y = client(50, 50)
    x[1:, 3] = -1
    result = gathered([(x, y)])
    assert np.flatnonzero(result["hidden_units"]).tolist() == [3]
    roots = np.sqrt(np.maximum(x, 0)) * (np.arange(WIDTH) != 3)
    scatter = sum(np.cov(roots[y == label].T) * 49 for label in (0, 1))
    np.testing.assert_allclose(result["sums"].scatter, scatter, atol=1e-5)
    assert not result["sums"].mean_products[3].any() and not result["sums"].means[:, 3].any()


@pytest.mark.parametrize("visits", [1, 10])
def test_a_site_shows_a_unit_for_every_ten_rows_that_differ(visits):
    x, y = (np.repeat(values, visits, axis=0) for values in client(15, 15))
    scatter = gathered([(x, y)], people=[np.repeat(range(30), visits)])["sums"].scatter
    assert np.flatnonzero(scatter.any(axis=0)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("counts", "people"),
    [((30, 1), range(31)), ((30, 9), [*range(30), *[30] * 9])],
    ids=["one_row", "one_person"],
)
@pytest.mark.parametrize("beside_another_client", [False, True])
def test_one_persons_class_mean_changes_nothing_that_is_sent(counts, people, beside_another_client):
    x, y = client(*counts)
    layout = {"clients": [[0, 1] if beside_another_client else [0]], "people": [people, 40]}
    before = gathered([(x, y), client(20, 20, seed=1)], **layout)["sums"]
    x[y == 1] += 1
    after = gathered([(x, y), client(20, 20, seed=1)], **layout)["sums"]
    for first, second in zip(before, after, strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.fixture(scope="module")
def fit():
    predictor = styled.predictor()
    parameters, rows = (
        styled.parameters(predictor),
        [styled.client(n, shift=1.0) for n in range(13)],
    )
    simulated, real = (adaptation.AdaptationFitter(predictor, remote=r) for r in (False, True))
    named = {"statistics": real._statistics, "trials": real._trials}

    def fit(clients, training, people=None, is_gone=lambda site, body: False):
        """Returns the report at these sites, and that of a simulation of the `training` clients."""
        people = people or [150] * len(rows)
        sites = Sites(None, {"rows": rows}, clients=clients, people=people)
        sites.named |= named
        sites.is_gone = is_gone
        handles = [runtime.ClientHandle(n, "rows") for n in range(len(clients))]
        parties = [{"shares": {"main": 450}, "people": {"main": 450}}] * 4
        with runtime.serving(SitesBackend(sites, dict(enumerate(sites.names)), named, None), None):
            _, report = real.fit(
                parameters, adaptation.FittingClients(handles[:4], handles[4:], (), parties)
            )
        return report, simulated.fit(parameters, adaptation.FittingClients(rows[:training]))[1]

    return fit


FOUR_SITES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]


def assert_same_choice(report, expected):
    assert report["chosen"] != "none" and report["strengths"] == expected["strengths"]
    assert report["gain"] == pytest.approx(expected["gain"], abs=1e-4)
    assert report["training_clients_in_turn"] == expected["training_clients_in_turn"]


def test_four_sites_choose_as_their_clients_do_when_a_held_out_party_is_withheld(fit):
    report, expected = fit([*FOUR_SITES, [12]], 12, people=[*[150] * 12, [0] * 150])
    assert_same_choice(report, expected)
    assert report["validation_clients"] == 0


def test_a_site_that_misses_the_statistics_subtracts_nothing_later(fit):
    def is_gone(site, body):
        return site == "d" and "statistics" in str(body.get("computation"))

    report, expected = fit(FOUR_SITES, 9, is_gone=is_gone)
    assert_same_choice(report, expected)
    assert report["left_out"] == 1
