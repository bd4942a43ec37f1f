"""Works out what the staged blocks hold: each row's client and time, and each column's type."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError, first_few
from keras_models.tasks.targets import Targets, ranks_of
from pipelines.data.inputs import Inputs
from pipelines.data.job.blocks import CONTENT, POSITION, Block
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.headers import Header, header_of
from pipelines.data.readers.source import (
    ARRAY,
    CLIENT,
    KEY,
    LINE,
    MAIN,
    SERVER_FILE,
    TIME,
    UNMAPPED,
    canonical,
)
from pipelines.data.schema import columns, missing, parsers, statistics
from pipelines.data.schema.parsers import STYLES
from pipelines.data.schema.statistics import Feature
from pipelines.data.schema.times import Times, read_times
from pipelines.data.splitting.plan import LabelIndex

_ID = re.compile(r"(?i:^(id|idx|index|row|rowid|unnamed: ?0)$|[\s_.-]id$)|[a-z]I[dD]$")
_COUNTER = re.compile(r"(?i)#|(no|nr|obs|s/?n|seq|serial|line|row_?n(um(ber)?|o|r))\.?|_n_?")
_MIN_SERIAL_ROWS, _MANY_NUMBERS = 20, 20
_MANY_ROWS = 100  # fewer numbers in a row may be ages


def require_rows(inputs: Inputs, blocks: list[Block], options: PartitionOptions) -> None:
    for origin, name in ((MAIN, inputs.name), (SERVER_FILE, options.server_data)):
        if name and not _of(origin, blocks):
            raise InputError(f"{name} has no rows. Pass a file with examples in it.")


def survey(
    inputs: Inputs,
    blocks: list[Block],
    targets: Targets,
    strata: tuple[list[str], np.ndarray],
    source_rows: list[int],
    options: PartitionOptions,
) -> tuple[LabelIndex, list[str]]:
    """Returns each row's label, client, time and content, and notes. `source_rows` counts bad
    rows too. `identity.identified` completes the index."""
    origins = np.repeat(np.array([b.origin for b in blocks], np.int8), [b.rows for b in blocks])
    main_blocks, notes = _of(MAIN, blocks), [*inputs.main.notes, *targets.notes]

    clients = pa.chunked_array([], pa.string())
    if inputs.client_map:
        if inputs.client_map.key:
            keys = cells_of(main_blocks, KEY)
        else:
            starts = np.cumsum([0, *source_rows])
            rows = [starts[b.source] + b.read(POSITION)[POSITION].to_numpy() for b in main_blocks]
            keys = pa.chunked_array(rows).cast(pa.string())
        clients = inputs.client_map.clients_of(keys, complete=len(origins) == sum(source_rows))
        origins[np.flatnonzero(clients.is_null().to_numpy())] = UNMAPPED  # MAIN rows come first
        if clients.null_count:
            notes.append(f"{clients.null_count:,} examples are unused: the map gives no client.")
    elif inputs.main.has_clients and options.generates_clients:
        notes.append("The client folders are pooled, as the options ask for generated clients.")
    elif inputs.main.has_clients:
        clients = cells_of(main_blocks, CLIENT)
    elif (inputs.site or options.horizon) and not options.generates_clients:
        name = inputs.site or "all"  # overlapping windows can't be dealt to generated clients
        clients = pa.chunked_array([pa.repeat(name, np.count_nonzero(origins == MAIN))])
    ids = sorted(pc.unique(clients.drop_null()).to_pylist())
    owners = pc.index_in(clients.drop_null(), pa.array(ids, pa.string())).to_numpy().astype(int)

    notes += [*_lookalikes("labels", targets.names), *_lookalikes("clients", ids)]
    times = times_of(inputs, main_blocks, options).values if options.time_column else None
    ranks = ranks_of(targets.values) if targets.values.ndim > 1 else None
    contents = np.concatenate([block.read_converted(CONTENT)[CONTENT] for block in blocks])
    return LabelIndex(*strata, origins, ids, owners, contents, times, ranks), notes


def require_no_held_out_rows(
    inputs: Inputs, blocks: list[Block], roster: list[dict[str, Any]]
) -> None:
    """Refuses a `--server_data` file that has rows of a held-out client."""
    held_out = {client["id"] for client in roster if client["role"] in ("unseen", "validation")}
    for block in _of(SERVER_FILE, blocks):
        source = inputs.sources[block.source]
        named = pc.unique(cells_of([block], CLIENT)).to_pylist() if source.has_clients else ()
        if leaked := sorted(held_out.intersection(named)):
            raise InputError(
                f"{source.path} has rows of {leaked[0]!r}, a held-out client. Remove them from it."
            )


def _of(origin: int, blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block.origin == origin]


def cells_of(blocks: Iterable[Block], name: str) -> pa.ChunkedArray:
    return pa.chunked_array([b.read(name)[name].combine_chunks() for b in blocks], pa.string())


def times_of(inputs: Inputs, blocks: list[Block], options: PartitionOptions) -> Times:
    return read_times([(inputs.sources[b.source], b.read(TIME, LINE)) for b in blocks], options)


def _lookalikes(what: str, names: list[str]) -> list[str]:
    """Returns a note if some `names` differ only in case, spacing or the like."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[parsers.folded(name).removesuffix(".0").rstrip(".")].append(name)
    alike = [" and ".join(map(repr, group[:3])) for group in groups.values() if len(group) > 1]
    if not alike:
        return []
    return [
        f"The {what} {', '.join(alike[:5])}{', …' * (len(alike) > 5)} differ only in case, spacing "
        "or the like. They are kept apart."
    ]


