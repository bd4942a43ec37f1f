"""Figures by client, for a run or for one variant of a comparison."""

from collections.abc import Iterator, Mapping
from typing import Any

from keras_models.tasks.metrics import ENOUGH_OF_A_CLASS, METRICS, counted_clients
from pipelines.reports.text.figures import Answer, full_title, span
from pipelines.reports.text.terminal import Table

Clients = Mapping[str, Mapping[str, Any]]
IN_A_TERMINAL, ON_A_PAGE = 8, 200  # clients


def worst_first(clients: Clients, metric: str) -> list[str]:
    def rank(name: str) -> tuple[bool, float]:
        score = clients[name].get(metric)
        return score is None, METRICS[metric].sign * (score or 0)

    return sorted(clients, key=rank)


def cell(client: Mapping[str, Any] | None, metric: str) -> str:
    """A score, a star if it is flagged, and its interval on a second line."""
    client, shown = client or {}, METRICS[metric]
    score = shown.format(client.get(metric)) + "*" * (metric in client.get("flagged", ()))
    if not (ends := client.get("intervals", {}).get(metric)):
        return score
    rounded = (
        f"{100 * end:.0f}" if shown.unit == "%" else f"{float(f'{end:.3g}'):g}" for end in ends
    )
    return f"{score}\n({' to '.join(rounded)})"


def client_table(clients: Clients, metric: str, most: int) -> Table:
    """Tabulates every metric of the worst clients, with `metric` first."""
    first = next(iter(clients.values()))
    shown = [*dict.fromkeys([metric, *(name for name in METRICS if name in first)])]
    counts = {
        k: v for k, v in {"examples": "rows", "rarest_class": "rarest class"}.items() if k in first
    }
    rows = [
        [
            name,
            *(f"{clients[name][key]:,.0f}" for key in counts),
            *(cell(clients[name], one) for one in shown),
        ]
        for name in worst_first(clients, metric)[:most]
    ]
    return Table(["client", *counts.values(), *(METRICS[name].title for name in shown)], rows)


def client_notes(clients: Clients, most: int, file: str) -> Iterator[str]:
    if len(clients) > most:
        yield f"These are the worst {most} of {len(clients):,} clients. {file} has them all."
    if flagged := sum("flagged" in own for own in clients.values()):
        counted = (
            "the means leave these out"
            if 2 * flagged <= len(clients)
            else "they are the majority, so the means keep them"
        )
        yield (
            f"* marks too few rows of a class (under {ENOUGH_OF_A_CLASS}), at {flagged:,} of "
            f"{len(clients):,} clients: {counted}."
        )


def worst_client(clients: Clients, metric: str) -> Answer | None:
    """Names the worst of the clients that count towards the mean, and any flagged one below it."""
    counted, order = counted_clients(clients, metric), worst_first(clients, metric)
    if not counted:
        return None
    name = next(one for one in order if one in counted)
    own, shown = clients[name], METRICS[metric]
    detail = f"Its {full_title(metric)} is {shown.format(own[metric])}"
    if ends := own.get("intervals", {}).get(metric):
        detail += f" ({span(ends, shown)})"
    detail += f", on {own['examples']:,.0f} rows." if "examples" in own else "."
    if order[0] != name:
        lowest = shown.format(clients[order[0]][metric])
        detail += f" {order[0]} has {lowest}, but too few rows of a class to tell."
    return Answer("Worst client", name, detail)
