"""Reads a file for a model whose features are known, as `predict` and `join` do."""

import dataclasses
import logging
import math
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError
from keras_models.tasks.registry import stored_task
from pipelines.data.dataset import mask_column, target_column
from pipelines.data.forecasting import latest_windows
from pipelines.data.labels import LabelCells
from pipelines.data.options import FileOptions
from pipelines.data.readers import open_sources
from pipelines.data.readers.source import (
    ARRAY,
    LABEL,
    MAIN,
    MASK,
    Request,
    Source,
    canonical,
    count_notes,
    gather_notes,
)
from pipelines.data.schema import columns, missing, parsers
from pipelines.data.schema.parsers import STYLES

_DEFAULT_LABELS = ("y", "label", "labels", "folder", "mask", "masks")
_log = logging.getLogger("fedweave")


def read_unlabelled(
    path: str | PathLike[str],
    manifest: dict[str, Any],
    client: str | None = None,
    options: FileOptions | None = None,
    *,
    test_split: bool = True,
    labelled: bool = False,
    keep: tuple[str, ...] = (),
) -> tuple[pa.Table, tuple[int, ...] | None]:
    """Returns the rows and their arrays' shape, which for images may differ from the model's.

    With `labelled`, the file must also have the label's column, which is read as the model's task
    reads it. `dataset.labels_of` unpacks the targets. Of series it returns `latest_windows`.
    """
    options, task, first = options or FileOptions(), stored_task(manifest), manifest["features"][0]
    request = Request(
        labelled, test_split, client=client, keep=keep, options=options, task=task.kind
    )
    if task.reads_series:
        return _read_series(path, manifest, request), tuple(first["shape"])
    blocks = _read_blocks(path, manifest, request)
    table = pa.concat_tables((block for _, block in blocks), promote_options="default")
    if labelled:
        labels = LabelCells(blocks, options, manifest["decimal_commas"], known=task.target_names)
        targets = task.read_targets(labels)
        if targets.faults:
            raise InputError(labels.locate(*min(targets.faults.items())))
        for note in targets.notes:
            _log.info("%s", note)
        column = target_column(targets.values)
        if targets.pixel_classes is not None:
            column = mask_column(table[MASK], targets.pixel_classes)
        table = table.drop_columns(LABEL).append_column(LABEL, column)
    return table, blocks[0][0].array_shape


def _read_series(path: str | PathLike[str], manifest: dict[str, Any], request: Request) -> pa.Table:
    """Reads the series as a column of numbers, beside the columns that it was trained with."""
    if request.labelled:
        raise InputError("A forecast's windows are cut by `partition`. Add the client, and train.")
    series, *others = manifest["features"]
    column = {key: series[key] for key in ("column", "input", "missing_values") if key in series}
    column["type"] = "number"
    request = dataclasses.replace(
        request,
        client=request.client or series["client_column"],
        client_optional=not request.client,
        group=series["group_column"],
        group_optional=True,
        time=series["time_column"],
    )
    blocks = _read_blocks(path, {**manifest, "features": [column, *others]}, request)
    return latest_windows(blocks, series, request.options)


def _read_blocks(
    path: str | PathLike[str], manifest: dict[str, Any], request: Request
) -> list[tuple[Source, pa.Table]]:
    """Completes the `request` with the model's features, and returns the typed blocks."""
    features = manifest["features"]
    shape = tuple(features[0].get("shape", ()))
    wanted = {feature["column"]: feature["input"] for feature in features}
    only_images = wanted == {"x": ARRAY} and bool(shape)  # which may come in any format
    # Each format of images has its own default name for the label.
    label = manifest["label"] if request.labelled else None
    request = dataclasses.replace(
        request,
        label=None if only_images and label in _DEFAULT_LABELS else label,
        inputs=None if only_images else wanted,
        image=features[0]["column"] if shape and not only_images else None,
        optional=frozenset(feature["column"] for feature in features if feature.get("optional")),
        kinds={canonical(feature["column"]): feature["type"] for feature in features},
        image_size=shape,
        bit_depth=features[0].get("bit_depth", 16),
    )
    sources = [source for source in open_sources(path, request) if source.origin == MAIN]
    _require_fitting(path, sources[0], features)
    if request.keep and not all(source.columns for source in sources):
        raise InputError(f"--keep copies a table's columns, and {path} is no table. Leave it out.")
    gather_notes(sources)
    for note in sources[0].notes:
        _log.info("%s", note)
    blocks = [
        (source, block)
        for source in sources
        for block in _typed_blocks(source, manifest, request.options)
    ]
    if not blocks:
        raise InputError(f"{path} has no rows. Pass a file with examples in it.")
    for note in count_notes((source, source.counts) for source in sources):
        _log.warning("%s", note)
    return blocks


