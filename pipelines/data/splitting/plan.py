"""Decides where every row goes, from labels and client ids alone.

The plan is a function of the seed and of each row's place in its file, so neither the runner nor
its worker count can change it. It needs a few integers for each row, and no features. Where the
input names the clients, what happens to a client's rows does not depend on other clients' rows.
"""

import dataclasses
from typing import Any

import numpy as np

from pipelines.data.dataset import SHARES
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import MAIN, SERVER_FILE, TEST_SPLIT, UNMAPPED
from pipelines.data.splitting import roles, schemes
from pipelines.data.splitting.roles import Clients
from pipelines.data.splitting.schemes import Draws, Stream

_VALIDATION_SHARE = 0.1
_DEFAULT_SERVER_SHARE, _DEFAULT_SERVER_ROWS = 0.1, 5000
_PRETRAIN_SHARE = 0.4  # of the server's rows; a third of the others validate
_PART_ROWS = 2048

# Where one row goes. Part -1 means unused, and `fit` marks the rows that preprocessing is fit on.
PLACEMENT = np.dtype(
    [("part", "i4"), ("share", "i1"), ("domain", "i1"), ("label", "i4"), ("fit", "?")]
)


@dataclasses.dataclass(frozen=True)
class LabelIndex:
    """Holds each row's label, origin and client: all that the plan depends on."""

    classes: list[str]
    labels: np.ndarray
    origins: np.ndarray
    client_ids: list[str]  # empty without a client column
    owners: np.ndarray  # for the MAIN rows, with a client column
    times: np.ndarray | None = None  # with a time column
    ranks: np.ndarray | None = None  # of float targets, whose `labels` are only their strata

    @property
    def order(self) -> np.ndarray:
        """A key that sorts rows by target. Unlike a stratum, it does not depend on other rows."""
        return self.labels if self.ranks is None else self.ranks


@dataclasses.dataclass(frozen=True)
class Plan:
    placements: np.ndarray  # of PLACEMENT
    clients: list[dict[str, Any]]  # client n has part n
    pools: dict[str, dict[str, Any]]  # rows of no client: their `parts` and `examples`
    notes: list[str]
    server_rows_from_clients: int  # only clients that the input names count


