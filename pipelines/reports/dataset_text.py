"""What is printed of a dataset."""

import collections
import statistics
from typing import Any

from pipelines.reports.text import say, some, table

_ROLES = {
    "anchor": "train, each tied to one expert",
    "train": "train",
    "validation": "held out, to choose settings",
    "unseen": "held out, for the final figure",
}


def describe_features(found: dict[str, Any]) -> list[str]:
    lines = [f"Classes ({len(found['classes'])}): {some(found['classes'])}"]
    for kind, title in (("number", "Numbers"), ("category", "Categories")):
        if names := [feature["column"] for feature in found["features"] if feature["type"] == kind]:
            lines.append(f"{title} ({len(names)}): {some(names)}")
    if shape := found["features"][0].get("shape"):
        lines.append(f"Images: {'×'.join(map(str, shape))}")
    return lines


def show_dataset(found: dict[str, Any]) -> None:
    say(
        f"Examples: {found['examples']:,}, labelled by {found['label']!r}",
        *describe_features(found),
    )
    by_role = collections.defaultdict(list)
    for client in found["clients"]:
        by_role[client["role"]].append(client)

    def row(role: str) -> list[str]:
        sizes = [client["examples"] for client in by_role[role]]
        labels = statistics.median(sum(map(bool, c["label_counts"])) for c in by_role[role])
        each = f"{min(sizes):,} to {max(sizes):,}"
        return [role, _ROLES[role], f"{len(sizes):,}", each, f"{labels:g}"]

    table(
        ["role", "", "clients", "examples each", "labels"],
        map(row, filter(by_role.get, _ROLES)),
        left=2,
    )
    tiers = collections.defaultdict(list)
    for client in found["clients"]:
        tiers[client.get("tier")].append(client["examples"])
    for tier in sorted(tiers.keys() - {None}):
        say(f"Tier {tier}: {len(tiers[tier]):,} clients with {sum(tiers[tier]):,} examples.")
    pools = {name: f"{pool['examples']:,}" for name, pool in found["pools"].items()}
    own_test = sum(client["shares"]["test"] for client in found["clients"])
    say(
        f"Server: {pools['pretrain']} to pretrain, {pools['validation']} to validate, "
        f"{pools['public']} public.",
        f"Test: {own_test:,} in the training clients' own shares, "
        f"{pools['global_test']} in the input's test split.",
        *found["notes"],
    )
