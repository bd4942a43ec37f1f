"""Tables in Markdown and LaTeX, in which users' words stay text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from pipelines.reports.text.terminal import printable

_LATEX = {c: f"\\{c}" for c in "#$%&_{}"} | {c: f"{{{c}}}" for c in "[]*"}
_LATEX |= {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def markdown(value: Any) -> str:
    """Never read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~$:@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(value))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Of cells that are Markdown already."""
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def latex(value: Any) -> str:
    return _one_line(value).translate(str.maketrans(_LATEX))


def latex_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> list[str]:
    """Of plain cells, the first `left` of them text. It needs no package."""
    first, *rest = (" & ".join(map(latex, row)) + r" \\" for row in (header, *rows))
    columns = "l" * left + "r" * (len(header) - left)
    return [rf"\begin{{tabular}}{{{columns}}}", first, r"\hline", *rest, r"\end{tabular}"]


def _one_line(value: Any) -> str:
    return printable(str(value)).replace("\n", " ")