class Schema(NamedTuple):
    features: list[Feature]  # without their statistics
    styles: dict[int, columns.Styles]  # by source
    notes: Sequence[str] = ()


def infer_schema(
    inputs: Inputs,
    blocks: list[Block],
    profiles: list[columns.Profiles],
    identifiers: Sequence[str],
    public_rows: int,
    options: PartitionOptions,
) -> Schema:
    """Chooses the features and styles. `profiles` has an entry for each block of a table, and the
    columns in `identifiers` are left out. So many `public_rows` are always several people's."""
    images: list[Feature] = []
    if shape := inputs.main.array_shape:
        column, depth = next(iter(inputs.main.inputs)), inputs.main.bit_depth
        image = {
            "column": column,
            "input": ARRAY,
            "type": inputs.main.array_type,
            "shape": list(shape),
        }
        images.append(image if depth == 16 else {**image, "bit_depth": depth})
    if not (titles := inputs.main.table_inputs):
        return Schema(images, {block.source: {} for block in blocks})
    listed = collections.defaultdict(list)
    for block, profile in zip(blocks, profiles, strict=True):
        listed[block.source].append(profile)
    by_source = {source: columns.merge_profiles(profile) for source, profile in listed.items()}
    main = [profile for n, profile in by_source.items() if inputs.sources[n].origin == MAIN]
    whole = columns.merge_profiles(main)
    kinds = {name: inputs.kinds.get(name, profile.kind) for name, profile in whole.items()}
    ids = [c for c in _row_ids(inputs, whole, options) if c not in identifiers]
    unused = {*ids, *identifiers}
    titles = {column: name for column, name in titles.items() if column not in unused}
    if not (titles or images or options.horizon):
        raise InputError(
            f"{inputs.name} has no column to learn from, as {first_few(sorted(unused))} look like "
            "identifiers. If one is not, name it in --categorical or --numeric."
        )
    kinds |= {inputs.main.inputs[column]: columns.TEXT for column in unused}  # so none is parsed
    common = {kind: columns.common_style(kind, kinds, main) for kind in STYLES}
    styles = {
        number: columns.choose_styles(
            inputs.sources[number], kinds, profile, options.styles, common
        )
        for number, profile in by_source.items()
    }

    declared, features, found = missing.Declared(options.missing_values), [], []
    for column, name in titles.items():
        feature: Feature = {"column": column, "input": name, "type": kinds[name]}
        guessed, ends = list[str](), whole[name].ends
        if kinds[name] == "date":
            order = options.date_order or common["date"] or "unknown"
            feature |= {"type": "number", "date_order": order}
            feature["years_ahead"] = columns.years_ahead(column)
        if options.text and kinds[name] != columns.TEXT:
            feature["optional"] = True  # so that a caller may send the text alone
        if kinds[name] == "number":
            files = [(inputs.sources[n], profile[name]) for n, profile in by_source.items()]
            columns.require_one_unit(name, files)
            if columns.Trait.PERCENT in whole[name].traits:
                feature["percent"] = True
            if whole[name].units:
                feature["unit"] = min(whole[name].units)
            if declared.allows_guess(column):
                guessed = missing.guessed_codes(ends, with_nine=True, public_rows=public_rows)
            if guessed:
                found.append(f"{' and '.join(guessed)} in {column!r}")
                for by_column in styles.values():
                    by_column[name] = by_column[name]._replace(codes=guessed)
        if codes := [*declared.of(column), *missing.public_codes(guessed, ends, public_rows)]:
            feature["missing_values"] = codes
        features.append(feature)
    notes = columns.column_notes(titles, kinds, whole)
    notes += _mixed_columns(inputs, kinds, whole)
    if found:
        notes.append(
            f"These numbers are taken as codes for a missing value: {first_few(found)}. If one is "
            "real, pass --missing_values COLUMN= with nothing after it."
        )
    if ids:
        notes.append(
            f"These columns look like row ids, and are left out: {first_few(ids)}. If one is not, "
            "name it in --numeric or --categorical."
        )
    return Schema([*images, *features], styles, notes)


