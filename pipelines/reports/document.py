"""HTML from plain text, tables and figures. Every text is escaped here, and nowhere else."""

import base64
import html
import io
from collections.abc import Iterable
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from pipelines.reports.text.figures import Answer
from pipelines.reports.text.terminal import Table, printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; margin: 0 auto;
       padding: 1rem; max-width: 76rem; }
h1, h2, p, dd, pre, figcaption { overflow-wrap: anywhere; }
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
.figures { display: grid; gap: 1.5rem;
           grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)); }
figure { margin: 0; }
img { width: 100%; }
figcaption { font-size: .85rem; color: #555; }
"""


class Picture(NamedTuple):
    figure: Figure
    caption: str


class Code(str):
    """A command to copy."""


Block = str | Table | list[Picture] | list[Answer]


class Part(NamedTuple):
    title: str  # the page's opening has none
    content: Iterable[Block]


def document(title: str, parts: Iterable[Part]) -> str:
    body = []
    for part in parts:
        if content := [_block(one) for one in part.content if one]:
            body += [f"<h2>{_text(part.title)}</h2>"] * bool(part.title) + content
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{_text(title)}</title>\n<style>{_STYLE}</style>\n<h1>{_text(title)}</h1>",
            *body,
            "</html>\n",
        ]
    )


def _block(content: Any) -> str:
    if isinstance(content, Code):
        return f"<pre>{_text(content)}</pre>"
    if isinstance(content, str):
        return f"<p>{_text(content)}</p>"
    if isinstance(content, Table):
        return _table(content)
    if isinstance(content[0], Answer):
        tiles = (
            "<div><dt>{}</dt><dd>{}</dd><dd>{}</dd></div>".format(*map(_text, one))
            for one in content
        )
        return f"<dl>{''.join(tiles)}</dl>"
    return f'<div class="figures">{"".join(map(_figure, content))}</div>'


def _table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        kinds = ["text"] * table.left + ["number"] * len(cells)
        marked = zip(kinds, map(_text, cells), strict=False)
        return "<tr>" + "".join(f'<{tag} class="{k}">{c}</{tag}>' for k, c in marked) + "</tr>"

    lines = [line("th", table.header), *(line("td", row) for row in table.rows)]
    return f'<div class="wide"><table>{"".join(lines)}</table></div>'


def _figure(picture: Picture) -> str:
    """An SVG in an `img` can neither run nor fetch anything."""
    drawn = io.BytesIO()
    picture.figure.savefig(drawn, format="svg", dpi=200, metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()
    caption = _text(picture.caption)
    return (
        f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'
    )


def _text(words: str) -> str:
    return html.escape(printable(words))
