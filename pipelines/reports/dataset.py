"""Measures how a dataset's clients differ in their labels, and prints or draws the dataset."""

import collections
import itertools
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError, check_choice
from keras_models.tasks.registry import build_task, task_class, task_kind
from pipelines.data.dataset import ROLES, Dataset
from pipelines.data.job.draft import REJECTS_FILE
from pipelines.reports.documents import printable, say, some, table
from tfx_artifacts.store import folders

_ROLES = {
    "anchor": "train, tied to an expert",
    "train": "train",
    "validation": "held out, for settings",
    "unseen": "held out, for the result",
}
_KINDS = {
    "number": "Numbers",
    "date": "Dates, as days since 1970",
    "category": "Categories",
    "text": "Text",
}
_ARRAYS = {"image": "Images", "array": "Arrays, with channels last", "series": "Steps of history"}
_SHADES = " ░▒▓█"
_PLAIN_SHADES = " .:+#"
_SHADE_FROM = (0, 0.15, 0.3, 0.6)  # the share above which each shade after the first begins
_MAX_CLIENTS, _MAP_WIDTH = 12, 60
Client = dict[str, Any]
_MAX_DRAWN_CLIENTS, _MAX_NAMES = 300, 40


def describe_features(manifest: dict[str, Any]) -> list[str]:
    """Lists the outputs and the features of a dataset, a run or an export."""
    outputs = task_class(task_kind(manifest)).outputs_title
    lines = [f"{outputs} ({len(manifest['classes'])}): {some(manifest['classes'])}"]
    kinds = {f["column"]: "date" if "date_order" in f else f["type"] for f in manifest["features"]}
    for kind, title in _KINDS.items():
        if names := [column for column, column_kind in kinds.items() if column_kind == kind]:
            lines.append(f"{title} ({len(names)}): {some(names)}")
    if shape := (first := manifest["features"][0]).get("shape"):
        lines.append(f"{_ARRAYS[first['type']]}: {'×'.join(map(str, shape))}")
    return lines


def show_dataset(dataset: dict[str, Any]) -> None:
    """Prints what `inspect` returned for a dataset."""
    task = build_task(dataset["targets"], len(dataset["classes"]))
    has_classes = task.has_classes
    say(
        f"Examples: {dataset['examples']:,}" + f", labelled by {dataset['label']!r}" * has_classes,
        f"Task: {task.kind}",
        *describe_features(dataset),
        *(f"{title}: {some(texts)}" for title, texts in task.describe_targets().items()),
    )
    by_role = collections.defaultdict(list)
    for client in dataset["clients"]:
        by_role[client["role"]].append(client)

    def row(role: str) -> list[str]:
        sizes = [client["examples"] for client in by_role[role]]
        labels = statistics.median(sum(map(bool, c["label_counts"])) for c in by_role[role])
        counts = f"{len(sizes):,}", f"{min(sizes):,} to {max(sizes):,}"
        median = f"{statistics.median(sizes):,.0f}"
        return [role, _ROLES[role], *counts, median, *[f"{labels:g}"] * has_classes]

    table(
        ["role", "", "clients", "examples", "median", *["labels"] * has_classes],
        map(row, filter(by_role.get, _ROLES)),
        left=2,
    )
    if task.has_labels:
        skew = dataset["label_skew"]
        say(f"Label skew: {skew:.2f} (0: all clients alike; near 1: no label shared).")
        if has_classes:
            say(*_heat_map(dataset["clients"], dataset["strata"]), "")
        else:
            numbers = [str(number + 1) for number in range(len(dataset["strata"]))]
            named = [f"({number}) {name}" for number, name in enumerate(dataset["strata"], 1)]
            key = f"Columns, by {task.strata_title}: {some(named, 10)}."
            say(*_heat_map(dataset["clients"], numbers), key, "")
    tiers = collections.defaultdict(list)
    for client in dataset["clients"]:
        tiers[client.get("tier")].append(client["examples"])
    for tier in sorted(tiers.keys() - {None}):
        say(f"Tier {tier}: {len(tiers[tier]):,} clients with {sum(tiers[tier]):,} examples.")
    pools = {name: f"{pool['examples']:,}" for name, pool in dataset["pools"].items()}
    own_test = sum(client["shares"]["test"] for client in dataset["clients"])
    say(
        f"Server: {pools['pretrain']} to pretrain, {pools['validation']} to validate, "
        f"{pools['public']} public.",
        f"Test: {own_test:,} in the training clients' own shares, "
        f"{pools['global_test']} in the input's test split.",
        *dataset["notes"],
    )
    if taken := dataset["server_rows_from_clients"]:
        say(
            f"Warning: {taken:,} of the clients' own rows go to the server. A private run won't "
            "use them. Pass --server_share 0 to keep every row with its "
            "client, or --server_data FILE to give the server rows of its own."
        )
    if rejects := dataset.get("rejects"):
        say(
            f"Bad rows: {rejects:,} of {dataset['examples'] + rejects:,}, listed in {REJECTS_FILE}."
        )


