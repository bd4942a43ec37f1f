"""Decides where every row goes, from labels and client ids alone.

The plan is a function of the seed and of each row's place in its file, so neither the runner nor
its worker count can change it. It needs a few integers for each row, and no features. Where the
input names the clients, what happens to a client's rows does not depend on other clients' rows,
unless a person has rows at both. With a group column, whole people are dealt instead of rows.
"""

import dataclasses
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import MAIN, SERVER_FILE, TEST_SPLIT, UNMAPPED
from pipelines.data.splitting import roles, schemes
from pipelines.data.splitting.people import People, PersonDraws
from pipelines.data.splitting.roles import Clients
from pipelines.data.splitting.schemes import Draws, Stream

_VALIDATION_SHARE = 0.1
_DEFAULT_SERVER_SHARE, _DEFAULT_SERVER_ROWS = 0.1, 5000
_PRETRAIN_SHARE = 0.4  # of the server's rows; a third of the others validate
_PART_ROWS = 2048

# Where one row goes. Part -1 means unused, and `fit` marks the rows that preprocessing is fit on.
PLACEMENT = np.dtype(
    [
        ("part", "i4"),
        ("share", "i1"),
        ("domain", "i1"),
        ("label", "i4"),
        ("fit", "?"),
        ("person", "i4"),
    ]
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
    people: People | None = None  # with a group column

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
    rows["person"] = index.people.numbers if index.people else np.arange(len(labels))
    people = _people_to_deal(index.people, main, groups[main])
    names: list[str | int] = [*ids, MAIN, TEST_SPLIT, SERVER_FILE, UNMAPPED]
    draws = Draws(options.seed, names, groups)
    if people:
        draws = PersonDraws(options.seed, names, groups, people)

    is_free = _is_early(main, groups[main], index, people, options)
    if ids or people:  # no client gives the server its last row
        is_free &= schemes.rank_within(groups[main], draws.per_row(Stream.KEPT_ROW, main)) > 0
    if ids:
        clients = roles.from_column(ids, index.owners, labels[main], options)
        is_free &= clients.trains[clients.owners]  # held-out clients give it nothing
        free = main[~draws.together(main, ~is_free)]
        server = _server_rows(free, int(clients.trains.sum()), index, options, draws)
    else:
        server = _server_rows(main[~draws.together(main, ~is_free)], 1, index, options, draws)
        main = np.setdiff1d(main, server)
        clients = _generate(main, labels[main], people, options)
    rows["part"][main] = clients.owners
    rows["part"][server] = -1

    _split_clients(rows, clients, index, people, options)
    # Domains are dealt in turn within each role, so that every role sees every domain.
    role_numbers = np.unique(clients.roles, return_inverse=True)[1]
    domain_count = options.domains or 1
    domains = schemes.rank_within(role_numbers) % domain_count
    owned = rows["part"] >= 0
    rows["domain"][owned] = domains[rows["part"][owned]]
    roster = _roster(rows[owned], clients, domains if options.domains else None, index)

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
    if people:
        latest = ", and those who came last are tested" * (index.times is not None)
        clients.notes.append(f"A person's rows stay on one side of every split{latest}.")
        clients.notes += _overlap_notes(rows, clients, index, people)
    elif index.people:
        clients.notes.append("Each client is one person, so its rows are split.")
    return Plan(rows, roster, pools, clients.notes, from_clients)


def _people_to_deal(people: People | None, rows: np.ndarray, groups: np.ndarray) -> People | None:
    """Returns None if each client is one person, since its rows must then be split."""
    if people and len(people.in_groups(rows, groups)[0]) > len(np.unique(groups)):
        return people
    return None


def _generate(
    rows: np.ndarray, labels: np.ndarray, people: People | None, options: PartitionOptions
) -> Clients:
    """Makes up clients. A person goes to one of them, by the label that most of their rows have."""
    if not people:
        return roles.generate(labels, options)
    commonest, person_of_row = people.commonest(rows, labels)
    clients = roles.generate(commonest, options, len(rows))
    dealt = clients.owners[clients.owners >= 0]
    if np.bincount(dealt)[clients.trains].max() < 2:
        raise InputError(
            f"There are too few people ({len(commonest):,}) for any client to train on one and "
            "test on another. Lower --clients, or pass their column to --client_column."
        )
    return dataclasses.replace(clients, owners=clients.owners[person_of_row])


def _overlap_notes(
    rows: np.ndarray, clients: Clients, index: LabelIndex, people: People
) -> list[str]:
    """Warns of people whom the input itself puts on two sides."""
    is_owned = (rows["part"] >= 0) & (index.origins == MAIN) & (rows["part"] < len(clients.ids))
    is_held_out = is_owned & ~clients.trains[np.where(is_owned, rows["part"], 0)]
    sides = {
        "at a held-out client": is_held_out,
        "in the input's test split": index.origins == TEST_SPLIT,
        "in --server_data": index.origins == SERVER_FILE,
    }
    training = people.index[is_owned & ~is_held_out]
    return [
        f"Warning: a training client has rows of people who are also {side}: {count:,}. Scores "
        "may flatter the model."
        for side, is_there in sides.items()
        if is_there.any() and (count := len(np.intersect1d(training, people.index[is_there])))
    ]


def _is_early(
    rows: np.ndarray,
    groups: np.ndarray,
    index: LabelIndex,
    people: People | None,
    options: PartitionOptions,
) -> np.ndarray:
    """Marks the rows that the server may take: with a time column, none of the tested period."""
    if index.times is None:
        return np.ones(len(rows), bool)
    fraction = options.test_share + (options.validation_share or _VALIDATION_SHARE)
    if people:
        return ~people.share(Stream.TEST, rows, groups, fraction, index.times)
    late = np.ceil(np.bincount(groups) * fraction)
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
    drawn = draws.per_row(Stream.SERVER, candidates)
    return candidates[drawn == drawn.min(initial=1)]


def _server_pools(server: np.ndarray, index: LabelIndex, draws: Draws) -> dict[str, np.ndarray]:
    """Splits the server's rows 2:1:2. If it has any, at least one is for pretraining."""

    def pick(stream: Stream, rows: np.ndarray, share: float) -> np.ndarray:
        return rows[draws.stratified(stream, rows, index.order, share * draws.sizes(rows))]

    pretrain = pick(Stream.PRETRAIN, server, _PRETRAIN_SHARE)
    if not len(pretrain):
        pretrain = server[draws.together(server, np.arange(len(server)) == 0)]
    rest = np.setdiff1d(server, pretrain)
    validation = pick(Stream.SERVER_VALIDATION, rest, 1 / 3)
    public = np.setdiff1d(rest, validation)
    return {"pretrain": pretrain, "validation": validation, "public": public}


def _split_clients(
    rows: np.ndarray,
    clients: Clients,
    index: LabelIndex,
    people: People | None,
    options: PartitionOptions,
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
        if people:
            drawn = people.share(stream, left, rows["part"][left], fraction, index.times)
        elif index.times is None:
            drawn = draws.stratified(stream, left, index.order, counts)
        else:
            drawn = schemes.latest(rows["part"][left], index.times[left], counts)
        rows["share"][left[drawn]] = SHARES.index(stream.name.lower())
        left = left[~drawn]
    rows["fit"][left] = True


def _roster(
    rows: np.ndarray, clients: Clients, domains: np.ndarray | None, index: LabelIndex
) -> list[dict[str, Any]]:
    """Returns the entries of clients.json."""
    total, classes = len(clients.ids), len(index.classes)
    kept = rows[rows["share"] != SHARES.index("test")]
    labels = roles.label_counts(kept["part"].astype(int), kept["label"], total, classes)
    shares = roles.label_counts(rows["part"].astype(int), rows["share"], total, len(SHARES))
    people = shares
    if index.people:
        places = rows["part"].astype(np.int64) * len(SHARES) + rows["share"]
        places = np.unique(places << 32 | rows["person"]) >> 32
        people = np.bincount(places, minlength=shares.size).reshape(shares.shape)
    return [
        {
            "id": clients.ids[number],
            "role": clients.roles[number],
            "domain": None if domains is None else int(domains[number]),
            **({"tier": clients.tiers[number]} if number < len(clients.tiers) else {}),
            "examples": int(labels[number].sum()),
            "label_counts": labels[number].tolist(),
            "shares": dict(zip(SHARES, shares[number].tolist(), strict=True)),
            "people": dict(zip(SHARES, people[number].tolist(), strict=True)),
        }
        for number in range(total)
    ]
