"""What a report holds, whatever its format.

All text is plain. Each renderer escapes it, so a name from a user's data is never read as markup.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple


class Code(str):
    """A command for the reader to copy."""


class Bullet(str):
    """An item of a list."""


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    left: int = 1  # how many columns hold text. The others hold figures, and are aligned right


class Answer(NamedTuple):
    """The answer to one of the few questions that a reader asks first."""

    question: str
    value: str
    detail: str

    def __str__(self) -> str:
        return f"{self.question}: {self.value}. {self.detail}"


class Picture(NamedTuple):
    """A Matplotlib figure. Only the web page shows it."""

    figure: Any
    caption: str


Block = str | Code | Bullet | Table | Answer | Picture  # a plain string is a paragraph


class Section(NamedTuple):
    title: str
    blocks: list[Block]


class Document(NamedTuple):
    """A report. Its `summary` comes first on a page, and last in a terminal."""

    title: str
    summary: list[Block]
    sections: list[Section]


def grouped_by_type(blocks: Iterable[Block]) -> list[list[Any]]:
    """Groups neighbouring blocks of one type, such as the bullets of a list."""
    return [list(group) for _, group in itertools.groupby(blocks, type)]
