"""Reads a bounded part of the converted blocks, for the checks that need to see features."""

import math
from collections.abc import Sequence

import pyarrow as pa

from pipelines.data.job.blocks import Block
from pipelines.data.schema.statistics import Feature

_SAMPLE_CELLS, _SAMPLE_ROWS = 2_000_000, 200_000


def sampled(blocks: list[Block], features: Sequence[Feature]) -> list[Block]:
    """Picks blocks at even steps."""
    width = sum(math.prod(feature.get("shape", ())) for feature in features)
    rows = min(_SAMPLE_CELLS // width + 1, _SAMPLE_ROWS)
    return blocks[:: sum(block.rows for block in blocks) // rows + 1]


def columns_of(blocks: list[Block], features: Sequence[Feature]) -> dict[str, pa.ChunkedArray]:
    """Reads `features` in their stored types, by the names of their columns."""
    names = [feature["input"] for feature in features]
    table = pa.concat_tables(pa.table(block.read_converted(*names)) for block in blocks)
    return dict(zip((feature["column"] for feature in features), table.columns, strict=True))
