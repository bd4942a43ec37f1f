"""What the commands print. Names from users' data are never read as markup or control codes."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    left: int = 1  # columns of text, before the figures


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], left: int = 1) -> None:
    """The first `left` columns hold text, and the others figures. Figures that the terminal has no
    room for follow in another table."""
    console = Console(width=None if sys.stdout.isatty() else 1000)  # a log has no edge
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [
        2 + max(len(line) for cell in column for line in cell.split("\n"))
        for column in zip(header, *cells, strict=True)
    ]
    groups: list[list[int]] = [[*range(min(left, len(header)))]]
    for at in range(left, len(widths)):
        if left and groups[-1][left:] and sum(widths[n] for n in (*groups[-1], at)) > console.width:
            groups.append([*range(left)])
        groups[-1].append(at)
    for group in groups:
        console.print(
            _drawn([header[n] for n in group], [[row[n] for n in group] for row in cells], left)
        )


def _drawn(header: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> rich.table.Table:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for at, title in enumerate(header):
        drawn.add_column(
            Text(printable(title)), justify="left" if at < left else "right", overflow="fold"
        )
    for row in rows:
        drawn.add_row(*map(Text, row))
    return drawn


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def some(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )
