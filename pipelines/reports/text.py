"""What the commands print. Names from users' data are never read as markup or control codes."""

import collections
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from keras_models.options import option_value

_ROLES = {
    "anchor": "train, each tied to one expert",
    "train": "train",
    "validation": "held out, to choose settings",
    "unseen": "held out, for the final figure",
}
_COLUMNS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "macro_f1": "macro F1",
    "auc": "AUC",
    "majority_accuracy": "commonest class",
}


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], left: int = 1) -> None:
    """The first `left` columns hold text, and the others figures."""
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for at, title in enumerate(header):
        drawn.add_column(title, justify="left" if at < left else "right")
    for row in rows:
        drawn.add_row(*(Text(printable(str(cell))) for cell in row))
    Console().print(drawn)


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def show(found: dict[str, Any]) -> None:
    """Prints what `inspect` found."""
    {"fedweave.dataset": _dataset, "fedweave.run": _run, "fedweave.export": _export}[
        found["format"]
    ](found)


def show_summary(summary: dict[str, Any]) -> None:
    shown = [name for name in _COLUMNS if name in summary]
    rows = [
        [name, *(percent(own[key]) for key in shown)] for name, own in summary["protocols"].items()
    ]
    for name, own in summary["protocols"][summary["protocol"]].get("prototypes", {}).items():
        rows.append([f"  {name}", *(percent(own[key]) for key in shown)])
    table(["protocol", *(_COLUMNS[name] for name in shown)], rows)
    say(
        f"{summary['method']}{' with --adapt' * summary['adapt']}: {percent(summary['accuracy'])} "
        f"on {summary['protocol']} after {summary['rounds']} rounds, "
        f"from {percent(summary['initial_accuracy'])}.",
        f"Traffic: {decimal(summary['bytes_down'])} down, {decimal(summary['bytes_up'])} up. "
        f"A round took {summary['seconds_per_round']:.3f} s.",
    )


def _some(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )


def _features(found: dict[str, Any]) -> list[str]:
    lines = [f"Classes ({len(found['classes'])}): {_some(found['classes'])}"]
    for kind, title in (("number", "Numbers"), ("category", "Categories")):
        if names := [feature["column"] for feature in found["features"] if feature["type"] == kind]:
            lines.append(f"{title} ({len(names)}): {_some(names)}")
    if shape := found["features"][0].get("shape"):
        lines.append(f"Images: {'×'.join(map(str, shape))}")
    return lines


def _dataset(found: dict[str, Any]) -> None:
    say(f"Examples: {found['examples']:,}, labelled by {found['label']!r}", *_features(found))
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


def _run(found: dict[str, Any]) -> None:
    options = found["options"]
    say(
        f"A run of {options['method']} on {found['dataset']['path']}: "
        f"{found['rounds_done']} of {options['rounds']} rounds done.",
        "Options: "
        + ", ".join(
            f"{name}={option_value(value)}" for name, value in options.items() if value is not None
        ),
    )
    if found["summary"]:
        show_summary(found["summary"])


def _export(found: dict[str, Any]) -> None:
    which = f" ({found['prototype']})" if found["prototype"] else ""
    say(
        f"An export of {found['method']}{which} after {found['rounds']} rounds, at {found['path']}",
        f"Signatures: {', '.join(found['signatures'])}",
        f"Inputs: {_some([feature['input'] for feature in found['features']])}",
        *_features(found),
    )
