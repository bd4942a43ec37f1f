"""ε, from `dp-accounting`'s Rényi accountant."""

import bisect
import functools
import math

import dp_accounting


@functools.lru_cache(256)
def epsilon_of(releases: int, rate: float, noise_multiplier: float, delta: float) -> float:
    """After that many noisy sums, each over clients that were sampled independently at `rate`."""
    if not releases:
        return 0.0
    accountant = dp_accounting.rdp.RdpAccountant()
    return float(accountant.compose(_event(releases, rate, noise_multiplier)).get_epsilon(delta))


@functools.lru_cache(256)
def noise_for(epsilon: float, releases: int, rate: float, delta: float) -> float | None:
    """The least multiplier that stays within `epsilon`, rounded up to a thousandth, if any does."""
    least, most = 0.1, 1e5
    if epsilon_of(releases, rate, most, delta) > epsilon:
        return None
    if epsilon_of(releases, rate, least, delta) <= epsilon:
        return least
    found = dp_accounting.calibrate_dp_mechanism(
        dp_accounting.rdp.RdpAccountant,
        lambda logarithm: _event(releases, rate, math.exp(logarithm)),
        epsilon,
        delta,
        dp_accounting.ExplicitBracketInterval(math.log(least), math.log(most)),
        tol=1e-4,
    )
    return math.ceil(1000 * math.exp(found)) / 1000


def releases_within(
    epsilon: float, most: int, rate: float, noise_multiplier: float, delta: float
) -> int:
    spent = functools.partial(epsilon_of, rate=rate, noise_multiplier=noise_multiplier, delta=delta)
    return most if spent(most) <= epsilon else bisect.bisect(range(1, most), epsilon, key=spent)


def _event(releases: int, rate: float, noise_multiplier: float) -> dp_accounting.DpEvent:
    noise = dp_accounting.GaussianDpEvent(noise_multiplier)
    sampled = dp_accounting.PoissonSampledDpEvent(rate, noise)
    return dp_accounting.SelfComposedDpEvent(sampled, releases)
