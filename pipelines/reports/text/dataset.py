"""Prints a dataset for `partition` and `inspect`."""

import collections
import statistics
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_models.tasks.registry import build_task, task_class, task_kind
from pipelines.data.job.draft import REJECTS_FILE
from pipelines.reports.document.terminal import printable, say, some, table
from pipelines.reports.label_mixes import mixes, spread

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
_SHADES = " ░▒▓█"
_PLAIN_SHADES = " .:+#"
_SHADE_FROM = (0, 0.15, 0.3, 0.6)  # the share above which each shade after the first begins
_MAX_CLIENTS, _MAP_WIDTH = 12, 60


def describe_features(manifest: dict[str, Any]) -> list[str]:
    """Lists the outputs and the features of a dataset, a run or an export."""
    outputs = task_class(task_kind(manifest)).outputs_title
    lines = [f"{outputs} ({len(manifest['classes'])}): {some(manifest['classes'])}"]
    kinds = {f["column"]: "date" if "date_order" in f else f["type"] for f in manifest["features"]}
    for kind, title in _KINDS.items():
        if names := [column for column, column_kind in kinds.items() if column_kind == kind]:
            lines.append(f"{title} ({len(names)}): {some(names)}")
    if shape := manifest["features"][0].get("shape"):
        lines.append(f"Images: {'×'.join(map(str, shape))}")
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
        size_range = f"{min(sizes):,} to {max(sizes):,}"
        median = f"{statistics.median(sizes):,.0f}"
        return [
            role,
            _ROLES[role],
            f"{len(sizes):,}",
            size_range,
            median,
            *[f"{labels:g}"] * has_classes,
        ]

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
            named = [
                f"({number}) {name}"
                for number, name in zip(numbers, dataset["strata"], strict=True)
            ]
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
            f"Warning: {taken:,} of the clients' own rows go to the server, and differential "
            "privacy does not cover them. Pass --server_share 0 to keep every row with its "
            "client, or --server_data FILE to give the server rows of its own."
        )
    if rejects := dataset.get("rejects"):
        say(
            f"Bad rows: {rejects:,} of {dataset['examples'] + rejects:,}, listed in {REJECTS_FILE}."
        )


def _heat_map(clients: list[dict[str, Any]], classes: list[str]) -> list[str]:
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
