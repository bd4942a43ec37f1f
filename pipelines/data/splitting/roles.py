"""Decides who the clients are, what role each has, and which rows are theirs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from keras_models.base.apportion import apportion
from keras_models.base.errors import InputError, check_choice
from keras_models.base.people import MIN_PEOPLE
from keras_models.tasks.registry import task_class
from pipelines.data.options import MAX_LABEL_COUNTS, PartitionOptions, Scheme, ratios
from pipelines.data.splitting import schemes
from pipelines.data.splitting.schemes import Draws, Random, Stream

_FEW_CLIENTS = 10  # below this, none is held out unless asked for
_DEFAULT_ANCHORS = 5


@dataclasses.dataclass
class Clients:
    ids: list[str]
    roles: np.ndarray  # of "anchor", "train", "validation" or "unseen"
    owners: np.ndarray  # each row's client, or -1
    notes: list[str]
    tiers: Sequence[int] = ()  # of the first clients, those that train

    @property
    def trains(self) -> np.ndarray:
        return np.isin(self.roles, ["anchor", "train"])


def from_column(
    ids: list[str],
    owners: np.ndarray,
    labels: np.ndarray,
    families: np.ndarray,
    options: PartitionOptions,
) -> Clients:
    """Gives a role to each client that the input names. `owners` has each row's client.

    Clients with the same number in `families` have the same people, and get the same role.
    """
    unseen, validation = _held_out_counts(len(ids), options)
    index = {name: number for number, name in enumerate(ids)}
    origin = "The client map" if options.client_map else "The input"
    if options.client_column:
        origin = f"The column {options.client_column!r}"
    named = sorted(
        {index[check_choice("client in --unseen_ids:", name, index)] for name in options.unseen_ids}
    )
    unseen = len(named) or unseen
    ranks = Draws(options.seed, ids).per_group(Stream.ROLE)[families]
    ranks[named] = -1
    order = np.argsort(ranks, kind="stable")
    roles = np.full(len(ids), "train", object)
    # Taking the two roles from opposite ends keeps either count from moving the other's clients.
    for role, picked in (("validation", order[::-1][:validation]), ("unseen", order[:unseen])):
        roles[np.isin(families, families[picked])] = role
    if not (training := order[roles[order] == "train"]).size:
        raise InputError(
            f"{origin} has {len(ids)} clients. Holding out "
            f"{max(unseen + validation, len(ids))} leaves none to train: hold out fewer."
        )
    notes = [f"{origin} has {len(ids):,} client{'s' * (len(ids) > 1)}."]
    if len(training) < len(ids) and len(np.unique(families)) < len(ids):
        notes.append("Clients that have the same people are held out together.")
    clients = Clients(ids, roles, owners, notes)
    anchors = anchor_count(int(clients.trains.sum()), options)
    if options.domains:  # a client's domain follows its role, so its labels must not decide that
        roles[training[:anchors]] = "anchor"
    else:
        _pick_anchors(clients, labels, anchors)
    return clients


def generate(
    labels: np.ndarray,
    draws: np.ndarray,
    is_tested: np.ndarray,
    options: PartitionOptions,
    all_rows: int | None = None,
) -> Clients:
    """Makes up clients, and deals people to them by their `labels`, as `--scheme` says.

    Args:
        labels: A label for each person.
        draws: The number that each has drawn for this purpose.
        is_tested: Marks those who would be in a training client's test share.
        options: The options of `partition`.
        all_rows: The count of their rows, unless users think of each as an example.
    """
    if options.unseen_ids:
        raise InputError("--unseen_ids names clients of a column. Pass --client_column too.")
    rows, random = len(labels), np.random.default_rng(options.seed)
    examples, size = ("people", all_rows) if all_rows else ("examples", rows)
    usual = min(max(size // 200, 10), 100) if size >= 200 else size // 20
    training = options.clients or max(min(usual, rows // MIN_PEOPLE), 1)
    unseen, validation = _held_out_counts(training, options)
    total = training + validation + unseen
    if total > rows:
        raise InputError(
            f"There are more clients ({training:,} to train and {total - training:,} held out) "
            f"than {examples} to deal to them ({rows:,}). Lower --clients."
        )
    present, labels, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    require_countable(total, len(present))
    scheme_name = options.scheme or task_class(options.task).default_scheme
    scheme = Scheme.parse(scheme_name)
    if scheme.kind == "labels" and scheme.parameter > len(present):
        raise InputError(
            f"--scheme {options.scheme} needs more classes, or groups of targets, than the "
            f"{len(present)} here. Choose another scheme."
        )
    if scheme.kind == "shards" and scheme.parameter * total > rows:
        raise InputError(
            f"--scheme {options.scheme} for {total:,} clients needs more shards than the {rows:,} "
            f"{examples}. Lower it, or --clients."
        )
    counted = ~is_tested if options.min_examples else np.ones(rows, bool)
    least = _minimum_size(scheme, int(counted.sum()), total, options, examples)
    most = max(len(present) // 2, 2) if scheme.kind == "labels" else _DEFAULT_ANCHORS
    anchors = anchor_count(training, options, most)
    # Anchors are made to differ where the scheme has kinds of client. Elsewhere they are picked.
    made = anchors if options.domains or scheme.kind == "labels" else 0
    demand = _demand(scheme, made, training, total, class_sizes, bool(options.domains), random)
    tiers = _assign_tiers(demand[:training], options)

    width = len(str(total - 1))
    counts = [made, training - made, validation, unseen]
    sides = np.repeat([0, 1, 2], [training, validation, unseen])
    clients = Clients(
        ids=[f"client-{number:0{width}}" for number in range(total)],
        roles=np.repeat(np.array(["anchor", "train", "validation", "unseen"], object), counts),
        owners=schemes.deal(labels, draws, demand, sides, random),
        notes=[f"Clients are generated by {scheme_name}."],
        tiers=tiers,
    )
    topped = schemes.top_up(
        owners := clients.owners[counted], labels[counted], sides, least, random
    )
    clients.owners[counted] = owners
    if topped:
        note = f"{topped:,} clients were topped up to {least} {examples} from others."
        clients.notes.append(note)
    if scheme.kind == "labels":
        got = label_counts(clients.owners, labels, total, len(present))
        if short := int(((demand > 0) & (got == 0)).any(axis=1).sum()):
            clients.notes.append(f"A class ran out: {short:,} clients lack a label meant for them.")
    if unused := int((clients.owners < 0).sum()):
        clients.notes.append(f"{unused:,} {examples} are unused, as no client holds their label.")
    _pick_anchors(clients, labels, anchors - made)
    return clients


def _demand(
    scheme: Scheme,
    anchors: int,
    training: int,
    total: int,
    class_sizes: np.ndarray,
    domains: bool,
    random: Random,
) -> np.ndarray:
    """Returns each client's demand for each class, [total, classes]. A row sums to about 1."""
    others, classes = total - anchors, len(class_sizes)
    size = int(scheme.parameter)  # labels or shards a client
    if scheme.kind == "labels":
        sets = schemes.label_sets(total - training, training - anchors, classes, size, random)
        demand = sets / size
    elif scheme.kind == "dirichlet" and others:
        demand = random.dirichlet(np.full(others, scheme.parameter), classes).T * others / classes
    elif scheme.kind == "shards" and others:
        demand = schemes.shards(class_sizes, others, size, random) * others / classes
    elif scheme.kind == "quantity" and others:
        sizes = random.dirichlet(np.full(others, scheme.parameter)) * others
        demand = np.outer(sizes, np.full(classes, 1 / classes))
    else:
        demand = np.full([others, classes], 1 / classes)
    held = (
        np.ones([anchors, classes]) if domains else schemes.disjoint_sets(anchors, classes, random)
    )
    return np.concatenate([held / held.sum(axis=1, keepdims=True), np.nan_to_num(demand)])


