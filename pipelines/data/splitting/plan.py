"""Decides where every row goes, from labels, client ids and keys alone.

The plan deals people. A person's side is a function of the seed and of their key, so neither the
runner nor the order or the length of the file can change it. It needs a few integers for each row,
and no features. Where the input names the clients, the rows that a client trains on do not depend
on other clients' rows, unless a person has rows at both.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import MAIN, SERVER_FILE, TEST_SPLIT, UNMAPPED
from pipelines.data.splitting import overlaps, roles, schemes
from pipelines.data.splitting.people import People
from pipelines.data.splitting.roles import Clients
from pipelines.data.splitting.schemes import Draws, Stream
from pipelines.data.splitting.windows import Stretches

VALIDATION_SHARE = 0.1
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
    """Holds each row's label, origin, client and keys: all that the plan depends on."""

    classes: list[str]
    labels: np.ndarray
    origins: np.ndarray
    client_ids: list[str]  # empty without a client column
    owners: np.ndarray  # for the MAIN rows, with a client column
    row_keys: np.ndarray  # who each row is, if nothing groups the rows
    times: np.ndarray | None = None  # with a time column
    ranks: np.ndarray | None = None  # of float targets, whose `labels` are only their strata
    people: People | None = None  # with a group column
    contents: np.ndarray | None = None  # keys of the features, unless equal ones are mere chance
    stretches: Stretches | None = None  # if the texts are sliding windows
    periods: np.ndarray | None = None  # for windows of series, whose times have settled their share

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
    left_out: list[str]  # sentences that count the rows which would have flattered a score
    has_people: bool  # whether some rows are one person's, or copies of each other


def make_plan(index: LabelIndex, options: PartitionOptions) -> Plan:
    """Gives each row to a client or to one of the server's pools."""
    return _Planner(index, options).plan()


