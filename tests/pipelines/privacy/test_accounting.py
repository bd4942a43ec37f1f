import numpy as np
import pytest
from scipy import optimize, signal, stats

from pipelines.runs.accounting import NoisySums, epsilon_of, least_noise, most_that_fit
from pipelines.runs.ledger import Account, Ledger

STEP = 2e-4


def reference_epsilon(spent, delta):
    """Convolves the privacy losses of removing a member, on a grid, without dp-accounting."""
    chances, lowest = np.ones(1), 0
    for noise, times, rate, _ in spent:
        edges = np.linspace(-9 * noise, 1 + 9 * noise, 100_001)
        without, shifted = (np.diff(stats.norm.cdf(edges, mean, noise)) for mean in (0, 1))
        middles = (edges[1:] + edges[:-1]) / 2
        losses = np.log(1 - rate + rate * np.exp((2 * middles - 1) / (2 * noise**2)))
        places = np.rint(losses / STEP).astype(int)
        single = np.bincount(places - places[0], (1 - rate) * without + rate * shifted)
        for _ in range(times):
            chances, lowest = signal.fftconvolve(chances, single), lowest + places[0]
    losses = STEP * (lowest + np.arange(len(chances)))
    left = delta - sum(sums.delta for sums in spent)
    return optimize.brentq(
        lambda epsilon: chances @ -np.expm1(np.minimum(epsilon - losses, 0)) - left, 0, 30
    )


@pytest.mark.parametrize(
    "spent",
    [
        [NoisySums(3.0, delta=4e-6), NoisySums(8.0, 2), NoisySums(6.0, 10)],
        [NoisySums(3.0, delta=1e-7), NoisySums(8.0, 2), NoisySums(2.0, 16, 0.25)],
    ],
)
def test_epsilon_is_that_of_an_independent_calculation(spent):
    expected = reference_epsilon(spent, 1e-5)
    assert expected * 0.999 <= epsilon_of(spent, 1e-5) <= expected * 1.005


def test_names_that_take_all_of_delta_leave_no_guarantee():
    assert epsilon_of([NoisySums(100.0, delta=1e-5)], 1e-5) == np.inf


def test_a_high_sampling_rate_is_accounted_without_warnings(caplog):
    assert epsilon_of([NoisySums(1.613, 22, 0.5)], 1e-5) == pytest.approx(8, abs=0.02)
    assert not caplog.records


def test_the_searches_find_the_edge():
    assert least_noise(lambda noise: noise >= 7.1234) == 7.124
    assert least_noise(lambda noise: False) is None
    assert [most_that_fit(8, edge.__ge__) for edge in (-1, 0, 5, 9)] == [0, 0, 5, 8]


def test_cohorts_are_secret_poisson_samples(tmp_path):
    options = {"noise_multiplier": 2.0, "clients_per_round": 100, "privacy_unit": "client"}
    Account(1000).write(tmp_path)
    ledger = Ledger(tmp_path, options)
    sizes = [len(ledger.sample(range(1000))) for _ in range(200)]
    assert np.mean(sizes) == pytest.approx(100, abs=4)
    assert np.std(sizes) == pytest.approx(90**0.5, rel=0.3)
    assert ledger.sample(range(1000)) != Ledger(tmp_path, options).sample(range(1000))
