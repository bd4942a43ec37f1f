"""Reads a file for a model whose features are known, as `predict` and `join` do."""

import logging
from os import PathLike
from typing import Any

import pyarrow as pa

from keras_models.base.errors import InputError
from pipelines.data.options import FileOptions
from pipelines.data.readers import open_sources
from pipelines.data.readers.source import Request, Source, count_notes
from pipelines.data.schema import columns
from pipelines.data.schema.parsers import STYLES

_DEFAULT_LABELS = ("y", "label", "labels", "folder")
_log = logging.getLogger("fedweave")


def read_unlabelled(
    path: str | PathLike[str],
    manifest: dict[str, Any],
    client: str | None = None,
    options: FileOptions | None = None,
    *,
    test_split: bool = True,
    labelled: bool = False,
) -> tuple[pa.Table, tuple[int, ...] | None]:
    """Returns the rows and their image shape, which for an `.npz` may differ from the model's.

    With `labelled`, the file must also have the label's column, which is read as text.
    """
    options, features = options or FileOptions(), manifest["features"]
    shape = tuple(features[0].get("shape", ()))
    wanted = None if shape else {feature["column"]: feature["input"] for feature in features}
    # Each format of images has its own default name for the label.
    label = (
        manifest["label"]
        if labelled and not (shape and manifest["label"] in _DEFAULT_LABELS)
        else None
    )
    request = Request(
        labelled, test_split, label, client, inputs=wanted, options=options, image_size=shape
    )
    sources = [source for source in open_sources(path, request) if not source.is_test]
    if bool(shape) != bool(sources[0].image_shape):
        takes = "images" if shape else "the rows of a table"
        raise InputError(f"A row of {path} is {sources[0].row_shape}. Pass {takes}.")
    for note in sources[0].notes:
        _log.info("%s", note)
    blocks = [
        block for source in sources for block in _typed_blocks(source, manifest, options.styles)
    ]
    if not blocks:
        raise InputError(f"{path} has no rows. Pass a file with examples in it.")
    for note in count_notes((source, source.counts) for source in sources):
        _log.warning("%s", note)
    return pa.concat_tables(blocks, promote_options="default"), sources[0].image_shape


def _typed_blocks(
    source: Source, manifest: dict[str, Any], asked: dict[str, str | None]
) -> list[pa.Table]:
    blocks = list(source.good_blocks())
    if source.image_shape or not blocks:
        return blocks
    features = manifest["features"]
    kinds = {f["input"]: "date" if "date_order" in f else f["type"] for f in features}
    parsed = [name for name, kind in kinds.items() if kind in STYLES]
    profiles = columns.merge_profiles([columns.profile_block(block, parsed) for block in blocks])
    trained = next(
        (f["date_order"] for f in features if f.get("date_order") in STYLES["date"]), None
    )
    styles = columns.choose_styles(
        source, kinds, profiles, asked, {"date": trained}, commas_seen=manifest["decimal_commas"]
    )
    for block in blocks if columns.has_failures(profiles, styles) else ():
        source.require_good(columns.mark_failures(block, styles, source))
    return [columns.convert(block, styles) for block in blocks]
