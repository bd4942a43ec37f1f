"""A private run's ledger, which counts the noisy sums that the run has released, and gives their ε.

It lies outside the checkpoints, because a round that is lost and repeated is released twice.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from keras_models.base.errors import InputError
from pipelines.runs.accounting import NoisySums, epsilon_of, most_that_fit
from tfx_artifacts.store import folders

T = TypeVar("T")
LEDGER_FOLDER = "privacy"
SCORES = 2  # a budget holds back one for the start, and one for the end
_NO_PRIVACY = {
    **dict.fromkeys(("epsilon", "noise_multiplier", "delta", "sampling_rate")),
    "privacy_unit": "client",
}


def is_private(options: Mapping[str, Any]) -> bool:
    """Tells from a run's stored options whether it is private."""
    return options.get("noise_multiplier") is not None


def without_privacy(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options under which sites are asked for exact figures of a private run. They
    treat that as a plain run, and so a site with --max_epsilon refuses it."""
    return {**options, **_NO_PRIVACY}


class Account(NamedTuple):
    """What a run has released, and what it needs beside its options to price that.

    Attributes:
        clients: How many clients train.
        statistics: The `noise` and `delta` of the preprocessing, as if it were one sum, or None.
        label_counts: The noisy counts of the classes, or None if the server's rows give them.
        people: If ε protects people, the noisy count of each training client's, in their order.
        steps: How many noisy sums a round has.
        score_noise: The noise that each client adds to a score itself. If it is None, the server
            adds the noise, and a score costs as much as a round.
        held_back: How many scores the budget keeps for after the rounds.
        releases: How many rounds and scores have been charged.
        rounds: How many of those were rounds. It is counted only if there is a `score_noise`.
        scores: The noisy scores, or their noisy sums, by what was scored.
    """

    clients: int
    statistics: dict[str, float] | None = None
    label_counts: list[int] | None = None
    people: list[int] | None = None
    steps: int = 1
    score_noise: float | None = None
    held_back: int = SCORES
    releases: int = 0
    rounds: int | None = None
    scores: Mapping[str, Any] = {}

    def rate(self, options: Mapping[str, Any]) -> float:
        """Returns the chance with which a client, or a person, joins one of a round's sums."""
        if options["privacy_unit"] == "person":
            return options["sampling_rate"]
        return min(options["clients_per_round"] / self.clients, 1.0)

    def cost(self, options: Mapping[str, Any], rounds: int = 0, scores: int = 0) -> list[NoisySums]:
        """Lists what has been charged, with that many more rounds and scores."""
        spent = [NoisySums(**self.statistics)] if self.statistics else []  # type: ignore[arg-type]
        if self.score_noise:
            spent.append(NoisySums(self.score_noise, self.releases - (self.rounds or 0) + scores))
            rounds += self.rounds or 0
        else:
            rounds += self.releases + scores
        sums = NoisySums(options["noise_multiplier"], rounds * self.steps, self.rate(options))
        return [*spent, sums]

    def write(self, run: Path) -> None:
        folders.write_manifest(run / LEDGER_FOLDER, "ledger", self._asdict())


class Ledger:
    """Charges rounds and scores. Only the process that locked the run may charge it."""

    def __init__(self, run: Path, options: Mapping[str, Any]) -> None:
        self._run, self._options = run, options
        try:
            stored = folders.read_manifest(run / LEDGER_FOLDER, "ledger")
        except folders.NewerFormatError:
            raise
        except InputError:
            raise InputError(
                f"{run / LEDGER_FOLDER / folders.MANIFEST} is missing or damaged, and without it "
                "the run's ε is unknown. Restore its latest copy, or start a new run."
            ) from None
        self.account = Account(**{key: stored[key] for key in Account._fields})
        self.noise_multiplier: float = options["noise_multiplier"]
        self.samples_clients: bool = options["privacy_unit"] == "client"
        self.rate = self.account.rate(options)
        self.expected_cohort = self.rate * self.account.clients

    def affordable(self, rounds: int) -> int:
        """Returns how many of that many more rounds stay within the run's ε."""
        return most_that_fit(rounds, lambda more: self._fits(more, self.account.held_back))

    def charge_round(self) -> None:
        counted = (self.account.rounds or 0) + 1 if self.account.score_noise else None
        self._store(releases=self.account.releases + 1, rounds=counted)

    def score(self, key: str, noisy_score: Callable[[], T]) -> T:
        """Charges a score, and keeps it under `key`, so that asking again reveals nothing new."""
        if key not in self.account.scores:
            if not self._fits(0, 1):
                raise InputError(
                    f"Scoring {self._run} would take it past ε = {self._options['epsilon']}. "
                    "Resume it with a higher --epsilon."
                )
            score = noisy_score()
            scores = {**self.account.scores, key: score}
            self._store(releases=self.account.releases + 1, scores=scores)
        return self.account.scores[key]

    def sample(self, members: Sequence[Any]) -> list[Any]:
        """Samples each member independently, from the system's entropy: a seed could be guessed."""
        draws = np.frombuffer(os.urandom(8 * len(members)), np.uint64) >> np.uint64(11)
        return [members[index] for index in np.flatnonzero(draws < self.rate * 2**53).tolist()]

    def statement(self) -> dict[str, Any]:
        """Returns the guarantee, as the summary and the export state it."""
        options, account = self._options, self.account
        clip = "update_clip" if self.samples_clients else "gradient_clip"
        return {
            "unit": options["privacy_unit"],
            "epsilon": epsilon_of(account.cost(options), options["delta"]),
            **{key: options[key] for key in ("delta", "noise_multiplier", clip)},
            "sampling_rate": self.rate,
            "clients": account.clients,
            "people": account.people and sum(account.people),
            "releases": account.releases,
            "steps": account.steps,
            "statistics_noise": account.statistics and account.statistics["noise"],
            "score_noise": account.score_noise,
        }

    def _fits(self, rounds: int, scores: int) -> bool:
        options, cost = self._options, self.account.cost(self._options, rounds, scores)
        return not options["epsilon"] or epsilon_of(cost, options["delta"]) <= options["epsilon"]

    def _store(self, **changes: Any) -> None:
        account = self.account._replace(**changes)
        folders.remove_drafts(self._run / LEDGER_FOLDER)
        account.write(self._run)
        self.account = account
