"""The gate, through which every number passes that a site sends. docs/sites.md states its rule.

It counts the people behind each term. It masks every sum, and lets a term be seen on its own only
if enough people are behind it and the site's operator allows that.
"""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from keras_models.base.people import MIN_PEOPLE
from keras_models.base.screening import are_few, count_people
from tff_algos.runtime.backends.sites import wire
from tff_algos.runtime.backends.sites.answered import AnsweredSums, Groups
from tff_algos.runtime.backends.sites.blanking import MIN_PEOPLE_ALONE
from tff_algos.runtime.backends.sites.hiding import (
    WHOLE,
    Claim,
    Claims,
    Kind,
    Need,
    Part,
    claims_on,
    contributors,
    contributors_by_part,
    describe_withheld,
)
from tff_algos.runtime.backends.sites.masking import Masker
from tff_algos.runtime.backends.sites.summing import Message, Offer, plain_claims
from tff_algos.runtime.backends.sites.terms import Clearance, SiteTerms
from tff_algos.runtime.backends.sites.uploads import Arrays
from tff_algos.runtime.engine.placed import Declaration
from tff_algos.runtime.registry import Name

_log = logging.getLogger("fedweave")


class Refusal(Exception):
    """The site will not do what was asked. The reason is sent, so it must not hold any cell."""


class Budget(Protocol):
    """A site's account of differential privacy."""

    def charge(self, computation: Name, declarations: Sequence[Declaration]) -> bool:
        """Pays for a pass that sends these uploads, or raises `Refusal`.

        Returns:
            Whether the site's own noise covers all of them.
        """


@dataclasses.dataclass
class _HeldSum:
    """Terms that a site has offered, and keeps until it knows which other sites will hide them."""

    kind: Kind
    terms: Callable[[Clearance], dict[Part, Arrays]]
    question: str | None
    masker: Masker
    offer: Offer
    is_rare: np.ndarray  # the cells that have too few people here, whatever other sites add
    is_noisy: bool
    groups: Groups | None = None  # once the terms have been masked


