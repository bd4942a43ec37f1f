"""What a report holds, and how it is rendered: in a terminal, or as Markdown, LaTeX or HTML.

All text is plain. Each renderer escapes it, so a name from a user's data is never read as markup
or as a control code.
"""

import base64
import html
import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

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
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; margin: 0 auto;
       padding: 1rem; max-width: 76rem; }
h1, h2, p, li, dd, pre, figcaption { overflow-wrap: anywhere; }
h1 { font-size: 1.15rem; margin: 0 0 .6rem; color: #555; }
dl { display: grid; gap: .5rem; margin: 0;
     grid-template-columns: repeat(auto-fit, minmax(min(16rem, 100%), 1fr)); }
dl div { background: #f2f5f9; border-radius: .4rem; padding: .5rem .8rem; }
dt, dd { margin: 0; font-size: .9rem; line-height: 1.35; }
dt { color: #555; }
dt + dd { font-size: 1.35rem; font-weight: 600; }
pre { white-space: pre-wrap; background: #f4f4f4; padding: .6rem .8rem; font-size: .85rem; }
p { white-space: pre-wrap; margin: .6rem 0; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #ddd; }
.wide { overflow-x: auto; margin: 1rem 0; }
table { font-size: .9rem; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #e4e4e4; white-space: pre;
         text-align: right; vertical-align: top; }
.text { text-align: left; }
section { display: grid; gap: 1.5rem;
          grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)); }
figure { margin: 0; }
img { width: 100%; }
figcaption { font-size: .85rem; color: #555; }
"""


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


def print_document(document: Document) -> None:
    """Prints the sections first, so that the summary stays on the screen."""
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


def some(names: Sequence[str], most: int = 12) -> str:
    """Lists the first few names, and counts the others."""
    others = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + others


def to_markdown(document: Document) -> str:
    parts = [f"# {_markdown(document.title)}", *_markdown_blocks(document.summary)]
    for section in document.sections:
        parts += [f"## {_markdown(section.title)}", *_markdown_blocks(section.blocks)]
    return "\n\n".join(parts) + "\n"


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> list[str]:
    """Returns the lines of a table, whose cells must already be Markdown."""
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def _markdown_blocks(blocks: Iterable[Any]) -> Iterator[str]:
    for kind, group in itertools.groupby(blocks, type):
        if kind is Bullet:
            yield "\n".join(f"- {_markdown(item)}" for item in group)
        elif kind is Code:
            yield "\n".join(f"    {_one_line(command)}" for command in group)
        elif kind is Table:
            for header, rows, _ in group:
                cells = (map(_markdown, row) for row in rows)
                yield "\n".join(markdown_table([*map(_markdown, header)], cells))
        else:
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


def to_html(document: Document) -> str:
    """Returns a page that needs no other file."""
    title = _html(document.title)
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>",
        to_html_fragment(document, "h2"),
    ]
    return "\n".join([*lines, "</html>\n"])


def to_html_fragment(document: Document, heading: str = "h4") -> str:
    """Returns the document without its title and without any style, as for a notebook."""
    lines = [*_html_blocks(document.summary)]
    for section in document.sections:
        if section.blocks:
            title = f"<{heading}>{_html(section.title)}</{heading}>"
            lines += [title, *_html_blocks(section.blocks)]
    return "\n".join(lines)


def _html_blocks(blocks: Iterable[Block]) -> Iterator[str]:
    containers = {Answer: "<dl>{}</dl>", Bullet: "<ul>{}</ul>", Picture: "<section>{}</section>"}
    for kind, group in itertools.groupby(blocks, type):
        yield containers.get(kind, "{}").format("".join(map(_html_block, group)))


def _html_block(block: Block) -> str:
    match block:
        case Answer():
            return "<div><dt>{}</dt><dd>{}</dd><dd>{}</dd></div>".format(*map(_html, block))
        case Table(header, rows, left):
            lines = [_html_row("th", header, left), *(_html_row("td", row, left) for row in rows)]
            return f'<div class="wide"><table>{"".join(lines)}</table></div>'
        case Picture(figure, caption):  # an SVG in an `img` can neither run nor fetch anything
            svg, text = io.BytesIO(), _html(caption)
            figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
            source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
            image = f'<img src="{source}" alt="{text}">'
            return f"<figure>{image}<figcaption>{text}</figcaption></figure>"
    tag = {Code: "pre", Bullet: "li", str: "p"}[type(block)]
    return f"<{tag}>{_html(block)}</{tag}>"


def _html_row(tag: str, cells: list[str], left: int) -> str:
    elements = (
        f'<{tag} class="{"text" if column < left else "number"}">{_html(cell)}</{tag}>'
        for column, cell in enumerate(cells)
    )
    return f"<tr>{''.join(elements)}</tr>"


def _html(text: str) -> str:
    return html.escape(printable(text))
