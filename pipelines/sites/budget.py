"""A site's own account of differential privacy, which it keeps without trusting the coordinator.

Every noisy answer is charged on disk before it is computed. A run may not spend more than its own
ε, and with `--max_epsilon` all runs together may not spend more than that.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.options.commands import SitePolicy
from pipelines.privacy.budget import USUAL_DELTA
from pipelines.privacy.statistics import Question, cost_of
from pipelines.runs.accounting import (
    NoisySums,
    epsilon_of,
    most_that_fit,
    noise_of_one_sum,
    rounded_up,
)
from pipelines.runs.ledger import is_private
from tff_algos.analytics.noisy_scores import noise_asked_for
from tff_algos.options.person_privacy import noisy_steps
from tff_algos.runtime import Declaration
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.gate import Refusal
from tff_algos.runtime.registry import Name
from tfx_artifacts.store import folders

FOLDER = "budget"
_ROUNDING = 1e-6  # the coordinator adds the same costs up in another order
_LEAST_NOISE = 0.1
_INSTEAD = (
    "Train with --epsilon, and use the run's own noisy score. To judge a model exactly, copy its "
    "export to the site, and run `fedweave bless MODEL STATE` there"
)
_log = logging.getLogger("fedweave")

Entry = dict[str, Any]  # `spender`, `what`, the fields of `NoisySums`, and how many were `served`


class SiteAccount:
    """The ledger in a site's `state`, which that site has locked."""

    def __init__(self, state: Path, policy: SitePolicy) -> None:
        self._state, self._folder, self._policy = state, state / FOLDER, policy
        if policy.max_epsilon:
            _log.info("%s.", self._spent_so_far(self._read()).replace("it has", "This site has"))

    def require_affordable(self, options: Mapping[str, Any]) -> None:
        """Raises `Refusal` unless a new run with these options fits into what is left.

        The run's noise is not settled yet, so it is priced as one sum. Statistics that were paid
        for under the same ε and δ will be used again, and are part of that price.
        """
        self._require_own_noise(options)
        if not self._policy.max_epsilon:
            return
        epsilon, delta = options["epsilon"], options["delta"]
        self._require_privacy(bool(epsilon))
        same = _spender_of_statistics([epsilon, delta])
        others = [entry for entry in self.entries() if entry["spender"] != same]
        noise = noise_of_one_sum(epsilon, delta or min(USUAL_DELTA, self._policy.max_delta))
        self.require_within_limit([*map(_sums, others), NoisySums(noise)])

    def budget_for(self, plan: Mapping[str, Any]) -> "RunBudget | None":
        """Returns the gate's budget for a private run, or None for another, if it is allowed."""
        self._require_own_noise(plan["options"])
        self._require_privacy(is_private(plan["options"]) and bool(plan["options"]["epsilon"]))
        return RunBudget(self, plan) if is_private(plan["options"]) else None

    def statistic(
        self, question: Question, rows: object, budget: object, compute: Callable[[], Any]
    ) -> Any:
        """Charges a question, and returns its answer. The answer is kept, so that the same question
        on the same `rows` costs nothing more. `budget` is the ε and δ of the run that asks."""
        key = folders.sha256_of_json(wire.encode([question, rows]).hex())
        file, entries = self._folder / "answers" / key, self.entries()
        if file.exists():
            return wire.decode(file.read_bytes())
        sums = NoisySums(**cost_of(question))  # type: ignore[arg-type]
        _require_sound(sums)
        entry = {"spender": _spender_of_statistics(budget), "what": "statistic", **sums._asdict()}
        self.require_within_limit([*map(_sums, entries), sums])
        self.store([*entries, entry])
        answer = compute()
        with folders.new_file(file) as draft:
            draft.write_bytes(wire.encode(answer))
        return answer

    def _read(self) -> list[Entry]:
        """Reads the ledger. The site's own manifest records that it has one, so a ledger that is
        lost is never taken for an empty one."""
        if not (self._folder.exists() or folders.read_manifest(self._state, "site").get(FOLDER)):
            return []
        try:
            return folders.read_manifest(self._folder, "budget")["entries"]
        except folders.NewerFormatError:
            raise
        except InputError:
            raise InputError(
                f"{self._folder / folders.MANIFEST} is missing or damaged, and without it the ε "
                "that this site has spent is unknown. Restore its latest copy."
            ) from None

    def store(self, entries: list[Entry]) -> None:
        folders.remove_drafts(self._folder)
        folders.write_manifest(self._folder, "budget", {"entries": entries})
        if not (site := folders.read_manifest(self._state, "site")).get(FOLDER):
            folders.write_manifest(self._state, "site", {**site, FOLDER: True})

    def require_within_limit(self, spent: list[NoisySums]) -> None:
        limit, delta = self._policy.max_epsilon, self._policy.max_delta
        if limit and not _is_within(spent, limit, delta):
            raise Refusal(
                f"{self._spent_so_far(self.entries())}, and this would bring that to "
                f"{rounded_up(epsilon_of(spent, delta))}. Lower --epsilon or --delta, or ask its "
                "operator"
            )

    def entries(self) -> list[Entry]:
        try:
            return self._read()
        except InputError as error:
            _log.error("%s", error)
            raise Refusal("its ledger of ε is missing or damaged") from None

    def _require_own_noise(self, options: Mapping[str, Any]) -> None:
        if self._policy.require_own_noise and options.get("privacy_unit") != "person":
            raise Refusal(
                "its operator demands that it adds the noise itself. Train with --epsilon and "
                "--privacy_unit person"
            )

    def _require_privacy(self, has_epsilon: bool) -> None:
        if self._policy.max_epsilon and not has_epsilon:
            raise Refusal(
                f"its operator demands privacy, with --max_epsilon {self._policy.max_epsilon:g}, "
                f"so no exact update, statistic or score leaves it. {_INSTEAD}"
            )

    def _spent_so_far(self, entries: list[Entry]) -> str:
        limit, delta = self._policy.max_epsilon, self._policy.max_delta
        spent = rounded_up(max(epsilon_of(map(_sums, entries), delta) - _ROUNDING, 0))
        return f"it has spent ε = {spent} of its --max_epsilon {limit:g}, at δ = {delta:g}"


