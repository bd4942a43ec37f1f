"""Computes ε with `dp-accounting`."""

import bisect
import functools
import math

_MAX_NOISE = 1e5
_MIN_PLD_DELTA = 1e-10  # below it, the rounding errors of the PLD's Fourier transform could matter


@functools.lru_cache(256)
def epsilon_of(releases: int, rate: float, noise_multiplier: float, delta: float) -> float:
    """Returns ε after that many noisy sums, each over clients sampled independently at `rate`.

    The Rényi and the privacy loss distribution (PLD) accountants both give an upper bound, so the
    smaller one holds. That is the PLD's, except at extreme settings.
    """
    if not releases:
        return 0.0
    import dp_accounting  # slow to import

    accountants = [dp_accounting.rdp.RdpAccountant()]
    if delta >= _MIN_PLD_DELTA:
        interval = _pld_interval(rate, noise_multiplier)
        accountants.append(dp_accounting.pld.PLDAccountant(value_discretization_interval=interval))
    noise = dp_accounting.GaussianDpEvent(noise_multiplier)
    sampled = dp_accounting.PoissonSampledDpEvent(rate, noise)
    event = dp_accounting.SelfComposedDpEvent(sampled, releases)
    return min(float(accountant.compose(event).get_epsilon(delta)) for accountant in accountants)


@functools.lru_cache(256)
def noise_for(epsilon: float, releases: int, rate: float, delta: float) -> float | None:
    """Returns the smallest multiplier, in thousandths, that stays within `epsilon`, or None."""

    def suffices(thousandths: int) -> bool:
        return epsilon_of(releases, rate, thousandths / 1000, delta) <= epsilon

    low, high = 100, 1000  # the option's own minimum, and a first guess
    while not suffices(high):
        if high > _MAX_NOISE * 1000:
            return None
        low, high = high, 4 * high
    return bisect.bisect_left(range(high), True, low, key=suffices) / 1000


def releases_within(
    epsilon: float, limit: int, rate: float, noise_multiplier: float, delta: float
) -> int:
    """Returns how many releases, up to `limit`, stay within `epsilon`."""
    spent = functools.partial(epsilon_of, rate=rate, noise_multiplier=noise_multiplier, delta=delta)
    return limit if spent(limit) <= epsilon else bisect.bisect(range(1, limit), epsilon, key=spent)


def _pld_interval(rate: float, noise_multiplier: float) -> float:
    """Returns the PLD's grid spacing, which is small beside the spread of one release's loss.

    The accountant rounds pessimistically, so a coarse grid can only overstate ε.
    """
    spread = rate * math.sqrt(math.expm1(noise_multiplier**-2))
    return max(min(spread, 1 / noise_multiplier) / 20, 2e-4 / noise_multiplier)
