"""The rule that says whose terms may go into a sum. Each site and the coordinator apply it."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from keras_models.base.people import MIN_PEOPLE
from tff_algos.runtime.backends.sites.blanking import MIN_PEOPLE_ALONE

# A sum has a part for each key of a keyed upload, such as an expert, and one part for all else.
Part = tuple[str, int]  # the upload's name and the key
WHOLE: Part = ("", 0)


class Kind(enum.StrEnum):
    """What a site is asked for."""

    UPDATE = enum.auto()
    SCORES = enum.auto()
    STATISTICS = enum.auto()

    @property
    def people_alone(self) -> int:
        """How many people must be behind a site's term if it is seen on its own."""
        return MIN_PEOPLE_ALONE if self == Kind.UPDATE else MIN_PEOPLE


class Need(enum.IntEnum):
    """Why a site's term must be hidden among other sites'."""

    NONE = 0
    FEW_PEOPLE = 1
    DEMANDED = 2


class Claim(NamedTuple):
    """What a site tells the others about its term. The counts stop at what the rule asks for.

    Attributes:
        need: Whether the term must be hidden.
        people: How many people it hides the others' terms among. It is 0 if the term is zero, or
            is known from another answer.
        rows: The same for rows. A model update of few rows can be solved for them.
    """

    need: Need
    people: int
    rows: int

    @classmethod
    def read(cls, sent: tuple[int, int, int]) -> "Claim":
        need, people, rows = sent
        return cls(Need(need), int(people), int(rows))

    def plain(self) -> tuple[int, int, int]:
        return int(self.need), self.people, self.rows


Claims = Mapping[Part, Claim]  # of one site


def contributors(claims: Mapping[str, Claim]) -> list[str]:
    """Returns the sites whose terms go into a sum.

    Any site can subtract its own term from the result. So the sum hides the terms only if enough
    people and rows are left without the largest. Otherwise, terms that must be hidden stay out.
    """
    people, rows = [claim.people for claim in claims.values()], [c.rows for c in claims.values()]
    hides = _without_largest(people) >= MIN_PEOPLE and _without_largest(rows) >= MIN_PEOPLE_ALONE
    return sorted(site for site, claim in claims.items() if hides or not claim.need)


def contributors_by_part(claims: Mapping[str, Claims]) -> dict[Part, list[str]]:
    """Applies `contributors` to each part that has any, given each site's claims."""
    parts = sorted({part for of_site in claims.values() for part in of_site})
    groups = {part: contributors(claims_on(part, claims)) for part in parts}
    return {part: sites for part, sites in groups.items() if sites}


def claims_on(part: Part, claims: Mapping[str, Claims]) -> dict[str, Claim]:
    return {site: of_site[part] for site, of_site in claims.items() if part in of_site}


def describe_withheld(kind: Kind, part: Part, need: Need) -> str:
    """Says what a site has withheld and why, as the end of a sentence that starts with the site."""
    what = f"its {kind}" if part == WHOLE else f"its update of {part[0]}[{part[1]}]"
    why = f"fewer than {kind.people_alone} people are behind it"
    if need == Need.DEMANDED:
        why = "only a sum over sites may be seen"
    return f"withholds {what}: {why}, and the other sites add too little to hide it"


def _without_largest(counts: list[int]) -> int:
    return sum(counts) - max(counts, default=0)
