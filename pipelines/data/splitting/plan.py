"""Decides where every row goes, from labels and client ids alone.

The plan is a function of the seed and of each row's place in its file, so neither the runner nor
its worker count can change it. It takes a few integers a row, and no features.
"""

import dataclasses
from typing import Any

import numpy as np

from pipelines.data.dataset import SHARES
from pipelines.data.options import PartitionOptions
from pipelines.data.splitting import roles as clients_module
from pipelines.data.splitting import schemes
from pipelines.data.splitting.roles import Clients
from pipelines.data.splitting.schemes import Random

MAIN, TEST_SPLIT, SERVER_FILE, UNMAPPED = range(4)  # where a row came from
_VALIDATION_SHARE = 0.1
_DEFAULT_SERVER_SHARE, _DEFAULT_SERVER_ROWS = 0.1, 5000
_PART_ROWS = 2048

# What the pipeline needs to know of a row. A row of part -1 is unused.
PLACEMENT = np.dtype(
    [("part", "i4"), ("share", "i1"), ("domain", "i1"), ("label", "i4"), ("fit", "?")]
)


@dataclasses.dataclass(frozen=True)
class LabelIndex:
    classes: list[str]
    labels: np.ndarray
    origins: np.ndarray
    client_ids: list[str]  # empty without a client column
    owners: np.ndarray  # for the MAIN rows, with a client column
    times: np.ndarray | None = None  # with a time column


@dataclasses.dataclass(frozen=True)
class Plan:
    placements: np.ndarray  # of PLACEMENT
    clients: list[dict[str, Any]]  # client n has part n
    pools: dict[str, dict[str, Any]]  # rows of no client: their `parts` and `examples`
    notes: list[str]


def make_plan(census: LabelIndex, options: PartitionOptions) -> Plan:
    random = np.random.default_rng(options.seed)
    labels = census.labels
    rows: np.ndarray = np.zeros(len(labels), PLACEMENT)
    rows["part"], rows["label"] = -1, labels
    main = np.flatnonzero(census.origins == MAIN)

    if census.client_ids:
        clients = clients_module.from_column(
            census.client_ids, census.owners, labels[main], options, random
        )
        # Held-out clients give the server nothing, and no client gives its last row.
        is_first = schemes.rank_within(clients.owners, random.random(len(main))) == 0
        free = clients.trains[clients.owners] & ~is_first
        free &= _is_early(main, clients.owners, census, options)
        server = _server_rows(main[free], census, options, random)
    else:
        free = _is_early(main, np.zeros(len(main), int), census, options)
        server = _server_rows(main[free], census, options, random)
        main = np.setdiff1d(main, server)
        clients = clients_module.generate(labels[main], options, random)
    rows["part"][main] = clients.owners
    rows["part"][server] = -1

    _split_clients(rows, clients, census.times, options, random)
    domains = _client_domains(clients, options.domains or 1)
    owned = rows["part"] >= 0
    rows["domain"][owned] = domains[rows["part"][owned]]
    roster = _roster(
        rows[owned], clients, domains if options.domains else None, len(census.classes)
    )

    pretrain, rest = _draw(server, labels, -(-2 * len(server) // 5), random)
    validation, public = _draw(rest, labels, len(rest) // 3, random)
    rows["fit"][pretrain] = True
    members = {
        "pretrain": pretrain,
        "validation": validation,
        "public": public,
        "global_test": np.flatnonzero(census.origins == TEST_SPLIT),
    }
    pools, part = {}, len(roster)
    for name, own in members.items():
        rows["part"][own] = part + np.arange(len(own)) // _PART_ROWS
        turns = schemes.rank_within(np.zeros(len(own), int), labels[own], random.random(len(own)))
        rows["domain"][own] = turns % (options.domains or 1)
        parts = list(range(part, part := part + -(-len(own) // _PART_ROWS)))
        pools[name] = {"examples": len(own), "parts": parts}
    return Plan(rows, roster, pools, clients.notes)


def _is_early(
    rows: np.ndarray, groups: np.ndarray, census: LabelIndex, options: PartitionOptions
) -> np.ndarray:
    """With a time column, the server may not learn from the period that is tested."""
    if census.times is None:
        return np.ones(len(rows), bool)
    late = np.ceil(np.bincount(groups) * (options.test_share + _VALIDATION_SHARE))
    return ~schemes.latest(groups, census.times[rows], late)


def _server_rows(
    candidates: np.ndarray, census: LabelIndex, options: PartitionOptions, random: Random
) -> np.ndarray:
    if options.server_data:
        return np.flatnonzero(census.origins == SERVER_FILE)
    if options.server_share is None:
        count = min(round(_DEFAULT_SERVER_SHARE * len(candidates)), _DEFAULT_SERVER_ROWS)
    else:
        count = round(options.server_share * len(candidates))
    count = max(count, min(options.server_share != 0, len(candidates)))
    return _draw(candidates, census.labels, count, random)[0]


def _draw(
    rows: np.ndarray, labels: np.ndarray, count: int, random: Random
) -> tuple[np.ndarray, np.ndarray]:
    """`count` of `rows`, with their label mix, and the others."""
    drawn = schemes.stratified(np.zeros(len(rows), int), labels[rows], np.array([count]), random)
    return rows[drawn], rows[~drawn]


def _split_clients(
    rows: np.ndarray,
    clients: Clients,
    times: np.ndarray | None,
    options: PartitionOptions,
    random: Random,
) -> None:
    """Gives each training client a test share, and a validation share if no client is for that."""
    fractions = {"test": options.test_share}
    if "validation" not in clients.roles:
        fractions["validation"] = _VALIDATION_SHARE
        clients.notes.append("No client is held out for validation: a share of each is used.")
    left = np.flatnonzero((rows["part"] >= 0) & clients.trains[rows["part"]])
    for share, fraction in fractions.items():
        sizes = np.bincount(rows["part"][left], minlength=len(clients.ids))
        counts = clients_module.share_sizes(sizes, fraction, least=share == "test")
        if times is None:
            drawn = schemes.stratified(rows["part"][left], rows["label"][left], counts, random)
        else:
            drawn = schemes.latest(rows["part"][left], times[left], counts)
        rows["share"][left[drawn]] = SHARES.index(share)
        left = left[~drawn]
    rows["fit"][left] = True


def _client_domains(clients: Clients, count: int) -> np.ndarray:
    """In turn within each role, so that every role sees every domain."""
    _, roles = np.unique(clients.roles, return_inverse=True)
    return schemes.rank_within(roles) % count


def _roster(
    rows: np.ndarray, clients: Clients, domains: np.ndarray | None, classes: int
) -> list[dict[str, Any]]:
    total = len(clients.ids)
    kept = rows[rows["share"] != SHARES.index("test")]
    labels = clients_module.label_counts(kept["part"].astype(int), kept["label"], total, classes)
    shares = clients_module.label_counts(
        rows["part"].astype(int), rows["share"], total, len(SHARES)
    )
    return [
        {
            "id": clients.ids[number],
            "role": clients.roles[number],
            "domain": None if domains is None else int(domains[number]),
            **({"tier": clients.tiers[number]} if number < len(clients.tiers) else {}),
            "examples": int(labels[number].sum()),
            "label_counts": labels[number].tolist(),
            "shares": dict(zip(SHARES, shares[number].tolist(), strict=True)),
        }
        for number in range(total)
    ]
