"""Prints documents, lines and tables to the terminal, without any control code in their text."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from pipelines.reports.document.model import Block, Bullet, Code, Document, Table


def print_document(document: Document) -> None:
    """Prints the sections and then the summary, which so stays on the screen."""
    for section in document.sections:
        say(section.title)
        _print_blocks(section.blocks)
        say("")
    _print_blocks(document.summary)


def _print_blocks(blocks: Iterable[Block]) -> None:
    for block in blocks:
        if isinstance(block, Table):
            table(*block)
        else:
            say(f"  {block}" if isinstance(block, Code | Bullet) else str(block))


def printable(text: str) -> str:
    """Replaces each control character, except a newline, by its escape sequence."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], left: int = 1) -> None:
    """Prints a table whose first `left` columns hold text, and the others figures.

    Columns that the terminal has no room for follow in another table, which repeats the text.
    """
    console = Console(width=None if sys.stdout.isatty() else 1000)  # a log file has no width
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [
        2 + max(len(line) for cell in column for line in cell.split("\n"))
        for column in zip(header, *cells, strict=True)
    ]
    groups = [list(range(min(left, len(header))))]
    for column in range(left, len(widths)):
        too_wide = sum(widths[index] for index in (*groups[-1], column)) > console.width
        if left and groups[-1][left:] and too_wide:
            groups.append(list(range(left)))
        groups[-1].append(column)
    for group in groups:
        drawn = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column in group:
            title = Text(printable(header[column]))
            drawn.add_column(title, justify="left" if column < left else "right", overflow="fold")
        for row in cells:
            drawn.add_row(*(Text(row[column]) for column in group))
        console.print(drawn)


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def some(names: Sequence[str], most: int = 12) -> str:
    """Lists the first few names, and counts the others."""
    others = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + others