class _Planner:
    def __init__(self, index: LabelIndex, options: PartitionOptions) -> None:
        self._index, self._options = index, options
        ids = index.client_ids
        self._main = main = np.flatnonzero(index.origins == MAIN)
        # A group is a named client, or else the file that a row came from.
        self._groups = len(ids) + index.origins.astype(int)
        if ids:
            self._groups[main] = index.owners
        self._draws = Draws(options.seed, [*ids, MAIN, TEST_SPLIT, SERVER_FILE, UNMAPPED])

        named, groups = index.people, self._groups[main]
        if named and len(named.in_groups(main, groups)[0]) == len(np.unique(groups)):
            named = None  # each client is one person, so its rows must be split
        if index.periods is not None:
            named = None  # everybody is tested later than they train
        if index.stretches and not named:
            named = People(index.stretches.first, options.seed)
        self._is_grouped = named is not None
        self._people = named or People(index.row_keys, options.seed)

        self._rows: np.ndarray = np.zeros(len(index.labels), PLACEMENT)
        self._rows["part"], self._rows["label"] = -1, index.labels
        counted = index.people or (People(index.row_keys, options.seed) if named else self._people)
        self._rows["person"] = counted.numbers
        self._has_people = bool(index.people) or counted.count < len(index.labels)

    def plan(self) -> Plan:
        index, options, rows, main = self._index, self._options, self._rows, self._main
        families, notes = self._families()
        if ids := index.client_ids:
            clients = roles.from_column(ids, index.owners, index.labels[main], families, options)
            server = self._server_rows(clients.trains[clients.owners], int(clients.trains.sum()))
        else:
            server = self._server_rows(np.ones(len(main), bool), 1)
            main = np.setdiff1d(main, server, assume_unique=True)
            clients = self._generate(main)
        rows["part"][main] = clients.owners
        rows["part"][server] = -1
        if index.periods is None:
            self._split_clients(clients)
        else:
            self._split_by_period(clients, index.periods)

        members = self._server_pools(server)
        members["global_test"] = np.flatnonzero(index.origins == TEST_SPLIT)
        rows["fit"][members["pretrain"]] = True
        left_out = self._leave_out_seen(clients, members, across_clients=not notes)
        left_out += self._drop_empty(clients)

        # Domains are dealt in turn within each role, so that every role sees every domain.
        role_numbers = np.unique(clients.roles, return_inverse=True)[1]
        domains = schemes.rank_within(role_numbers) % (options.domains or 1)
        owned = rows["part"] >= 0
        rows["domain"][owned] = domains[rows["part"][owned]]
        roster = _roster(
            rows[owned], clients, domains if options.domains else None, len(index.classes)
        )
        pools = self._place_pools(members, len(roster))
        from_clients = len(server) if ids and not options.server_data else 0
        notes = [*clients.notes, *notes, *self._split_notes()]
        return Plan(rows, roster, pools, notes, from_clients, left_out, self._has_people)

    def _families(self) -> tuple[np.ndarray, list[str]]:
        """Finds the clients that have the same people. A note says that they only seem to."""
        index, separate = self._index, np.arange(len(self._index.client_ids))
        if not (index.people and index.client_ids):
            return separate, []
        families = overlaps.families_of(index.people, self._main, index.owners)
        if not overlaps.ids_restart(families):
            return families, []
        return separate, [
            "Most clients have the same ids, so each is taken to number its own people. If they "
            "are the same people, a held-out client is new, but its people are not."
        ]

    def _split_notes(self) -> list[str]:
        index = self._index
        if index.periods is not None:
            return []
        if self._people is index.people:
            latest = ", and those who came last are tested" * (index.times is not None)
            return [f"A person's rows stay on one side of every split{latest}."]
        notes = ["Each client is one person, so its rows are split."] * bool(index.people)
        if index.stretches:
            return [*notes, "The texts overlap, so they are split a stretch at a time."]
        if copies := len(self._main) - np.count_nonzero(
            np.bincount(self._people.index[self._main])
        ):
            notes.append(f"Rows that repeat another stay on its side of every split: {copies:,}.")
        return notes

    def _share(
        self, stream: Stream, rows: np.ndarray, groups: np.ndarray, fraction: float
    ) -> np.ndarray:
        """Marks about a `fraction` of the `rows` of each group: with a time column, the latest."""
        if (times := self._index.times) is None:
            return self._people.drawn(stream, rows, groups, fraction)
        if self._is_grouped:
            return self._people.latest(stream, rows, groups, fraction, times)
        counts = roles.share_sizes(np.bincount(groups), fraction, stream == Stream.TEST)
        return schemes.latest(groups, times[rows], counts)

    def _server_rows(self, may_give: np.ndarray, donors: int) -> np.ndarray:
        """Picks the server's rows. Each of the `donors` groups decides alone which it gives.

        The server takes nobody who could be tested, now or when the file has grown.
        """
        index, options, people, main = self._index, self._options, self._people, self._main
        if options.server_data or options.server_share == 0:
            return np.flatnonzero(index.origins == SERVER_FILE)
        groups, kept = self._groups[main], options.test_share
        if index.times is not None:
            kept += options.validation_share or VALIDATION_SHARE
        if index.periods is None:
            is_free = may_give & ~self._share(Stream.TEST, main, groups, kept)
        else:
            is_free = may_give & (index.periods[main] == SHARES.index("main"))
        is_free[is_free] = ~people.last_in(Stream.KEPT_ROW, main[is_free], groups[is_free])

        shares = options.server_share or np.minimum(
            _DEFAULT_SERVER_SHARE, _DEFAULT_SERVER_ROWS / donors / np.bincount(groups)[groups]
        )
        draws = people.draws(Stream.SERVER, main)
        is_free = ~people.together(main, ~is_free)
        picked = main[~people.together(main, ~is_free | (draws * (1 - kept) >= shares))]
        return picked if len(picked) else main[draws == draws[is_free].min(initial=1)]

    def _generate(self, rows: np.ndarray) -> Clients:
        """Makes up clients. A person goes to one, by the label that most of their rows have."""
        people, options = self._people, self._options
        best, person_of_row = people.commonest(rows, self._index.labels[rows])
        clients = roles.generate(
            self._index.labels[rows[best]],
            people.draws(Stream.CLIENT, rows[best]),
            people.draws(Stream.TEST, rows[best]) < options.test_share,
            options,
            len(rows) if self._is_grouped else None,
        )
        dealt = clients.owners[clients.owners >= 0]
        if self._is_grouped and np.bincount(dealt)[clients.trains].max() < 2:
            raise InputError(
                f"There are too few people ({len(best):,}) for any client to train on one and "
                "test on another. Lower --clients, or pass their column to --client_column."
            )
        return dataclasses.replace(clients, owners=clients.owners[person_of_row])

    def _split_clients(self, clients: Clients) -> None:
        """Marks each training client's test share. It also marks a validation share, if that is
        asked for or no client is held out for validation."""
        rows, options = self._rows, self._options
        fractions = {Stream.TEST: options.test_share}
        if options.validation_share or "validation" not in clients.roles:
            fractions[Stream.VALIDATION] = options.validation_share or VALIDATION_SHARE
        if "validation" not in clients.roles:
            clients.notes.append("No client is held out for validation: a share of each is used.")
        left = np.flatnonzero((rows["part"] >= 0) & clients.trains[rows["part"]])
        for stream, fraction in fractions.items():
            drawn = self._share(stream, left, rows["part"][left], fraction)
            rows["share"][left[drawn]] = SHARES.index(stream.name.lower())
            left = left[~drawn]
        rows["fit"][left] = True

    def _split_by_period(self, clients: Clients, periods: np.ndarray) -> None:
        """A held-out client keeps only the period that it is scored on. Its earlier windows would
        share their weather, or their holidays, with those that other clients train on."""
        rows, scored = self._rows, {"validation": "validation", "unseen": "test"}
        trains = (rows["part"] >= 0) & clients.trains[rows["part"]]
        rows["share"][trains] = periods[trains]
        rows["fit"] = trains & (periods == SHARES.index("main"))
        for role, share in scored.items():
            rows["part"][
                (clients.roles == role)[rows["part"]] & (periods != SHARES.index(share))
            ] = -1

    def _server_pools(self, server: np.ndarray) -> dict[str, np.ndarray]:
        """Splits the server's people 2:1:2. If it has any, at least one is for pretraining."""
        people, order = self._people, self._index.order

        def pick(stream: Stream, rows: np.ndarray, share: float) -> np.ndarray:
            best, person_of_row = people.commonest(rows, order[rows])
            keys = order[rows[best]], people.draws(stream, rows[best])
            is_picked = self._draws.stratified(stream, self._groups[rows[best]], keys, share)
            return rows[is_picked[person_of_row]]

        pretrain = pick(Stream.PRETRAIN, server, _PRETRAIN_SHARE)
        if not len(pretrain):
            pretrain = server[people.last_in(Stream.PRETRAIN, server, np.zeros_like(server))]
        rest = np.setdiff1d(server, pretrain)
        validation = pick(Stream.SERVER_VALIDATION, rest, 1 / 3)
        public = np.setdiff1d(rest, validation)
        return {"pretrain": pretrain, "validation": validation, "public": public}

    def _leave_out_seen(
        self, clients: Clients, members: dict[str, np.ndarray], *, across_clients: bool
    ) -> list[str]:
        """Takes the rows that training has seen out of the shares, the held-out clients and the
        pools in `members`. Returns sentences that count them."""
        index, rows = self._index, self._rows
        is_trained, is_scored = rows["fit"].copy(), (rows["part"] >= 0) & ~rows["fit"]
        is_trained[members["public"]] = True
        is_scored[members["global_test"]] = is_scored[members["validation"]] = True
        people = self._people.index if self._people is index.people and across_clients else None
        likeness = overlaps.Likeness(people, index.contents, index.stretches)
        seen = overlaps.seen_rows(likeness, is_trained, is_scored, index.origins == TEST_SPLIT)
        for marks in seen.values():
            rows["part"][marks], rows["fit"][marks] = -1, False
            members |= {name: pool[~marks[pool]] for name, pool in members.items()}

        why = " or ".join(seen)
        is_tested = (rows["share"] == SHARES.index("test")) | (clients.roles == "unseen")[
            rows["part"]
        ]
        if seen and not (is_tested & (rows["part"] >= 0)).any() and not members["global_test"].size:
            raise InputError(f"No row is left to test on, since they all {why}. Add other rows.")
        return [
            f"{np.count_nonzero(marks):,} rows are left out, since they {what}."
            for what, marks in seen.items()
        ]

    def _drop_empty(self, clients: Clients) -> list[str]:
        """Removes the clients that have no row left to train or be held out on, and names them."""
        rows = self._rows
        is_main = (rows["part"] >= 0) & (rows["share"] == SHARES.index("main"))
        is_kept = np.bincount(rows["part"][is_main], minlength=len(clients.ids)) > 0
        if is_kept.all():
            return []
        rows["part"] = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1)[rows["part"]]
        gone = list(itertools.compress(clients.ids, ~is_kept))
        clients.ids, clients.roles = (
            [*itertools.compress(clients.ids, is_kept)],
            clients.roles[is_kept],
        )
        clients.tiers = list(itertools.compress(clients.tiers, is_kept))
        clients.notes.append(f"No row is left of {', '.join(gone[:10])}{', …' * (len(gone) > 10)}.")
        why = "none of their rows is new" if self._index.periods is None else "they are too short"
        return [f"{len(gone):,} of the clients are left out, since {why}."]

    def _place_pools(self, members: dict[str, np.ndarray], part: int) -> dict[str, dict[str, Any]]:
        """Gives the pools their parts, from number `part` on, and returns their entries."""
        rows, groups, pools = self._rows, self._groups, {}
        for name, pool in members.items():
            rows["part"][pool] = part + np.arange(len(pool)) // _PART_ROWS
            if count := self._options.domains:
                firsts = (self._draws.per_group(Stream.DOMAIN) * count).astype(int)
                draws = self._people.draws(Stream.DOMAIN, pool)
                turns = schemes.rank_within(groups[pool], self._index.order[pool], draws)
                rows["domain"][pool] = (firsts[groups[pool]] + turns) % count
            parts = list(range(part, part := part + -(-len(pool) // _PART_ROWS)))
            pools[name] = {"examples": len(pool), "parts": parts}
        return pools


def _roster(
    rows: np.ndarray, clients: Clients, domains: np.ndarray | None, classes: int
) -> list[dict[str, Any]]:
    """Returns the entries of clients.json."""
    total = len(clients.ids)
    kept = rows[rows["share"] != SHARES.index("test")]
    labels = roles.label_counts(kept["part"].astype(int), kept["label"], total, classes)
    shares = roles.label_counts(rows["part"].astype(int), rows["share"], total, len(SHARES))
    people = shares
    if np.bincount(rows["person"]).max() > 1:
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