def _heat_map(clients: list[Client], classes: list[str]) -> list[str]:
    shown = spread(clients, _MAX_CLIENTS)
    width = min(max(_MAP_WIDTH // len(classes), 1), 9)
    classes = classes[:_MAP_WIDTH]
    shades = _SHADES if "utf" in (sys.stdout.encoding or "").lower() else _PLAIN_SHADES
    names = [printable(client["id"]).replace("\n", " ")[:18] for client in shown]
    margin = max(map(len, names)) + 1

    def line(name: str, cells: Iterable[str]) -> str:
        return (name.ljust(margin) + "".join(cell.ljust(width) for cell in cells)).rstrip()

    filled = max(width - 1, 1)
    levels = np.searchsorted(_SHADE_FROM, mixes(shown)[:, : len(classes)])
    key = ", ".join(
        f"{s} over {share:.0%}" for s, share in zip(shades[1:], _SHADE_FROM, strict=True)
    )
    which = "each client" if len(shown) == len(clients) else f"{len(shown)} of the clients"
    return [
        f"Labels of {which} ({key}):",
        *[line("", (name[:filled] for name in classes))] * (width > 1),
        *(
            line(name, (shades[level] * filled for level in row))
            for name, row in zip(names, levels, strict=True)
        ),
    ]


def mixes(clients: Sequence[Client]) -> np.ndarray:
    """Returns each client's share of each label, [clients, classes]."""
    counts = np.array([client["label_counts"] for client in clients])
    return counts / counts.sum(axis=1, keepdims=True)


def label_skew(clients: Sequence[Client]) -> float:
    """Returns the mean total variation distance from a client's label mix to the pooled one."""
    shares = mixes(clients)
    pooled = np.average(shares, axis=0, weights=[client["examples"] for client in clients])
    return float(np.abs(shares - pooled).sum(axis=1).mean() / 2)


def spread(clients: Sequence[Client], most: int) -> list[Client]:
    """Sorts the clients by role and commonest label, and picks up to `most` at even steps."""
    ordered = sorted(clients, key=lambda c: (ROLES.index(c["role"]), np.argmax(c["label_counts"])))
    picked = np.linspace(0, len(ordered) - 1, min(most, len(ordered)), dtype=int)
    return [ordered[index] for index in picked]


def draw_labels(dataset: Dataset, path: Path) -> None:
    """Saves a heat map of clients against labels, beside their sizes. Text has only sizes."""
    from matplotlib.figure import Figure  # slow to import

    suffix = check_choice("ending of --picture:", path.suffix.lower(), (".png", ".svg", ".pdf"))
    if path.exists():
        raise InputError(f"{path} exists. Choose another file for --picture, or remove it.")
    clients, shown = dataset.clients, spread(dataset.clients, _MAX_DRAWN_CLIENTS)
    task = dataset.task
    strata = _short(dataset.strata, 24 if task.has_classes else 48)
    height = min(2.4 + 0.22 * len(shown), 9) + 2 * (max(map(len, strata)) > 25)
    figure = Figure(figsize=(9, height), layout="constrained")
    which = f"{len(shown)} of " * (len(shown) < len(clients)) + f"{len(clients):,} clients"
    if not task.has_labels:
        grid = sizes = figure.subplots()
        grid.set_ylim(len(shown) - 0.5, -0.5)
        figure.suptitle(f"Sizes of {which}")
    else:
        grid, sizes = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
        figure.suptitle(f"Labels of {which} (skew {label_skew(clients):.2f})")
        shares = grid.imshow(
            mixes(shown), cmap="Blues", vmin=0, aspect="auto", interpolation="none"
        )
        figure.colorbar(shares, ax=sizes, format="{x:.0%}", label="share of the client's examples")
        if len(strata) > _MAX_NAMES:
            grid.set_xlabel("class number")
        else:
            slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
            grid.set_xticks(range(len(strata)), strata, parse_math=False, **slanted)
            grid.set_xlabel(printable(task.strata_title), parse_math=False)
    sizes.barh(range(len(shown)), [client["examples"] for client in shown], 0.8, color="grey")
    sizes.set_xlabel("examples")

    roles = {role: len(list(group)) for role, group in itertools.groupby(c["role"] for c in shown)}
    ends = np.cumsum(list(roles.values())) - 0.5
    for end in ends[:-1]:
        grid.axhline(end, color="black", linewidth=0.6)
    if len(shown) <= _MAX_NAMES:
        ids = _short([client["id"] for client in shown])
        names = [f"{name} ({client['role']})" for name, client in zip(ids, shown, strict=True)]
        grid.set_yticks(range(len(shown)), names, parse_math=False)
    else:
        grid.set_yticks(ends - np.array(list(roles.values())) / 2, list(roles))
    for axes in (grid, sizes):
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    with folders.new_file(path) as draft:
        figure.savefig(draft, format=suffix[1:], dpi=110)


def _short(names: Sequence[str], length: int = 24) -> list[str]:
    return [printable(name)[:length] + "…" * (len(name) > length) for name in names]
