"""A private run's ledger, which counts the noisy sums that the run has released, and gives their ε.

It lies outside the checkpoints, because a round that is lost and repeated is released twice.
"""

import bisect
import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from tfx_artifacts.store import folders

LEDGER_FOLDER = "privacy"
_MAX_NOISE = 1e5
_MIN_PLD_DELTA = 1e-10  # below it, the rounding errors of the PLD's Fourier transform could matter


def is_private(options: dict[str, Any]) -> bool:
    """Tells from a run's stored options whether it is private."""
    return options.get("noise_multiplier") is not None


def held_back(*, adapt: bool) -> int:
    """Counts the releases that a budget keeps for after the rounds: the scores at the start and at
    the end, and the clients' vote on `--adapt`."""
    return 2 + adapt


class Ledger:
    """Counts releases and samples cohorts. Only the process that locked the run may charge it."""

    def __init__(self, run: Path, options: dict[str, Any]) -> None:
        self._folder, self._options = run / LEDGER_FOLDER, options
        self.noise_multiplier: float = options["noise_multiplier"]
        try:
            stored = folders.read_manifest(self._folder, "ledger")
        except folders.NewerFormatError:
            raise
        except InputError:
            raise InputError(
                f"{self._folder / folders.MANIFEST} is missing or damaged, and without it the "
                "run's ε is unknown. Restore its latest copy, or start a new run."
            ) from None
        self._account = {key: stored[key] for key in ("clients", "releases", "scores", "held_back")}
        self.rate = sampling_rate(options["clients_per_round"], stored["clients"])
        self.expected_cohort: float = self.rate * stored["clients"]
        self._mechanism = self.rate, self.noise_multiplier, options["delta"]

    @staticmethod
    def create(run: Path, clients: int, *, adapt: bool = False) -> None:
        """Writes the empty ledger of a new run with that many training clients."""
        account = {"clients": clients, "releases": 0, "scores": {}}
        account["held_back"] = held_back(adapt=adapt)
        folders.write_manifest(run / LEDGER_FOLDER, "ledger", account)

    def affordable(self, rounds: int) -> int:
        """Returns how many of that many more rounds stay within the run's ε."""
        if (budget := self._options["epsilon"]) is None:
            return rounds
        taken = self._account["releases"] + self._account["held_back"]
        within = releases_within(budget, taken + rounds, *self._mechanism)
        return max(within - taken, 0)

    def cohort(self, clients: Sequence[int]) -> list[int]:
        """Charges a round, and only then samples it."""
        self._charge()
        return self._sample(clients)

    def score(self, key: str, client_figures: Callable[[], Sequence[float]]) -> float:
        """Returns a noisy mean of the clients' figures, from 0 to 1, at the price of a round.

        The mean is kept under `key`, so that asking again costs nothing and reveals nothing new.
        """
        if key not in self._account["scores"]:
            budget = self._options["epsilon"]
            if budget and epsilon_of(self._account["releases"] + 1, *self._mechanism) > budget:
                raise InputError(
                    f"Scoring {self._folder.parent} would take it past ε = {budget}. Resume it "
                    "with a higher --epsilon."
                )
            # A client's (hits, misses) has a length of at most 1, so the clip of this sum is 1.
            figures = np.array(self._sample(client_figures()))
            noise = np.random.default_rng().normal(0, self.noise_multiplier, 2)
            hits, misses = np.maximum(np.add([figures.sum(), (1 - figures).sum()], noise), 1e-9)
            self._charge(scores={**self._account["scores"], key: float(hits / (hits + misses))})
        return float(self._account["scores"][key])

    def statement(self) -> dict[str, Any]:
        """Returns the guarantee, as the summary and the export state it."""
        return {
            "epsilon": epsilon_of(self._account["releases"], *self._mechanism),
            **{key: self._options[key] for key in ("delta", "noise_multiplier", "update_clip")},
            "sampling_rate": self.rate,
            **{key: self._account[key] for key in ("clients", "releases")},
        }

    def _charge(self, **changes: Any) -> None:
        account = {**self._account, "releases": self._account["releases"] + 1, **changes}
        folders.remove_drafts(self._folder)
        folders.write_manifest(self._folder, "ledger", account)
        self._account = account

    def _sample(self, members: Sequence[Any]) -> list[Any]:
        """Samples each member independently, from the system's entropy: a seed could be guessed."""
        draws = np.frombuffer(os.urandom(8 * len(members)), np.uint64) >> np.uint64(11)
        return [members[index] for index in np.flatnonzero(draws < self.rate * 2**53).tolist()]


def sampling_rate(clients_per_round: int, clients: int) -> float:
    """Returns the probability with which each client joins a round."""
    return min(clients_per_round / clients, 1.0)


@functools.lru_cache(256)
def epsilon_of(releases: int, rate: float, noise_multiplier: float, delta: float) -> float:
    """Returns ε after that many noisy sums, each over clients sampled independently at `rate`.

    The Rényi and the privacy loss distribution (PLD) accountants both give an upper bound, so the
    smaller one holds. That is the PLD's, except at extreme settings.
    """
    if not releases:
        return 0.0
    import dp_accounting  # slow to import

    logging.getLogger("absl").addFilter(_hide_skipped_orders)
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


def _hide_skipped_orders(record: logging.LogRecord) -> bool:
    """The Rényi accountant warns of each order that it skips, though its bound still holds."""
    return "Excluding this order" not in record.getMessage()


def _pld_interval(rate: float, noise_multiplier: float) -> float:
    """Returns the PLD's grid spacing, which is small beside the spread of one release's loss.

    The accountant rounds pessimistically, so a coarse grid can only overstate ε.
    """
    spread = rate * math.sqrt(math.expm1(noise_multiplier**-2))
    return max(min(spread, 1 / noise_multiplier) / 20, 2e-4 / noise_multiplier)
