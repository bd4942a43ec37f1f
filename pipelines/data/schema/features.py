"""Turns the profiles of a table's columns into features, and writes notes about them."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from keras_models.base.errors import InputError
from pipelines.data.job.blocks import Block
from pipelines.data.job.inputs import Inputs
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import IMAGE
from pipelines.data.schema import columns, statistics
from pipelines.data.schema.parsers import STYLES
from pipelines.data.schema.statistics import Feature
from pipelines.data.splitting.plan import MAIN

_ID = re.compile(r"(?i:^(id|idx|index|row|rowid|unnamed: ?0)$|[\s_.-]id$)|[a-z]I[dD]$")
_MIN_SERIAL_ROWS = 20


class Schema(NamedTuple):
    features: list[Feature]  # without their statistics
    styles: dict[int, columns.Styles]  # by source
    serials: list[str]  # the columns that look like row numbers
    notes: Sequence[str] = ()


def infer_schema(
    inputs: Inputs, blocks: list[Block], profiles: list[columns.Profiles], options: PartitionOptions
) -> Schema:
    """Chooses the features and styles. `profiles` has one entry a block, or none for images."""
    if shape := inputs.main.image_shape:
        image: Feature = {"column": "x", "input": IMAGE, "type": "image", "shape": list(shape)}
        if inputs.main.bit_depth != 16:
            image["bit_depth"] = inputs.main.bit_depth
        return Schema([image], {block.source: {} for block in blocks}, [])
    listed = collections.defaultdict(list)
    for block, own in zip(blocks, profiles, strict=True):
        listed[block.source].append(own)
    by_source = {source: columns.merge_profiles(own) for source, own in listed.items()}
    main = [own for source, own in by_source.items() if inputs.origins[source] == MAIN]
    whole = columns.merge_profiles(main)
    kinds = {name: inputs.kinds.get(name, own.kind) for name, own in whole.items()}
    common = {kind: columns.common_style(kind, kinds, main) for kind in STYLES}
    styles = {
        at: columns.choose_styles(inputs.sources[at], kinds, own, options.styles, common)
        for at, own in by_source.items()
    }

    dated = {"type": "number", "date_order": options.date_order or common["date"] or "unknown"}
    features: list[Feature] = [
        {
            "column": column,
            "input": name,
            **(dated if kinds[name] == "date" else {"type": kinds[name]}),
        }
        for column, name in inputs.main.inputs.items()
    ]
    serials = [
        column
        for column, name in inputs.main.inputs.items()
        if whole[name].is_serial and whole[name].evidence.numbers >= _MIN_SERIAL_ROWS
    ]
    for feature in features:
        if kinds[name := feature["input"]] == "number":
            files = [(inputs.sources[at], own[name]) for at, own in by_source.items()]
            columns.require_one_unit(name, files)
            if columns.Trait.PERCENT in whole[name].traits:
                feature["percent"] = True
    notes = columns.column_notes(inputs.main.inputs, kinds, whole)
    return Schema(features, styles, serials, [*notes, *_mixed_columns(inputs, kinds, whole)])


def _mixed_columns(inputs: Inputs, kinds: columns.Kinds, profiles: columns.Profiles) -> list[str]:
    """Names the columns that are taken as categories although many cells are numbers or dates."""
    mixed = []
    for column, name in inputs.main.inputs.items():
        numbers, dates, texts, _ = profiles[name].evidence
        guessed = kinds[name] == columns.CATEGORY and name not in inputs.kinds
        if guessed and 3 * (numbers + dates) >= max(texts, 1):
            mixed.append(repr(column))
    note = (
        f"Warning: {', '.join(mixed[:10])} has text among numbers or dates, and is read as "
        "categories. --numeric or --dates names the text's lines, and --categorical ends this note."
    )
    return [note] if mixed else []


def feature_notes(features: list[Feature], schema: Schema, input: str) -> list[str]:
    """Returns notes on fitted `features`. Raises `InputError` if none is informative."""
    ignored = [feature["column"] for feature in features if not statistics.is_informative(feature)]
    why = "each is constant, or text that hardly ever repeats, in the training rows"
    if features[0]["type"] == columns.TEXT:
        if len(ignored) == len(features):
            raise InputError(
                f"{ignored[0]!r} is empty in the training rows of {input}. Check --text."
            )
        read = ", ".join(repr(feature["column"]) for feature in features)
        return [f"The model reads only the text in {read}. --text takes more columns, with commas."]
    if len(ignored) == len(features):
        raise InputError(
            f"{input} has no column to learn from: {why}. Name any text with --text COL."
        )
    notes = [*schema.notes, *statistics.outlier_notes(features)]
    if ignored:
        notes.append(
            f"The model ignores {', '.join(ignored[:10])}{', …' * (len(ignored) > 10)}: {why}."
        )
    used = [feature["column"] for feature in features if statistics.is_informative(feature)]
    if ids := [column for column in used if column in schema.serials or _ID.search(column)]:
        named = ", ".join(map(repr, ids[:10]))
        notes.append(f"Warning: {named} looks like a row id. If it is one, pass it to --drop.")
    return notes
