"""Describes the clients that a routed run sent to each expert."""

from collections.abc import Iterator, Mapping
from typing import Any

from keras_models.base.errors import first_few
from pipelines.reports.documents import Block, Bullet
from pipelines.reports.text.figures import counted

_MAX_KINDS = 16
_NAMES_IN_A_TERMINAL, _NAMES_ON_A_PAGE = 4, 60


def kinds_blocks(kinds: list[Mapping[str, Any]], *, brief: bool) -> Iterator[Block]:
    """Says for each expert, largest first, who its clients are and what sets them apart."""
    limit = _NAMES_IN_A_TERMINAL if brief else _NAMES_ON_A_PAGE
    largest = sorted(kinds, key=lambda kind: -len(kind["clients"]))
    for kind in largest[:_MAX_KINDS]:
        ids = sorted(kind["clients"])
        names = first_few(ids, limit)
        yield f"Expert {kind['expert']} serves {counted(len(ids), 'client')}: {names}."
        yield from (Bullet(_describe(trait)) for trait in kind["traits"] or ())
        if kind["traits"] == []:
            yield Bullet("No single column or class sets them apart.")
    if largest[_MAX_KINDS:]:
        yield f"These are the {_MAX_KINDS} busiest experts. summary.json has them all."
    if len(kinds) > 1 and all(kind["traits"] is None for kind in kinds):
        yield "What sets them apart is shown only for a table, in a simulation without secure sums."


def _describe(trait: Mapping[str, Any]) -> str:
    column, value, here, elsewhere = (trait[k] for k in ("column", "value", "here", "elsewhere"))
    if value is None:
        return f"Their mean {column} is {here:.3g}, against {elsewhere:.3g} at the other clients."
    fact = f"{'the label' if column is None else column} is {repr(value) if value else 'missing'}"
    return f"In {here:.0%} of their rows {fact}, against {elsewhere:.0%} at the other clients."