def _assign_tiers(demand: np.ndarray, options: PartitionOptions) -> list[int]:
    """Returns each client's tier, and scales `demand` so that a tier gets its share of a class."""
    shares = np.array(ratios(options.data_shares))
    if len(shares) > len(demand):
        raise InputError(
            f"--data_shares has {len(shares)} parts for {len(demand)} clients. Raise --clients."
        )
    if not len(shares):
        return []
    sizes = apportion(ratios(options.client_shares) or [1] * len(shares), len(demand))
    tiers = np.repeat(range(len(shares)), sizes)
    whole = demand.sum(axis=0)
    for tier, share in enumerate(shares / shares.sum()):
        wanted = demand[tiers == tier]
        demand[tiers == tier] = wanted / np.maximum(wanted.sum(axis=0), 1e-300) * whole * share
    return tiers.tolist()


def _minimum_size(
    scheme: Scheme, rows: int, clients: int, options: PartitionOptions, examples: str
) -> int:
    """Returns the fewest of the `rows` that a client may get."""
    if not (asked := options.min_examples):
        pure = scheme.kind in ("labels", "shards")  # topping up would add labels
        return 1 if pure else int(np.clip(rows // (2 * clients), 1, 10))
    least = asked + 1  # a client for whose test share nobody is drawn gives one up
    if least * clients > rows:
        raise InputError(
            f"--min_examples {asked:,} takes {least * clients:,} {examples} for {clients:,} "
            f"clients, and there are {rows:,} besides the test shares. Lower it, or --clients."
        )
    return least


def share_sizes(sizes: np.ndarray, fraction: float, least: int) -> np.ndarray:
    """Returns how many rows each client gives to a share. A client always keeps one row."""
    counts = np.maximum(np.round(sizes * fraction).astype(int), least)
    return np.minimum(counts, np.maximum(sizes - 1, 0))


def require_countable(clients: int, classes: int) -> None:
    if clients * classes > MAX_LABEL_COUNTS:
        raise InputError(
            f"There are {clients:,} clients and {classes:,} classes. The limit on their product is "
            f"{MAX_LABEL_COUNTS:,}: use fewer of either."
        )


def label_counts(owners: np.ndarray, labels: np.ndarray, clients: int, classes: int) -> np.ndarray:
    require_countable(clients, classes)
    cells = owners[owners >= 0] * classes + labels[owners >= 0]
    return np.bincount(cells, minlength=clients * classes).reshape(clients, classes)


def _held_out_counts(clients: int, options: PartitionOptions) -> tuple[int, int]:
    usual = (clients // 5, clients // 10) if clients >= _FEW_CLIENTS else (0, 0)
    return (
        usual[0] if options.unseen_clients is None else options.unseen_clients,
        usual[1] if options.validation_clients is None else options.validation_clients,
    )


def anchor_count(training: int, options: PartitionOptions, most: int = _DEFAULT_ANCHORS) -> int:
    """Returns `--anchors`, or its default for this many training clients."""
    if options.anchors is None:
        usual = options.domains or min(_DEFAULT_ANCHORS, most, max(training // 2, 2))
        return min(usual, training)
    if options.anchors > training:
        raise InputError(
            f"--anchors {options.anchors} is more than the {training} clients that train. Lower it."
        )
    return options.anchors


def _pick_anchors(clients: Clients, labels: np.ndarray, count: int) -> None:
    if count:
        candidates = np.flatnonzero(clients.trains)
        counts = label_counts(clients.owners, labels, len(clients.ids), labels.max() + 1)
        clients.roles[candidates[schemes.most_different(counts[candidates], count)]] = "anchor"
        which = "large clients whose label mixes differ most" if labels.any() else "the largest"
        clients.notes.append(f"The {count} anchors are {which}.")
