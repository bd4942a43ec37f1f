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
    """The first `left` columns hold text, and the others figures."""
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for at, title in enumerate(header):
        drawn.add_column(title, justify="left" if at < left else "right", overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(drawn)  # a log has no edge


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def some(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )
