"""ε, from `dp-accounting`'s Rényi accountant."""

import bisect
import functools

import dp_accounting


@functools.lru_cache(256)
def epsilon_of(releases: int, rate: float, noise_multiplier: float, delta: float) -> float:
    """After that many noisy sums, each over clients that were sampled independently at `rate`."""
    if not releases:
        return 0.0
    accountant = dp_accounting.rdp.RdpAccountant()
    return float(accountant.compose(_event(releases, rate, noise_multiplier)).get_epsilon(delta))


def noise_for(epsilon: float, releases: int, rate: float, delta: float) -> float | None:
    """The least multiplier that stays within `epsilon`, rounded up to a thousandth, if any does."""
    thousandths = range(100, 10**7)
    at = bisect.bisect_left(
        thousandths, True, key=lambda n: epsilon_of(releases, rate, n / 1000, delta) <= epsilon
    )
    return thousandths[at] / 1000 if at < len(thousandths) else None


def releases_within(
    epsilon: float, most: int, rate: float, noise_multiplier: float, delta: float
) -> int:
    spent = functools.partial(epsilon_of, rate=rate, noise_multiplier=noise_multiplier, delta=delta)
    return most if spent(most) <= epsilon else bisect.bisect(range(1, most), epsilon, key=spent)


def _event(releases: int, rate: float, noise_multiplier: float) -> dp_accounting.DpEvent:
    noise = dp_accounting.GaussianDpEvent(noise_multiplier)
    sampled = dp_accounting.PoissonSampledDpEvent(rate, noise)
    return dp_accounting.SelfComposedDpEvent(sampled, releases)
