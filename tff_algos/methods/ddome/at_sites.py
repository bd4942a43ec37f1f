"""What differs in DDOME's plan at real sites: what a site tells, and who may train an expert."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tree

from keras_models.base.errors import InputError
from keras_models.base.screening import people_behind
from tff_algos.runtime import Screened
from tff_algos.templates.setting import Population


def screen_moments(values: list[Any], usages: list[Any], people: list[np.ndarray]) -> Screened:
    """Adds up the clients' rows, sums and squares, without the units that few people activate."""
    rows, sums, squares = total = tree.map_structure(lambda *parts: np.sum(parts, 0), *values)
    return Screened(
        people_behind(np.concatenate(usages), np.concatenate(people)),
        lambda is_rare: total._make((rows, sums * ~is_rare, squares * ~is_rare)),
    )


def screen_summary(values: list[Any], usages: list[Any], people: list[np.ndarray]) -> Screened:
    """Returns the summary of all the site's rows, without the units that few people activate.

    Each row counts once, as in the moments. Another weighting, less those, could show one client.
    """
    held = [(value, len(rows)) for value, rows in zip(values, people, strict=True) if len(rows)]
    mean = np.average([value[0] for value, _ in held], 0, [rows for _, rows in held])
    labels = np.sum([value[1] for value in values], 0)
    return Screened(
        people_behind(np.concatenate(usages), np.concatenate(people)),
        lambda is_rare: values[0]._make((np.float32(mean * ~is_rare), labels)),
    )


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
