"""What differs in DDOME's plan at real sites: what a site tells, and who may train an expert."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from keras_models.base.screening import people_behind
from keras_models.core.network import Network
from tff_algos.runtime import Screened
from tff_algos.runtime.backends.sites.blanking import MIN_PEOPLE_ALONE
from tff_algos.templates.setting import Population

# A unit's sum and sum of squares are two equations, and each person has an unknown for each input.
# With more than half as many equations as unknowns, a search begins to find the rows.
_UNITS_PER_INPUT = MIN_PEOPLE_ALONE // 4
IGNORED = 1e6  # as the spread of a unit that sites withhold, it leaves that unit without effect


def units_told(network: Network) -> int:
    """Returns how many of an embedding's first units a site tells anything about."""
    return _UNITS_PER_INPUT * math.prod(size or 1 for size in network.input_spec.shape[1:])


def screen_moments(units: int, values: list[Any], usages: list[Any], people: list[Any]) -> Screened:
    """Adds up the clients' rows, sums and squares, for the first `units` that are not rare."""
    rows, sums, squares = (_total(name, values) for name in ("rows", "sums", "products"))
    return _screened(units, usages, people, lambda shown: (rows, sums * shown, squares * shown))


def screen_summary(units: int, values: list[Any], usages: list[Any], people: list[Any]) -> Screened:
    """Returns the summary of all the site's rows, for the same units.

    Each row counts once, as in the moments. Another weighting, less those, could show one client.
    """
    pairs = zip(values, map(len, people), strict=True)
    mean = sum(rows * value["embedding"] for value, rows in pairs if rows) / sum(map(len, people))
    labels = _total("label_counts", values)
    return _screened(units, usages, people, lambda shown: (mean * shown, labels))


def _total(name: str, values: list[Any]) -> np.ndarray:
    return np.asarray(np.sum([value[name] for value in values], 0))


def _screened(
    units: int, usages: list[Any], people: list[Any], only: Callable[[np.ndarray], Any]
) -> Screened:
    counts = people_behind(np.concatenate(usages), np.concatenate(people))
    is_told = np.arange(len(counts)) < units
    return Screened(counts * is_told, lambda is_rare: only(is_told & ~is_rare))


def tie_sites(population: Population, experts: int, hides: bool) -> list[list[int]] | None:
    """Deals the dataset's anchors to the experts, and adds other sites until each may be trained.

    It returns None if there are too few sites for that.
    """
    spare = sorted(population.ordinary, key=population.people.__getitem__)
    ties = [[*population.anchors[expert::experts]] for expert in range(experts)]
    for sites in ties:
        while not population.may_train(sites, hides):
            if not spare:
                return None
            sites.append(spare.pop())
    return ties


def most_experts(population: Population, wanted: int, hides: bool) -> int:
    """Returns the largest number of experts, up to `wanted`, that the sites may all train."""
    return next((count for count in range(wanted, 1, -1) if tie_sites(population, count, hides)), 1)


def require_ties(population: Population, experts: int, hides: bool) -> list[list[int]]:
    """Returns the sites of each expert, or refuses that many experts."""
    if ties := tie_sites(population, experts, hides):
        return ties
    if experts == 1:
        return [population.everyone]
    raise InputError(
        f"These {len(population.ids)} sites can't train {experts} experts: "
        f"{population.rule_for_updates(hides)}. Pass --experts "
        f"{most_experts(population, experts, hides)}."
    )


def require_trainable(
    population: Population, anchors: Sequence[Sequence[int]], hides: bool
) -> None:
    """Refuses named anchors whose update of their expert would always be withheld."""
    for sites in anchors:
        if not population.may_train(sites, hides):
            raise InputError(
                f"{'+'.join(population.ids[site] for site in sites)} can't train an expert: "
                f"{population.rule_for_updates(hides)}. Tie more sites to it, as in --anchors "
                "north+south,east+west."
            )