def _row_ids(inputs: Inputs, profiles: columns.Profiles, options: PartitionOptions) -> list[str]:
    """Lists the columns that only number the rows. In a sorted file they give the label away."""
    asked = set(map(canonical, (*options.text, *options.named_columns)))
    is_mixed, found = inputs.main.array_shape or options.text, []
    for column, name in inputs.main.table_inputs.items():
        profile, has_name = profiles[name], bool(_ID.search(column) or _COUNTER.fullmatch(column))
        is_serial = profile.is_serial and profile.evidence.numbers >= _MIN_SERIAL_ROWS
        counts = is_serial and len(profiles) > 1 and header_of(column) is not Header.THING
        counts = counts and max(profile.ends) - min(profile.ends) < profile.evidence.numbers
        counts = counts and (min(profile.ends) in (0, 1) or profile.evidence.numbers >= _MANY_ROWS)
        is_id = (has_name or is_serial) if is_mixed else counts or (has_name and is_serial)
        if is_id and canonical(column) not in asked:
            found.append(column)
    return found


def _mixed_columns(inputs: Inputs, kinds: columns.Kinds, profiles: columns.Profiles) -> list[str]:
    """Names the columns that are taken as categories although many cells are numbers or dates.

    It refuses one with so many different numbers that nearly all would be lost as rare categories.
    """
    mixed = []
    for column, name in inputs.main.table_inputs.items():
        numbers, dates, texts, distinct = profiles[name].evidence
        guessed = kinds[name] == columns.CATEGORY and name not in inputs.kinds
        if not (guessed and 3 * (numbers + dates) >= max(texts, 1)):
            continue
        if distinct > _MANY_NUMBERS and not re.search(r"code|icd|zip|post", canonical(column)):
            raise InputError(
                f"{column!r} in {inputs.name} has {numbers + dates:,} numbers or dates, and "
                f"{texts:,} cells of other text. Name words that mean missing in --missing_values, "
                "or the column in --categorical or --drop. --numeric or --dates finds the text."
            )
        mixed.append(repr(column))
    note = (
        f"{', '.join(mixed[:10])} has text among a few numbers or dates, and is read as "
        "categories. --numeric or --dates names the text's lines, and --categorical ends this note."
    )
    return [note] if mixed else []


def kept_features(features: list[Feature]) -> list[Feature]:
    """Drops the columns beside text or an array that the model could learn nothing from."""
    main = features[0]["type"]
    if main != columns.TEXT and "shape" not in features[0]:
        return features
    return [
        feature
        for feature in features
        if feature["type"] == main or statistics.is_informative(feature)
    ]


def feature_notes(features: list[Feature], schema: Schema, inputs: Inputs) -> list[str]:
    """Returns notes on fitted `features`. Raises `InputError` if none is informative."""
    ignored = [feature["column"] for feature in features if not statistics.is_informative(feature)]
    why = "each is constant, or has values that too few people share, in the training rows"
    texts = [feature["column"] for feature in features if feature["type"] == columns.TEXT]
    if texts and set(texts) <= set(ignored):
        raise InputError(
            f"{texts[0]!r} is empty in the training rows of {inputs.name}. Check --text."
        )
    if len(ignored) == len(features):
        raise InputError(
            f"{inputs.name} has no column to learn from: {why}. Name any text with --text COL, "
            "or paths of images with --image COL."
        )
    notes = [*schema.notes, *statistics.outlier_notes(features)]
    if left_out := inputs.main.left_out:
        advice = " See --columns." * bool(inputs.main.array_shape or inputs.main.columns)
        notes.append(f"These columns are left out: {first_few(left_out)}.{advice}")
    if beside := [kept["column"] for kept in kept_features(features) if kept.get("optional")]:
        notes.append(
            f"Beside the text, the model reads {first_few(beside)}. Pass to --drop any that will "
            "not be known when it predicts."
        )
    if ignored:
        notes.append(f"The model ignores {first_few(ignored)}: {why}.")
    return notes
