"""The coordinator's side of a masked sum. `gate.py` has the site's side."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from tff_algos.runtime.backends.sites import masking
from tff_algos.runtime.backends.sites.hiding import (
    WHOLE,
    Claim,
    Claims,
    Kind,
    Part,
    contributors_by_part,
    describe_withheld,
)
from tff_algos.runtime.contexts import ClusterError

Message = dict[str, Any]
Ask = Callable[[str, Any], Any]  # sends one site a kind of request, and returns its answer
T = TypeVar("T")
# What reading an answer may raise, if it is not what was asked for.
MALFORMED = AttributeError, LookupError, OverflowError, TypeError, ValueError
_MAX_RESTARTS = 10
_log = logging.getLogger("fedweave")


class Sites(Protocol):
    """A federation's sites, however they are reached."""

    names: list[str]

    def gather(self, tasks: Mapping[str, Callable[[Ask], T]]) -> dict[str, T]:
        """Runs each site's task, all at once. Returns the results that came in time."""


class Offer(NamedTuple):
    """A site's word that it holds terms for a sum. It tells nothing of the terms themselves."""

    key: bytes  # the site's public key for this sum
    claims: Claims
    cells: np.ndarray  # for each cell that a screen knows of, the people in it, as in a `Claim`

    @classmethod
    def read(cls, sent: Message) -> "Offer":
        """Raises one of `MALFORMED` unless a site has sent an offer."""
        cells = np.asarray(sent["cells"], np.int8).ravel()
        return cls(masking.checked_key(sent["key"]), read_claims(sent["claims"]), cells)

    def plain(self) -> Message:
        return {"key": self.key, "claims": plain_claims(self.claims), "cells": self.cells}

    def equals(self, other: "Offer") -> bool:
        return self[:2] == other[:2] and np.array_equal(self.cells, other.cells)


def read_claims(sent: list[Any]) -> Claims:
    return {(str(name), int(key)): Claim.read(claim) for name, key, claim in sent}


def plain_claims(claims: Claims) -> list[Any]:
    return [[*part, claim.plain()] for part, claim in claims.items()]


class Summed(NamedTuple):
    totals: dict[Part, list[np.ndarray]]
    groups: dict[Part, list[str]]  # the sites in each total
    offers: dict[str, Offer]  # of the sites that stayed to the end


def sum_at_sites(
    sites: Sites, kind: str, body: object, like: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], list[str]]:
    """Sends all sites a request that they answer with `Gate.offer_statistics`.

    Returns:
        The sum of their arrays, which are like those in `like`, and the sites that are in it.
    """

    def attempt() -> Summed | None:
        answers = sites.gather(dict.fromkeys(sites.names, lambda ask: ask(kind, body)))
        try:
            offers = {site: Offer.read(answer) for site, answer in answers.items()}
        except MALFORMED:
            raise ClusterError("A site sent a malformed part of a masked sum.") from None
        return masked_sum(sites, offers, lambda _: like)

    totals, groups, offers = until_whole(attempt)
    for site in sorted(offers.keys() - groups.get(WHOLE, [])):
        need = offers[site].claims[WHOLE].need
        _log.warning("The site %s %s.", site, describe_withheld(Kind.STATISTICS, WHOLE, need))
    return totals.get(WHOLE, [*map(np.zeros_like, like)]), groups.get(WHOLE, [])


def until_whole(attempt: Callable[[], T | None]) -> T:
    """Asks for a sum again while it fails because a site has restarted, and so lost its term."""
    for _ in range(_MAX_RESTARTS):
        if (result := attempt()) is not None:
            return result
    raise ClusterError(
        f"A masked sum failed {_MAX_RESTARTS} times in a row. Look in the sites' output for one "
        "that keeps restarting, and then resume the run."
    )


def masked_sum(
    sites: Sites,
    offers: dict[str, Offer],
    like: Callable[[Part], Sequence[np.ndarray]],
    early: Mapping[str, Any] | None = None,
) -> Summed | None:
    """Adds up what the sites have offered, or returns None if they must be asked again.

    `like` gives arrays with the shapes and types of a part's terms. `early` has every site's
    masked terms, if all have already masked them for these very offers.
    """
    while groups := contributors_by_part({site: offer.claims for site, offer in offers.items()}):
        shown = {site: offer.plain() for site, offer in offers.items()}
        replies = early or _step(sites, "mask", dict.fromkeys(offers, shown))
        if None in replies.values():
            return None
        delivered = [site for site, reply in replies.items() if reply != "declined"]
        if len(delivered) < len(offers):
            offers, early = {site: offers[site] for site in delivered}, None
            continue
        try:
            sealed = {
                to: {site: replies[site]["sealed"][to] for site in offers if site != to}
                for to in offers
            }
            seeds = next(filter(None, _step(sites, "reveal", sealed).values()), None)
            if not seeds:
                return None
            totals = {
                part: masking.unmask(part, _vectors(part, group, replies), seeds, like(part))
                for part, group in groups.items()
            }
        except MALFORMED:
            raise ClusterError("A site sent a malformed part of a masked sum.") from None
        return Summed(totals, groups, offers)
    return Summed({}, {}, offers)


def _vectors(part: Part, group: list[str], replies: Mapping[str, Any]) -> dict[str, np.ndarray]:
    vectors = {site: replies[site]["masked"][part] for site in group}
    if any(vector.dtype != np.uint64 or vector.ndim != 1 for vector in vectors.values()):
        raise TypeError
    return vectors


def _step(sites: Sites, step: str, by_site: Mapping[str, object]) -> dict[str, Any]:
    def take(given: object, ask: Ask) -> object:
        return ask("secure_sum", {"step": step, "given": given})

    return sites.gather({site: functools.partial(take, given) for site, given in by_site.items()})
