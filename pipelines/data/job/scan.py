"""Collects each row's label, client and time from the staged blocks. It reads no features."""

import collections
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError
from keras_models.tasks.targets import ranks_of
from pipelines.data.inputs import MAIN, SERVER_FILE, UNMAPPED, Inputs
from pipelines.data.job.blocks import POSITION, Block
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import CLIENT, KEY, LINE, TIME
from pipelines.data.schema import columns, parsers
from pipelines.data.splitting.plan import LabelIndex
from pipelines.data.targets.reading import Targets


def origins_of(inputs: Inputs, blocks: list[Block], options: PartitionOptions) -> np.ndarray:
    """Returns where each row came from. Raises `InputError` if an input has no rows."""
    for origin, name in ((MAIN, inputs.name), (SERVER_FILE, options.server_data)):
        if name and not _of(origin, inputs, blocks):
            raise InputError(f"{name} has no rows. Pass a file with examples in it.")
    origins = np.array([inputs.origins[block.source] for block in blocks], np.int8)
    return np.repeat(origins, [block.rows for block in blocks])


def survey(
    inputs: Inputs,
    blocks: list[Block],
    targets: Targets,
    source_rows: list[int],
    options: PartitionOptions,
) -> tuple[LabelIndex, list[str]]:
    """Returns all that the plan needs to know, and notes. `source_rows` counts bad rows too."""
    origins, labels = origins_of(inputs, blocks, options), targets.codes
    main_blocks, notes = _of(MAIN, inputs, blocks), [*inputs.main.notes, *targets.notes]

    clients = pa.chunked_array([], pa.string())
    if inputs.client_map:
        keys = (
            _cells(main_blocks, KEY)
            if inputs.client_map.key
            else _row_numbers(main_blocks, source_rows)
        )
        clients = inputs.client_map.clients_of(keys, complete=len(labels) == sum(source_rows))
        origins[np.flatnonzero(clients.is_null().to_numpy())] = UNMAPPED  # MAIN rows come first
        if clients.null_count:
            notes.append(f"{clients.null_count:,} examples are unused: the map gives no client.")
    elif inputs.main.has_clients and options.generates_clients:
        notes.append("The client folders are pooled, as the options ask for generated clients.")
    elif inputs.main.has_clients:
        clients = _cells(main_blocks, CLIENT)
    elif inputs.site and not options.generates_clients:
        clients = pa.chunked_array([pa.repeat(inputs.site, np.count_nonzero(origins == MAIN))])
    ids = sorted(pc.unique(clients.drop_null()).to_pylist())
    owners = pc.index_in(clients.drop_null(), pa.array(ids, pa.string())).to_numpy().astype(int)

    notes += [*_lookalikes("labels", targets.names), *_lookalikes("clients", ids)]
    times = _times(inputs, main_blocks, options) if options.time_column else None
    ranks = None if targets.values is None else ranks_of(targets.values)
    return LabelIndex(targets.strata, labels, origins, ids, owners, times, ranks), notes


def require_no_held_out_rows(
    inputs: Inputs, blocks: list[Block], roster: list[dict[str, Any]]
) -> None:
    """Refuses a `--server_data` file that has rows of a held-out client."""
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


def _times(inputs: Inputs, blocks: list[Block], options: PartitionOptions) -> np.ndarray:
    """Parses the blocks' times. All files must use one style, or they could not be compared."""
    by_block = [columns.profile_block(block.read(TIME, LINE), [TIME]) for block in blocks]
    whole = columns.merge_profiles(by_block)
    kind = "date" if whole[TIME].evidence.dates > whole[TIME].evidence.numbers else "number"
    chosen = {kind: options.styles[kind] or whole[TIME].preferred(kind)}
    times = []
    for block, profiles in zip(blocks, by_block, strict=True):
        source, table = inputs.sources[block.source], block.read(TIME, LINE)
        styles = columns.choose_styles(source, {TIME: kind}, profiles, chosen, {})
        times.append(parsers.parse(table[TIME], styles[TIME]))
        for row in np.flatnonzero(np.isnan(times[-1]))[:1]:
            raise InputError(
                f"{source.where(table[LINE][row].as_py())}: the time {table[TIME][row].as_py()!r} "
                "is not spelled as the others are. Mend it."
            )
    return np.concatenate(times)


def _lookalikes(what: str, names: list[str]) -> list[str]:
    """Returns a note if some `names` differ only in case, spacing or the like."""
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
