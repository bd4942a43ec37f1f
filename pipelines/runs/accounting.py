"""Turns noisy sums into ε, with dp-accounting. Runs and sites both keep their accounts by it."""

import bisect
import functools
import logging
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

_MAX_NOISE = 1e5
_MIN_PLD_DELTA = 1e-10  # below it, the rounding errors of the PLD's Fourier transform could matter


class NoisySums(NamedTuple):
    """Sums with Gaussian noise of `noise` times the most that one member can change them.

    A member is a client or a person. It joins each sum independently, with the chance `rate`.
    `delta` is the chance that a threshold on the sums shows a name that only that member has.
    """

    noise: float
    times: int = 1
    rate: float = 1.0
    delta: float = 0.0


def epsilon_of(spent: Iterable[NoisySums], delta: float) -> float:
    """Returns the ε of all these sums together, at that δ."""
    return _epsilon_of(tuple(sums for sums in spent if sums.times), delta)


@functools.lru_cache(256)
def _epsilon_of(spent: tuple[NoisySums, ...], delta: float) -> float:
    """Sums without sampling are together one Gaussian mechanism, whose ε is known exactly.

    For others, the Rényi and the privacy loss distribution (PLD) accountants both give an upper
    bound, so the smaller one holds. That is the PLD's, except at extreme settings.
    """
    if not spent:
        return 0.0
    if (delta := delta - sum(sums.delta for sums in spent)) <= 0:
        return math.inf
    import dp_accounting  # slow to import

    parts = [sums for sums in spent if sums.rate < 1]
    if precision := sum(sums.times / sums.noise**2 for sums in spent if sums.rate == 1):
        if not parts:
            return float(dp_accounting.get_epsilon_gaussian(precision**-0.5, delta))
        parts.append(NoisySums(precision**-0.5))
    logging.getLogger("absl").addFilter(_hide_skipped_orders)
    accountants = [dp_accounting.rdp.RdpAccountant()]
    if delta >= _MIN_PLD_DELTA:
        interval = _pld_interval(parts)
        accountants.append(dp_accounting.pld.PLDAccountant(value_discretization_interval=interval))
    for sums in parts:
        event = dp_accounting.GaussianDpEvent(sums.noise)
        event = dp_accounting.PoissonSampledDpEvent(sums.rate, event) if sums.rate < 1 else event
        for accountant in accountants:
            accountant.compose(event, sums.times)
    return min(float(accountant.get_epsilon(delta)) for accountant in accountants)


def noise_of_one_sum(epsilon: float, delta: float) -> float:
    """Returns the noise with which a single sum, without sampling, would spend all of `epsilon`."""
    import dp_accounting

    return float(dp_accounting.get_sigma_gaussian(epsilon, delta))


def least_noise(suffices: Callable[[float], bool]) -> float | None:
    """Returns the smallest noise multiplier, in thousandths, that suffices, or None."""
    low, high = 100, 1000  # the option's own minimum, and a first guess
    while not suffices(high / 1000):
        if high > _MAX_NOISE * 1000:
            return None
        low, high = high, 4 * high
    return bisect.bisect_left(range(high), True, low, key=lambda n: suffices(n / 1000)) / 1000


def most_that_fit(limit: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest count up to `limit` that fits, or else 0."""
    return (
        limit if fits(limit) else bisect.bisect(range(1, limit), False, key=lambda n: not fits(n))
    )


def rounded_up(epsilon: float) -> str:
    """Writes ε with two decimals, and never understates it."""
    return f"{math.ceil(100 * epsilon) / 100 if math.isfinite(epsilon) else epsilon:g}"


def _hide_skipped_orders(record: logging.LogRecord) -> bool:
    """The Rényi accountant warns of each order that it skips, though its bound still holds."""
    return "Excluding this order" not in record.getMessage()


def _pld_interval(parts: list[NoisySums]) -> float:
    """Returns the PLD's grid spacing, which is small beside the spread of each sum's loss, but
    keeps the widest one's grid short. It rounds pessimistically, so it can only overstate ε."""
    spreads = (
        min(sums.rate * math.sqrt(math.expm1(min(sums.noise**-2, 700))), 1 / sums.noise)
        for sums in parts
    )
    return max(min(spreads) / 20, 2e-4 / min(sums.noise for sums in parts))