class Gate:
    """Decides what leaves a site in one run.

    Args:
        site: The site's name.
        hides_own_terms: Whether the operator demands that none of its terms is seen on its own.
        hides_updates: Whether the run demands that of model updates.
        hides_nobody: Whether terms leave only if they may be seen alone. That is for work which any
            choice of sites may be asked for, so that two sums could be subtracted.
        record: The file that lists the sums which the site has been in.
        budget: The site's account of differential privacy, if it keeps one.
        max_examples: The most rows of a client that an update is computed from.
        update_clip: The run's limit on the length of an update.
    """

    def __init__(
        self,
        site: str,
        *,
        hides_own_terms: bool = False,
        hides_updates: bool = False,
        hides_nobody: bool = False,
        record: Path | None = None,
        budget: Budget | None = None,
        max_examples: int | None = None,
        update_clip: float | None = None,
    ) -> None:
        self._site, self.budget, self._max_examples = site, budget, max_examples
        self._hidden = {*Kind} if hides_own_terms else {Kind.UPDATE} if hides_updates else set()
        self._clip, self._hides_nobody = update_clip, hides_nobody
        self._answered = AnsweredSums(record)
        self._held: _HeldSum | None = None
        self._next_masker = Masker(site)
        self._said: set[str] = set()

    def admit(self, computation: Name, declarations: Sequence[Declaration]) -> bool:
        """Raises `Refusal` unless a pass may run. Returns whether noise covers what it sends."""
        return bool(self.budget and self.budget.charge(computation, declarations))

    def keys_to_ask_for(self, people: Mapping[int, list[np.ndarray]]) -> list[int] | None:
        """Returns the keys that the site's clients select, given the people behind each key.

        It returns None, which asks for all keys, if one of them is the choice of too few people.
        """
        counts = (count_people(np.concatenate(clients)) for clients in people.values())
        return sorted(people) if all(count >= MIN_PEOPLE for count in counts) else None

    def answer(
        self, terms: SiteTerms, question: object, is_noisy: bool, expected: Message
    ) -> Message:
        """Returns what leaves of a pass at once: the values that may be seen, and an offer.

        `expected` has the offer that the coordinator expects of each site. If this site's is
        right, it also masks its terms at once, which saves a request if all are.
        """
        uploads, kind = terms.uploads, terms.uploads.kind
        if uploads.seen and kind == Kind.UPDATE and kind in self._hidden:
            raise Refusal("its update may be seen only in a sum over sites, and this run needs it")
        claims, people = self._claims(terms, is_noisy)
        answer: Message = {"claims": plain_claims(claims)}
        cells = terms.people_by_cell() * (not is_noisy)
        if uploads.seen:
            alone = [part for part, claim in claims.items() if not claim.need]
            self._say_withheld(kind, claims, alone)
            if WHOLE in alone:
                clearance = self._clearance(dict.fromkeys(alone, 1), are_few(cells), is_noisy)
                answer["sent"] = terms.seen(clearance)
        if uploads.masked or uploads.by_key:
            offer = self._offer(kind, claims, terms.summed, question, people, cells)
            answer |= {"offer": offer.plain(), "next_key": self._next_masker.public_key}
            if expected and offer.equals(Offer.read(expected[self._site])):
                answer["early"] = self.secure_step({"step": "mask", "given": expected})
        return answer

    def offer_statistics(
        self,
        terms: Callable[[np.ndarray], Arrays],
        people: int | None,
        people_by_cell: np.ndarray | None = None,
        question: object = None,
    ) -> Message:
        """Offers statistics for `sum_at_sites`, and returns the answer to its request.

        Args:
            terms: Takes a mark for each cell, and returns the arrays without the marked cells.
            people: How many people are behind them, or None if they carry privacy noise.
            people_by_cell: How many people each cell has, if there are cells.
            question: The request, by which the gate recognises it if it comes again.
        """
        cells = np.zeros(0, int) if people_by_cell is None else np.asarray(people_by_cell)

        def cleared(clearance: Clearance) -> dict[Part, Arrays]:
            return {WHOLE: [*map(np.asarray, terms(clearance.is_rare))]}

        claims = {WHOLE: self._claim(Kind.STATISTICS, people, 0)}
        return self._offer(Kind.STATISTICS, claims, cleared, question, people, cells).plain()

    def show_outline(self, outline: Callable[[int], object]) -> object:
        """Returns a coarse outline of the site's own columns, or None if it shows no statistics.

        `outline` takes the fewest people that may be behind any of its figures.
        """
        return None if Kind.STATISTICS in self._hidden else outline(MIN_PEOPLE)

    def secure_step(self, request: Message) -> object:
        """Takes a step of the sum that was offered last. Returns None if the site has lost it."""
        held, given = self._held, request["given"]
        if held and request["step"] == "mask":
            offers = {site: Offer.read(offer) for site, offer in given.items()}
            is_ours = offers[self._site].key == held.offer.key
            return self._mask(held, offers | {self._site: held.offer}) if is_ours else None
        if not held or held.groups is None:
            return None
        seeds, self._held = held.masker.reveal(given), None
        if held.question:
            self._answered.add(held.question, held.groups)
        return seeds

    def _claims(self, terms: SiteTerms, is_noisy: bool) -> tuple[Claims, int | None]:
        """Returns a claim for each part that may be mentioned, and the people behind them all."""
        kind = terms.uploads.kind
        if is_noisy:
            return dict.fromkeys(terms.parts, self._claim(kind, None, 0)), None
        claims, counts = {}, {}
        for part in terms.parts:
            people = terms.people(part, self._max_examples if kind == Kind.UPDATE else None)
            counts[part] = count_people(people)
            if counts[part] >= MIN_PEOPLE or part == WHOLE:
                claims[part] = self._claim(kind, counts[part], len(people))
            elif counts[part]:  # even a claim would show what those people have chosen
                self._say(f"withholds any update of {part[0]} that has fewer than five people")
        return claims, counts[WHOLE]

    def _claim(self, kind: Kind, people: int | None, rows: int) -> Claim:
        """`people` is None for a term with privacy noise, whose claim must not depend on rows."""
        if people == 0:
            return Claim(Need.NONE, 0, 0)
        need = Need.DEMANDED if kind in self._hidden else Need.NONE
        if people is not None and people < kind.people_alone:
            need = Need.FEW_PEOPLE
        # Scores that are also shown hide nobody else's.
        if self._hides_nobody or (kind == Kind.SCORES and not need):
            return Claim(need, 0, 0)
        rows = rows if kind == Kind.UPDATE and people is not None else MIN_PEOPLE_ALONE
        return Claim(need, min(people or MIN_PEOPLE, MIN_PEOPLE), min(rows, MIN_PEOPLE_ALONE))

    def _offer(
        self,
        kind: Kind,
        claims: Claims,
        terms: Callable[[Clearance], dict[Part, Arrays]],
        question: object,
        people: int | None,
        cells: np.ndarray,
    ) -> Offer:
        masker, self._next_masker = self._next_masker, Masker(self._site)
        is_noisy = people is None
        if is_noisy:  # noise is drawn anew for each answer, and nothing else may depend on the rows
            question, cells = None, np.zeros_like(cells)
        # A cell that has all of a small site's people is as well hidden as the whole term is.
        is_rare = (cells > 0) & (cells < min(people or 0, MIN_PEOPLE))
        told = np.where(is_rare, 0, np.minimum(cells, MIN_PEOPLE)).astype(np.int8)
        offer = Offer(masker.public_key, claims, told)
        digest = None if question is None else hashlib.sha256(wire.encode(question)).hexdigest()
        self._held = _HeldSum(kind, terms, digest, masker, offer, is_rare, is_noisy)
        return offer

    def _mask(self, held: _HeldSum, offers: Mapping[str, Offer]) -> object:
        claims = {site: offer.claims for site, offer in offers.items()}
        groups = {
            part: {site: claim for site, claim in claims_on(part, claims).items() if site in sites}
            for part, sites in contributors_by_part(claims).items()
            if self._site in sites
        }
        held.groups = None
        if held.question and not self._answered.allows(self._site, held.question, groups):
            self._say(
                "sits out a sum that it was in before: the difference would show another site"
            )
            return "declined"
        self._say_withheld(held.kind, held.offer.claims, [*groups])
        sealed = held.masker.begin({site: offer.key for site, offer in offers.items()})
        sizes = {
            part: 1 + sum(bool(claim.people) for site, claim in group.items() if site != self._site)
            for part, group in groups.items()
        }
        clearance = self._clearance(sizes, self._rare_cells(held, offers), held.is_noisy)
        terms = held.terms(clearance) if groups else {}
        masked = {part: held.masker.mask(part, terms[part], groups[part]) for part in groups}
        held.groups = groups
        return {"masked": masked, "sealed": sealed}

    def _rare_cells(self, held: _HeldSum, offers: Mapping[str, Offer]) -> np.ndarray:
        """Marks the cells that have too few people here, or that other sites don't hide."""
        if not held.offer.claims[WHOLE].need:
            return held.is_rare
        wholes = claims_on(WHOLE, {site: offer.claims for site, offer in offers.items()})

        def is_exposed(people: np.ndarray) -> bool:
            claims = {
                site: claim._replace(people=min(claim.people, int(count)))
                for (site, claim), count in zip(wholes.items(), people, strict=True)
                if count
            }
            return self._site in claims and self._site not in contributors(claims)

        by_cell = np.stack([offers[site].cells for site in wholes], axis=1)
        patterns, pattern_of = np.unique(by_cell, axis=0, return_inverse=True)
        return held.is_rare | np.array([*map(is_exposed, patterns)], bool)[pattern_of]

    def _clearance(self, parts: dict[Part, int], is_rare: np.ndarray, is_noisy: bool) -> Clearance:
        return Clearance(parts, is_rare, is_noisy, self._clip, self._say)

    def _say_withheld(self, kind: Kind, claims: Claims, released: Sequence[Part]) -> None:
        for part in claims.keys() - {*released}:
            if part == WHOLE or WHOLE in released:
                self._say(describe_withheld(kind, part, claims[part].need))

    def _say(self, what: str) -> None:
        if what not in self._said:
            self._said.add(what)
            _log.warning("This site %s.", what)