def _require_fitting(
    path: str | PathLike[str], source: Source, features: list[dict[str, Any]]
) -> None:
    """Images of another size pass, since some callers resize them."""
    kind, shape = features[0]["type"], tuple(features[0].get("shape", ()))
    fits = not shape if not source.array_shape else source.array_type == kind
    fits = fits and len(source.inputs) == len(features)
    if kind == "array" and not (fits and source.array_shape == shape):
        takes = f"an .npz with arrays of {'×'.join(map(str, shape))}"
    elif not fits:
        takes = "images of whole numbers" if shape and len(features) == 1 else "the rows of a table"
    else:
        return
    raise InputError(f"A row of {path} is {source.row_shape}. Pass {takes}.")


def _typed_blocks(source: Source, manifest: dict[str, Any], options: FileOptions) -> list[pa.Table]:
    """Reads a source's blocks, and converts each column to the type that the model knows."""
    blocks = list(source.good_blocks())
    features = [feature for feature in manifest["features"] if "shape" not in feature]
    if not (features and blocks):
        return blocks
    declared = missing.Declared(options.missing_values)
    declared.require_columns([*source.columns, *source.inputs])
    codes = {
        f["input"]: [*f.get("missing_values", ()), *declared.of(f["column"])] for f in features
    }
    blocks = [missing.without_codes(block, codes) for block in blocks]
    kinds = {f["input"]: "date" if "date_order" in f else f["type"] for f in features}
    parsed = [name for name, kind in kinds.items() if kind in STYLES]
    profiles = columns.merge_profiles([columns.profile_block(block, parsed) for block in blocks])
    orders = (feature.get("date_order") for feature in features)
    trained = next((order for order in orders if order in STYLES["date"]), None)
    commas = manifest["decimal_commas"]
    styles = columns.choose_styles(
        source, kinds, profiles, options.styles, {"date": trained}, commas_seen=commas
    )
    for feature in features:  # the model's own unit and century, whatever this file suggests
        learned = {key: feature.get(key) for key in ("unit", "years_ahead")}
        styles[feature["input"]] = styles[feature["input"]]._replace(**learned)
    for block in blocks if columns.has_failures(profiles, styles) else ():
        source.require_good(columns.mark_failures(block, styles, source))
    vocabularies = {feature["input"]: feature.get("vocabulary") for feature in features}
    in_points = set()
    for feature in features:
        name = feature["input"]
        if kinds[name] != "number" or columns.Trait.PERCENT not in profiles[name].traits:
            continue
        cells = [block[name] for block in blocks]
        fractions = [styles[name].parse(column)[parsers.is_percent(column)] for column in cells]
        if not feature.get("percent") and _takes_points(feature, np.hstack(fractions), source):
            in_points.add(name)
        else:
            columns.require_one_unit(name, [(source, profiles[name])])
    for note in columns.column_notes({f["column"]: f["input"] for f in features}, kinds, profiles):
        _log.warning("%s", note)
    return [columns.convert(block, styles, vocabularies, in_points) for block in blocks]


def _takes_points(feature: dict[str, Any], fractions: np.ndarray, source: Source) -> bool:
    """Decides whether `80%` is 80 or 0.8 to a model whose manifest does not say, and reports it.

    The model saw plain numbers, or was trained by version 0.1, which read `80%` as 80 in text and
    as 0.8 in Excel. The size of its training values decides. If that is unknown, it guesses 80 for
    text and 0.8 for Excel.
    """
    size = feature.get("magnitude") or math.hypot(feature.get("mean", 0), feature.get("scale", 0))
    if size:
        points = bool(100 * np.nanmedian(np.abs(fractions)) <= size * (30 if size > 1 else 3))
    else:
        points = not source.has_percent_format
    _log.warning(
        "Percentages in %r are read so that 80%% is %s, %s. If that is wrong, write them as plain "
        "numbers.",
        feature["column"],
        80 if points else 0.8,
        f"as the model was trained on values near {size:.3g}" if size else "which is a guess",
    )
    return points
