"""Renders a document as Markdown or as LaTeX."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pipelines.reports.document.model import Block, Bullet, Code, Document, Table, grouped_by_type
from pipelines.reports.document.terminal import printable

# A colon matters only in a URL or an emoji, and an underscore only at the edge of a word.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$@]|:(?=\S)|(?<![^\W_])_|_(?![^\W_])")
_LATEX = {c: f"\\{c}" for c in "#$%&_{}"} | {c: f"{{{c}}}" for c in "[]*"}
_LATEX |= {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def to_markdown(document: Document) -> str:
    parts = [f"# {_markdown(document.title)}", *_markdown_blocks(document.summary)]
    for section in document.sections:
        parts += [f"## {_markdown(section.title)}", *_markdown_blocks(section.blocks)]
    return "\n\n".join(parts) + "\n"


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> list[str]:
    """Returns the lines of a table, whose cells must already be Markdown."""
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def _markdown_blocks(blocks: Iterable[Block]) -> Iterator[str]:
    for group in grouped_by_type(blocks):
        match group[0]:
            case Bullet():
                yield "\n".join(f"- {_markdown(item)}" for item in group)
            case Code():
                yield "\n".join(f"    {_one_line(command)}" for command in group)
            case Table():
                for header, rows, _ in group:
                    cells = (map(_markdown, row) for row in rows)
                    yield "\n".join(markdown_table([*map(_markdown, header)], cells))
            case _:
                yield from map(_markdown, group)


def to_latex(document: Document) -> str:
    """Returns LaTeX to include in a paper. It needs no package."""
    parts = [*map(_latex_block, document.summary)]
    for section in document.sections:
        parts += [rf"\paragraph{{{_latex(section.title)}.}}", *map(_latex_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _latex_block(block: Block) -> str:
    if not isinstance(block, Table):
        return rf"\texttt{{{_latex(block)}}}" if isinstance(block, Code) else _latex(block)
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (block.header, *block.rows))
    columns = "l" * block.left + "r" * (len(block.header) - block.left)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", header, r"\hline", *rows, r"\end{tabular}"]
    )


def _markdown(text: object) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def _latex(text: object) -> str:
    return _one_line(text).translate(str.maketrans(_LATEX))


def _one_line(text: object) -> str:
    return printable(str(text)).replace("\n", " ")
