"""What staged input holds: its classes, its clients and its times. It reads no features."""

import collections
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError
from pipelines.data.job.blocks import POSITION, Block
from pipelines.data.job.inputs import Inputs
from pipelines.data.limits import MAX_CLASSES
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import CLIENT, KEY, LABEL, LINE, TIME
from pipelines.data.schema import columns, parsers
from pipelines.data.schema.labels import unify, unseen_test_labels
from pipelines.data.splitting.plan import MAIN, SERVER_FILE, TEST_SPLIT, UNMAPPED, LabelIndex


def survey(
    inputs: Inputs, blocks: list[Block], source_rows: list[int], options: PartitionOptions
) -> tuple[LabelIndex, list[str]]:
    """The census, and notes on it. `source_rows` counts bad rows too."""
    for origin, name in ((MAIN, inputs.name), (SERVER_FILE, options.server_data)):
        if name and not _of(origin, inputs, blocks):
            raise InputError(f"{name} has no rows. Pass a file with examples in it.")
    origins = np.repeat(
        np.array([inputs.origins[block.source] for block in blocks], np.int8),
        [block.rows for block in blocks],
    )
    names, merged = unify(_cells(blocks, LABEL), options.rename_labels)
    classes, labels = _labels(inputs, names, origins, options)
    own, notes = _of(MAIN, inputs, blocks), [*inputs.main.notes, *merged]
    notes += unseen_test_labels(classes, labels[origins == MAIN], labels[origins == TEST_SPLIT])

    clients = pa.chunked_array([], pa.string())
    if inputs.client_map:
        keys = _cells(own, KEY) if inputs.client_map.key else _row_numbers(own, source_rows)
        clients = inputs.client_map.clients_of(keys, complete=len(labels) == sum(source_rows))
        origins[np.flatnonzero(clients.is_null().to_numpy())] = UNMAPPED  # MAIN rows come first
        if clients.null_count:
            notes.append(f"{clients.null_count:,} examples are unused: the map gives no client.")
    elif inputs.main.has_clients and options.generates_clients:
        notes.append("The client folders are pooled, as the options ask for generated clients.")
    elif inputs.main.has_clients:
        clients = _cells(own, CLIENT)
    ids = sorted(pc.unique(clients.drop_null()).to_pylist())
    owners = pc.index_in(clients.drop_null(), pa.array(ids, pa.string())).to_numpy().astype(int)

    notes += [*_lookalikes("labels", classes), *_lookalikes("clients", ids)]
    if rare := [classes[at] for at in np.flatnonzero(np.bincount(labels) == 1)]:
        notes.append(f"Classes with only one example: {', '.join(rare[:10])}. Check the labels.")
    if odd := [name for name in classes if name.casefold() in ("na", "n/a", "nan", "null", "?")]:
        notes.append(
            f"The label {odd[0]!r} is taken as a class. Remove its rows if it means missing."
        )
    times = _times(inputs, own, options) if options.time_column else None
    return LabelIndex(classes, labels, origins, ids, owners, times), notes


def require_no_held_out_rows(
    inputs: Inputs, blocks: list[Block], roster: list[dict[str, Any]]
) -> None:
    """In the server's own file, if that names clients."""
    held_out = {client["id"] for client in roster if client["role"] in ("unseen", "validation")}
    for block in _of(SERVER_FILE, inputs, blocks):
        source = inputs.sources[block.source]
        named = pc.unique(_cells([block], CLIENT)).to_pylist() if source.has_clients else ()
        if leaked := sorted(held_out.intersection(named)):
            raise InputError(
                f"{source.path} has rows of {leaked[0]!r}, a held-out client. Remove them from it."
            )


def _of(origin: int, inputs: Inputs, blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if inputs.origins[block.source] == origin]


def _cells(blocks: Iterable[Block], name: str) -> pa.ChunkedArray:
    return pa.chunked_array([b.read(name)[name].combine_chunks() for b in blocks], pa.string())


def _row_numbers(blocks: list[Block], source_rows: list[int]) -> pa.ChunkedArray:
    starts = np.cumsum([0, *source_rows])
    numbers = [starts[b.source] + b.read(POSITION)[POSITION].to_numpy() for b in blocks]
    return pa.chunked_array(numbers).cast(pa.string())


def _labels(
    inputs: Inputs, labels: pa.ChunkedArray, origins: np.ndarray, options: PartitionOptions
) -> tuple[list[str], np.ndarray]:
    classes = _classes(inputs, labels.filter(origins != SERVER_FILE))
    codes = pc.index_in(labels, pa.array(classes))
    if codes.null_count:
        raise InputError(
            f"{options.server_data} has the label {labels.filter(codes.is_null())[0].as_py()!r}, "
            f"which {inputs.name} lacks. Give both files the same classes."
        )
    if len(pc.unique(codes.filter(origins == MAIN))) < 2:
        raise InputError(
            f"{inputs.name} has only one class, {labels[0].as_py()!r}, in "
            f"{inputs.main.label!r}. A classifier needs two or more: check --label."
        )
    return classes, codes.to_numpy()


def _classes(inputs: Inputs, labels: pa.ChunkedArray) -> list[str]:
    distinct, named = pc.unique(labels), inputs.main.class_names
    if len(distinct) > min(MAX_CLASSES, max(20, len(labels) // 2)):
        raise InputError(
            f"{inputs.main.label!r} in {inputs.name} has {len(distinct):,} different values in "
            f"{len(labels):,} rows. Pass a --label with classes: the limit is {MAX_CLASSES:,}, "
            "and two rows a class on average."
        )
    found = distinct.to_pylist()
    if named and len(named) <= MAX_CLASSES and set(found) <= set(named):
        return list(dict.fromkeys(named))
    try:
        return sorted(sorted(found), key=float)
    except ValueError:
        return sorted(found)


def _times(inputs: Inputs, blocks: list[Block], options: PartitionOptions) -> np.ndarray:
    """Of the MAIN rows. All files must spell them in one style, or they could not be compared."""
    found = [columns.profile_block(block.read(TIME, LINE), [TIME]) for block in blocks]
    whole = columns.merge_profiles(found)
    kind = "date" if whole[TIME].evidence.dates > whole[TIME].evidence.numbers else "number"
    chosen = {kind: options.styles[kind] or whole[TIME].preferred(kind)}
    times = []
    for block, profiles in zip(blocks, found, strict=True):
        source, table = inputs.sources[block.source], block.read(TIME, LINE)
        styles = columns.choose_styles(source, {TIME: kind}, profiles, chosen, {})
        times.append(parsers.parse(table[TIME], styles[TIME]))
        for at in np.flatnonzero(np.isnan(times[-1]))[:1]:
            raise InputError(
                f"{source.where(table[LINE][at].as_py())}: the time {table[TIME][at].as_py()!r} "
                "is not spelled as the others are. Mend it."
            )
    return np.concatenate(times)


def _lookalikes(what: str, names: list[str]) -> list[str]:
    groups = collections.defaultdict(list)
    for name in names:
        plain = "".join(unicodedata.normalize("NFKC", name).casefold().split())
        groups[plain.removesuffix(".0").rstrip(".")].append(name)
    alike = [" and ".join(map(repr, group[:3])) for group in groups.values() if len(group) > 1]
    if not alike:
        return []
    return [
        f"The {what} {', '.join(alike[:5])}{', …' * (len(alike) > 5)} differ only in case, spacing "
        "or the like. They are kept apart."
    ]
