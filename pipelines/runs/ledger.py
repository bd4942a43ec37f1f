"""A private run's ledger, which counts the noisy sums that the run has released.

It lies outside the checkpoints, because a round that is lost and repeated is released twice.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from keras_models.base.errors import InputError
from pipelines.runs import accounting
from tfx_artifacts.store import folders

_FOLDER = "privacy"
Member = TypeVar("Member")


def is_private(options: dict[str, Any]) -> bool:
    """Tells from a run's stored options whether it is private."""
    return options.get("noise_multiplier") is not None


def held_back(*, adapt: bool) -> int:
    """Counts the releases that a budget keeps for after the rounds: the scores at the start and at
    the end, and the clients' vote on `--adapt`."""
    return 2 + adapt


class Ledger:
    """Counts releases and samples cohorts. Only the process that has locked the run may charge
    it."""

    def __init__(self, run: Path, options: dict[str, Any]) -> None:
        self._folder, self._options = run / _FOLDER, options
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

    @staticmethod
    def create(run: Path, clients: int, *, adapt: bool = False) -> None:
        """Writes the empty ledger of a new run with that many training clients."""
        account = {"clients": clients, "releases": 0, "scores": {}}
        account["held_back"] = held_back(adapt=adapt)
        folders.write_manifest(run / _FOLDER, "ledger", account)

    def affordable(self, rounds: int) -> int:
        """Returns how many of that many more rounds stay within the run's ε."""
        if (budget := self._options["epsilon"]) is None:
            return rounds
        taken = self._account["releases"] + self._account["held_back"]
        within = accounting.releases_within(budget, taken + rounds, *self._mechanism)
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
            if budget and self._epsilon(self._account["releases"] + 1) > budget:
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
            "epsilon": self._epsilon(self._account["releases"]),
            **{key: self._options[key] for key in ("delta", "noise_multiplier", "update_clip")},
            "sampling_rate": self.rate,
            **{key: self._account[key] for key in ("clients", "releases")},
        }

    @property
    def _mechanism(self) -> tuple[float, float, float]:
        return self.rate, self.noise_multiplier, self._options["delta"]

    def _epsilon(self, releases: int) -> float:
        return accounting.epsilon_of(releases, *self._mechanism)

    def _charge(self, **changes: Any) -> None:
        account = {**self._account, "releases": self._account["releases"] + 1, **changes}
        folders.remove_drafts(self._folder)
        folders.write_manifest(self._folder, "ledger", account)
        self._account = account

    def _sample(self, members: Sequence[Member]) -> list[Member]:
        """Samples each member independently, from the system's entropy: a seed could be guessed."""
        draws = np.frombuffer(os.urandom(8 * len(members)), np.uint64) >> np.uint64(11)
        return [members[index] for index in np.flatnonzero(draws < self.rate * 2**53).tolist()]


def sampling_rate(clients_per_round: int, clients: int) -> float:
    """Returns the probability with which each client joins a round."""
    return min(clients_per_round / clients, 1.0)
