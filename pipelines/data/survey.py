"""What staged input holds: its classes, its clients and the type of each column."""

import collections
import dataclasses
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.options import InputError, choose
from pipelines.data import columns
from pipelines.data.options import PartitionOptions
from pipelines.data.plan import MAIN, SERVER_FILE, Census
from pipelines.data.readers.source import CLIENT, IMAGE, LABEL, Source, canonical
from pipelines.data.transforms import Block
from tfx_artifacts import folders

MOST_CLASSES = 2000


@dataclasses.dataclass(frozen=True)
class Survey:
    census: Census
    block_rows: list[int]
    notes: list[str]


def survey(
    sources: list[Source], origins: list[int], blocks: list[Block], options: PartitionOptions
) -> Survey:
    for at, source in enumerate(sources):
        if origins[at] in (MAIN, SERVER_FILE) and not any(block.source == at for block in blocks):
            raise InputError(f"{source.path} has no rows. Pass a file with examples in it.")

    by_block = [block.read([LABEL])[LABEL].combine_chunks() for block in blocks]
    block_rows = [len(labels) for labels in by_block]
    row_origins = np.repeat(np.array([origins[b.source] for b in blocks], np.int8), block_rows)
    labels = pa.chunked_array(by_block)
    classes = _classes(sources[0], labels.filter(row_origins != SERVER_FILE))
    codes = pc.index_in(labels, pa.array(classes))
    if codes.null_count:
        raise InputError(
            f"{options.server_data} has the label {labels.filter(codes.is_null())[0].as_py()!r}, "
            f"which {sources[0].path} lacks. Give both files the same classes."
        )
    if len(pc.unique(labels.filter(row_origins == MAIN))) < 2:
        raise InputError(
            f"{sources[0].path} has only one class, {labels[0].as_py()!r}, in "
            f"{sources[0].label!r}. A classifier needs two or more: check --label."
        )
    ids, owners = _clients([b for b in blocks if b.source == 0 and options.client_column])
    notes = [*sources[0].notes, *_lookalikes("labels", classes), *_lookalikes("clients", ids)]
    if rare := [classes[at] for at in np.flatnonzero(np.bincount(codes.to_numpy()) == 1)]:
        notes.append(f"Classes with only one example: {', '.join(rare[:10])}. Check the labels.")
    if odd := [name for name in classes if name.casefold() in ("na", "n/a", "nan", "null", "?")]:
        notes.append(
            f"The label {odd[0]!r} is taken as a class. Remove its rows if it means missing."
        )
    census = Census(classes, codes.to_numpy(), row_origins, ids, owners)
    return Survey(census, block_rows, notes)


def column_types(
    sources: list[Source], blocks: list[Block], options: PartitionOptions
) -> tuple[list[dict[str, Any]], list[dict[str, str]]]:
    """The features, without their statistics, and how each source spells its numbers."""
    main = sources[0]
    if main.image_shape:
        image = {"column": "x", "input": IMAGE, "type": "image", "shape": list(main.image_shape)}
        return [image], [{} for _ in sources]

    def read(block: Block) -> columns.Profiles:
        found = folders.read_json(block.file("json"))
        return {name: columns.Profile.from_json(json) for name, json in found.items()}

    profiles = [
        columns.merge_profiles(read(b) for b in blocks if b.source == at)
        for at in range(len(sources))
    ]
    features = _features(main, profiles[0], options)
    numeric = [feature["input"] for feature in features if feature["type"] == "number"]
    styles = [
        columns.number_styles(source, {n: own[n] for n in numeric if n in own}, options.decimal)
        for source, own in zip(sources, profiles, strict=True)
    ]
    return features, styles


def _features(
    source: Source, profiles: columns.Profiles, options: PartitionOptions
) -> list[dict[str, Any]]:
    known = {canonical(column) for column in source.inputs}
    for column in options.categorical:
        if canonical(column) not in known:
            choose("column in --categorical:", column, source.inputs)
    forced = set(map(canonical, options.categorical))

    def kind(column: str, name: str) -> str:
        return (
            "number"
            if profiles[name].is_numeric and canonical(column) not in forced
            else "category"
        )

    return [
        {"column": column, "input": name, "type": kind(column, name)}
        for column, name in source.inputs.items()
    ]


def _classes(source: Source, labels: pa.ChunkedArray) -> list[str]:
    found = pc.unique(labels).to_pylist()
    if len(found) > min(MOST_CLASSES, max(20, len(labels) // 2)):
        raise InputError(
            f"{source.label!r} in {source.path} has {len(found):,} different values in "
            f"{len(labels):,} rows. Pass a --label with classes: at most {MOST_CLASSES:,}, and two "
            "rows a class on average."
        )
    if source.class_names and set(found) <= set(source.class_names):
        return list(dict.fromkeys(source.class_names))
    try:
        return sorted(sorted(found), key=float)
    except ValueError:
        return sorted(found)


def require_no_held_out_rows(blocks: list[Block], roster: list[dict[str, Any]], path: str) -> None:
    """`blocks` are those of the server's own file, with a client column."""
    held_out = {client["id"] for client in roster if client["role"] in ("unseen", "validation")}
    if leaked := sorted(held_out & set(_clients(blocks)[0])):
        raise InputError(
            f"{path} has rows of {leaked[0]!r}, a held-out client. Remove them from it."
        )


def _clients(blocks: list[Block]) -> tuple[list[str], np.ndarray]:
    cells = pa.chunked_array(
        [b.read([CLIENT])[CLIENT].combine_chunks() for b in blocks], pa.string()
    )
    ids = sorted(pc.unique(cells).to_pylist())
    return ids, pc.index_in(cells, pa.array(ids, pa.string())).to_numpy().astype(int)


def _lookalikes(what: str, names: list[str]) -> list[str]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[
            "".join(unicodedata.normalize("NFKC", name).casefold().split())
            .removesuffix(".0")
            .rstrip(".")
        ].append(name)
    alike = next((group for group in groups.values() if len(group) > 1), None)
    if alike is None:
        return []
    return [
        f"The {what} {alike[0]!r} and {alike[1]!r} differ only in case, spacing or the like. "
        "They are kept apart."
    ]
