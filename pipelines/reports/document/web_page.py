"""Renders a document as one HTML file, which runs no script and fetches nothing."""

import base64
import html
import io
from collections.abc import Iterable, Iterator

from pipelines.reports.document.model import (
    Answer,
    Block,
    Bullet,
    Code,
    Document,
    Picture,
    Table,
    grouped_by_type,
)
from pipelines.reports.document.terminal import printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_CONTAINERS = {Answer: "<dl>{}</dl>", Bullet: "<ul>{}</ul>", Picture: "<section>{}</section>"}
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


def to_html(document: Document) -> str:
    title = _escape(document.title)
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>",
        *_elements(document.summary),
    ]
    for section in document.sections:
        if section.blocks:
            lines += [f"<h2>{_escape(section.title)}</h2>", *_elements(section.blocks)]
    return "\n".join([*lines, "</html>\n"])


def _elements(blocks: Iterable[Block]) -> Iterator[str]:
    for group in grouped_by_type(blocks):
        yield _CONTAINERS.get(type(group[0]), "{}").format("".join(map(_element, group)))


def _element(block: Block) -> str:
    match block:
        case Answer():
            return "<div><dt>{}</dt><dd>{}</dd><dd>{}</dd></div>".format(*map(_escape, block))
        case Table(header, rows, left):
            lines = [_row("th", header, left), *(_row("td", row, left) for row in rows)]
            return f'<div class="wide"><table>{"".join(lines)}</table></div>'
        case Picture():
            return _figure(block)
    tag = {Code: "pre", Bullet: "li", str: "p"}[type(block)]
    return f"<{tag}>{_escape(block)}</{tag}>"


def _row(tag: str, cells: list[str], left: int) -> str:
    elements = (
        f'<{tag} class="{"text" if column < left else "number"}">{_escape(cell)}</{tag}>'
        for column, cell in enumerate(cells)
    )
    return f"<tr>{''.join(elements)}</tr>"


def _figure(picture: Picture) -> str:
    """Embeds a picture as an SVG in an `img`, where it can neither run nor fetch anything."""
    svg = io.BytesIO()
    picture.figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    caption = _escape(picture.caption)
    return (
        f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'
    )


def _escape(text: str) -> str:
    return html.escape(printable(text))