class RunBudget:
    """The `gate.Budget` of one private run. It prices a round from the options that the site
    builds the method from, and a score from the noise that the site itself will add."""

    def __init__(self, account: SiteAccount, plan: Mapping[str, Any]) -> None:
        self._account, self._run, self._options = account, plan["run"], plan["options"]
        options, statistics = plan["options"], plan["dataset"].get("noisy_statistics")
        self._statistics = [NoisySums(**statistics)] if statistics else []
        self._by_person = options["privacy_unit"] == "person"
        if self._by_person:
            steps, rate = noisy_steps(options), options["sampling_rate"]
        else:
            clients = sum(party["role"] in ("anchor", "train") for party in plan["clients"])
            steps, rate = 1, min(options["clients_per_round"] / clients, 1.0)
        self._round = NoisySums(options["noise_multiplier"], steps, rate)
        self._affordable = 0  # rounds, as worked out when the other entries were `_others`
        self._others: list[Entry] = []
        for sums in (self._round, *self._statistics):
            _require_sound(sums)
        if plan["method"] and not self._served():
            self._afford(1)  # so that the run is refused before it starts

    def charge(self, computation: Name, declarations: Sequence[Declaration]) -> bool:
        """Pays for a round or a noisy score. Nothing else may run."""
        if (noise := noise_asked_for(computation, by_person=self._by_person)) is not None:
            self._charge_score(NoisySums(noise))
            return True
        is_covered = all(declaration.is_noisy for declaration in declarations)
        if computation.keys() != {"method"} or (self._by_person and not is_covered):
            raise Refusal(f"in a private run, nothing leaves it without noise. {_INSTEAD}")
        self._charge_round()
        return self._by_person

    def _charge_score(self, sums: NoisySums) -> None:
        _require_sound(sums)
        entries = [*self._account.entries(), self._entry("score", sums)]
        self._require_within_limits(entries)
        self._account.store(entries)

    def _charge_round(self) -> None:
        served, others = self._served() + 1, self._with_rounds(0, 0)[:-1]
        if served > self._affordable or others != self._others:
            self._afford(served)
        # If the coordinator samples the sites, this one is charged for the rounds that it does not
        # see too: the chance of sitting them out is what makes each one cheap.
        is_sampled = not self._by_person and self._round.rate < 1
        self._account.store(self._with_rounds(self._affordable if is_sampled else served, served))

    def _afford(self, needed: int) -> None:
        """Works out how many rounds the run's ε pays for, and whether the site allows as many."""

        def fits(rounds: int) -> bool:
            return self._is_within_run(self._with_rounds(rounds, 0))

        rounds = most_that_fit(max(self._options["rounds"], needed), fits)
        if rounds < needed:
            raise Refusal(
                f"by its own account, ε = {self._options['epsilon']:g} pays for {rounds} rounds "
                "with this noise, and it was asked for more"
            )
        self._require_within_limits(self._with_rounds(rounds, 0))
        self._affordable, self._others = rounds, self._with_rounds(0, 0)[:-1]

    def _require_within_limits(self, entries: list[Entry]) -> None:
        if not self._is_within_run(entries):
            raise Refusal(
                f"by its own account, the run has spent its ε = {self._options['epsilon']:g}"
            )
        self._account.require_within_limit([*map(_sums, entries)])

    def _is_within_run(self, entries: list[Entry]) -> bool:
        epsilon, delta = self._options["epsilon"], self._options["delta"]
        of_run = [_sums(entry) for entry in entries if entry["spender"] == self._run]
        return not epsilon or _is_within([*self._statistics, *of_run], epsilon, delta)

    def _served(self) -> int:
        return sum(entry["served"] for entry in filter(self._is_ours, self._account.entries()))

    def _with_rounds(self, charged: int, served: int) -> list[Entry]:
        """Returns the ledger with that many rounds of this run. A charge never falls."""
        entries = self._account.entries()
        before = [entry["times"] for entry in entries if self._is_ours(entry)]
        sums = self._round._replace(times=max([charged * self._round.times, *before]))
        ours = {**self._entry("rounds", sums), "steps": self._round.times, "served": served}
        return [*(entry for entry in entries if not self._is_ours(entry)), ours]

    def _is_ours(self, entry: Entry) -> bool:
        """A run that is opened again with other noise gets a second entry, and keeps its first."""
        ours = self._run, "rounds", *self._round[:3]
        return tuple(map(entry.get, ("spender", "what", "noise", "steps", "rate"))) == ours

    def _entry(self, what: str, sums: NoisySums) -> Entry:
        return {"spender": self._run, "what": what, **sums._asdict()}


def _sums(entry: Entry) -> NoisySums:
    return NoisySums(*(entry[field] for field in NoisySums._fields))


def _spender_of_statistics(budget: object) -> str:
    return f"statistics for ε and δ of {budget}"


def _is_within(spent: list[NoisySums], epsilon: float, delta: float) -> bool:
    return epsilon_of(spent, delta) <= epsilon + _ROUNDING


def _require_sound(sums: NoisySums) -> None:
    """The coordinator chooses these numbers, and a negative or NaN one would lower the account."""
    has_noise = _LEAST_NOISE <= sums.noise < math.inf and sums.times >= 1
    if not (has_noise and 0 < sums.rate <= 1 and 0 <= sums.delta < 1):
        raise Refusal("it was asked for noise that protects nobody")
