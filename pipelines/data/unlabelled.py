"""Reading a file of unlabelled rows for a model whose features are known."""

import logging
from pathlib import Path
from typing import Any

import pyarrow as pa

from keras_models.options import InputError
from pipelines.data import columns
from pipelines.data.readers import open_sources
from pipelines.data.readers.source import LINE, Request

_log = logging.getLogger("fedweave")


def read_unlabelled(
    path: Path,
    manifest: dict[str, Any],
    client: str | None = None,
    decimal: str | None = None,
    *,
    test_split: bool = True,
    labelled: bool = False,
) -> tuple[pa.Table, tuple[int, ...] | None]:
    """The rows, and the shape of their images, which may not be the model's.

    With `labelled`, the file must also have the label's column, which is read as text.
    """
    features = manifest["features"]
    images = features[0]["type"] == "image"
    wanted = None if images else {feature["column"]: feature["input"] for feature in features}
    label = manifest["label"] if labelled else None
    request = Request(labelled, test_split, label, client, inputs=wanted)
    source = open_sources(path, request)[0]
    if images != bool(source.image_shape):
        takes = "images, in an .npz" if images else "the rows of a table"
        raise InputError(f"A row of {path} is {source.row_shape}. Pass {takes}.")
    blocks = list(source.blocks())
    if not blocks:
        raise InputError(f"{path} has no rows. Pass a file with examples in it.")
    if source.empty_rows:
        _log.warning(
            "%s has %d rows with every cell empty. They are skipped.", path, source.empty_rows
        )
    table = pa.concat_tables(blocks)
    numeric = [feature["input"] for feature in features if feature["type"] == "number"]
    if pa.types.is_floating(table[features[0]["input"]].type) and len(numeric) < len(features):
        raise InputError(f"{path} holds only numbers, and the model has categories. Pass a CSV.")
    profiles = columns.profile_block(table.select([*numeric, LINE]))
    styles = columns.number_styles(
        source,
        profiles,
        decimal,
        commas_seen=manifest["decimal_commas"],
    )
    return columns.typed(table, styles), source.image_shape