def make_plan(index: LabelIndex, options: PartitionOptions) -> Plan:
    """Gives each row to a client or to one of the server's pools."""
    labels, ids = index.labels, index.client_ids
    rows: np.ndarray = np.zeros(len(labels), PLACEMENT)
    rows["part"], rows["label"] = -1, labels
    main = np.flatnonzero(index.origins == MAIN)
    groups = len(ids) + index.origins.astype(int)
    if ids:
        groups[main] = index.owners
    draws = Draws(options.seed, [*ids, MAIN, TEST_SPLIT, SERVER_FILE, UNMAPPED], groups)

    is_free = _is_early(main, groups[main], index, options)
    if ids:
        clients = roles.from_column(ids, index.owners, labels[main], options)
        # Held-out clients give the server nothing, and no client gives its last row.
        is_kept = schemes.rank_within(clients.owners, draws.per_row(Stream.KEPT_ROW, main)) == 0
        is_free &= clients.trains[clients.owners] & ~is_kept
        server = _server_rows(main[is_free], int(clients.trains.sum()), index, options, draws)
    else:
        server = _server_rows(main[is_free], 1, index, options, draws)
        main = np.setdiff1d(main, server)
        clients = roles.generate(labels[main], options)
    rows["part"][main] = clients.owners
    rows["part"][server] = -1

    _split_clients(rows, clients, index, options)
    # Domains are dealt in turn within each role, so that every role sees every domain.
    role_numbers = np.unique(clients.roles, return_inverse=True)[1]
    domain_count = options.domains or 1
    domains = schemes.rank_within(role_numbers) % domain_count
    owned = rows["part"] >= 0
    rows["domain"][owned] = domains[rows["part"][owned]]
    roster = _roster(rows[owned], clients, domains if options.domains else None, len(index.classes))

    members = _server_pools(server, index, draws)
    members["global_test"] = np.flatnonzero(index.origins == TEST_SPLIT)
    rows["fit"][members["pretrain"]] = True
    pools, part = {}, len(roster)
    first_domains = (draws.per_group(Stream.DOMAIN) * domain_count).astype(int)
    for name, pool in members.items():
        rows["part"][pool] = part + np.arange(len(pool)) // _PART_ROWS
        turns = schemes.rank_within(
            groups[pool], index.order[pool], draws.per_row(Stream.DOMAIN, pool)
        )
        rows["domain"][pool] = (first_domains[groups[pool]] + turns) % domain_count
        parts = list(range(part, part := part + -(-len(pool) // _PART_ROWS)))
        pools[name] = {"examples": len(pool), "parts": parts}
    from_clients = len(server) if ids and not options.server_data else 0
    return Plan(rows, roster, pools, clients.notes, from_clients)


def _is_early(
    rows: np.ndarray, groups: np.ndarray, index: LabelIndex, options: PartitionOptions
) -> np.ndarray:
    """Marks the rows that the server may take: with a time column, none of the tested period."""
    if index.times is None:
        return np.ones(len(rows), bool)
    validation = options.validation_share or _VALIDATION_SHARE
    late = np.ceil(np.bincount(groups) * (options.test_share + validation))
    return ~schemes.latest(groups, index.times[rows], late)


def _server_rows(
    candidates: np.ndarray, donors: int, index: LabelIndex, options: PartitionOptions, draws: Draws
) -> np.ndarray:
    """Picks the server's rows. Each of the `donors` groups decides alone which rows it gives."""
    if options.server_data:
        return np.flatnonzero(index.origins == SERVER_FILE)
    sizes = draws.sizes(candidates)
    if options.server_share is None:
        counts = np.minimum(_DEFAULT_SERVER_SHARE * sizes, _DEFAULT_SERVER_ROWS / donors)
    else:
        counts = options.server_share * sizes
    picked = candidates[draws.stratified(Stream.SERVER, candidates, index.order, counts)]
    if len(picked) or options.server_share == 0:
        return picked
    return candidates[np.argsort(draws.per_row(Stream.SERVER, candidates))[:1]]


def _server_pools(server: np.ndarray, index: LabelIndex, draws: Draws) -> dict[str, np.ndarray]:
    """Splits the server's rows 2:1:2. If it has any, at least one is for pretraining."""

    def pick(stream: Stream, rows: np.ndarray, share: float) -> np.ndarray:
        return rows[draws.stratified(stream, rows, index.order, share * draws.sizes(rows))]

    pretrain = pick(Stream.PRETRAIN, server, _PRETRAIN_SHARE)
    pretrain = pretrain if len(pretrain) else server[:1]
    rest = np.setdiff1d(server, pretrain)
    validation = pick(Stream.SERVER_VALIDATION, rest, 1 / 3)
    public = np.setdiff1d(rest, validation)
    return {"pretrain": pretrain, "validation": validation, "public": public}


def _split_clients(
    rows: np.ndarray, clients: Clients, index: LabelIndex, options: PartitionOptions
) -> None:
    """Marks each training client's test share in `rows`.

    It also marks a validation share, if that is asked for or no client is held out for validation.
    """
    fractions = {Stream.TEST: options.test_share}
    if options.validation_share or "validation" not in clients.roles:
        fractions[Stream.VALIDATION] = options.validation_share or _VALIDATION_SHARE
    if "validation" not in clients.roles:
        clients.notes.append("No client is held out for validation: a share of each is used.")
    draws = Draws(options.seed, clients.ids, rows["part"])
    left = np.flatnonzero((rows["part"] >= 0) & clients.trains[rows["part"]])
    for stream, fraction in fractions.items():
        counts = roles.share_sizes(draws.sizes(left), fraction, stream == Stream.TEST)
        if index.times is None:
            drawn = draws.stratified(stream, left, index.order, counts)
        else:
            drawn = schemes.latest(rows["part"][left], index.times[left], counts)
        rows["share"][left[drawn]] = SHARES.index(stream.name.lower())
        left = left[~drawn]
    rows["fit"][left] = True


def _roster(
    rows: np.ndarray, clients: Clients, domains: np.ndarray | None, classes: int
) -> list[dict[str, Any]]:
    """Returns the entries of clients.json."""
    total = len(clients.ids)
    kept = rows[rows["share"] != SHARES.index("test")]
    labels = roles.label_counts(kept["part"].astype(int), kept["label"], total, classes)
    shares = roles.label_counts(rows["part"].astype(int), rows["share"], total, len(SHARES))
    return [
        {
            "id": clients.ids[number],
            "role": clients.roles[number],
            "domain": None if domains is None else int(domains[number]),
            **({"tier": clients.tiers[number]} if number < len(clients.tiers) else {}),
            "examples": int(labels[number].sum()),
            "label_counts": labels[number].tolist(),
            "shares": dict(zip(SHARES, shares[number].tolist(), strict=True)),
            "people": dict(zip(SHARES, shares[number].tolist(), strict=True)),
        }
        for number in range(total)
    ]
