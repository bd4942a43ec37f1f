"""Turns the profiles of a table's columns into features, and writes notes about them."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from keras_models.base.errors import InputError
from pipelines.data.inputs import MAIN, Inputs
from pipelines.data.job.blocks import Block
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import IMAGE, Source, canonical
from pipelines.data.schema import columns, statistics
from pipelines.data.schema.parsers import STYLES
from pipelines.data.schema.statistics import Feature

_ID = re.compile(r"(?i:^(id|idx|index|row|rowid|unnamed: ?0)$|[\s_.-]id$)|[a-z]I[dD]$")
_MIN_SERIAL_ROWS = 20


class Schema(NamedTuple):
    features: list[Feature]  # without their statistics
    styles: dict[int, columns.Styles]  # by source
    serials: list[str]  # the columns that look like row numbers
    notes: Sequence[str] = ()
    ids: Sequence[str] = ()  # the columns that are left out beside text or images, as row ids


def infer_schema(
    inputs: Inputs, blocks: list[Block], profiles: list[columns.Profiles], options: PartitionOptions
) -> Schema:
    """Chooses the features and styles. `profiles` has an entry for each block of a table."""
    images = [_image_feature(inputs.main)] if inputs.main.image_shape else []
    if not (titles := inputs.main.table_inputs):
        return Schema(images, {block.source: {} for block in blocks}, [])
    listed = collections.defaultdict(list)
    for block, profile in zip(blocks, profiles, strict=True):
        listed[block.source].append(profile)
    by_source = {source: columns.merge_profiles(profile) for source, profile in listed.items()}
    main = [profile for source, profile in by_source.items() if inputs.origins[source] == MAIN]
    whole = columns.merge_profiles(main)
    kinds = {name: inputs.kinds.get(name, profile.kind) for name, profile in whole.items()}
    serials = [
        column
        for column, name in titles.items()
        if whole[name].is_serial and whole[name].evidence.numbers >= _MIN_SERIAL_ROWS
    ]
    is_mixed = images or options.text
    asked = set(map(canonical, (*options.text, *options.named_columns)))
    ids = [c for c in titles if is_mixed and canonical(c) not in asked and _is_id(c, serials)]
    titles = {column: name for column, name in titles.items() if column not in ids}
    kinds |= {inputs.main.inputs[column]: columns.TEXT for column in ids}  # so none is parsed
    common = {kind: columns.common_style(kind, kinds, main) for kind in STYLES}
    styles = {
        number: columns.choose_styles(
            inputs.sources[number], kinds, profile, options.styles, common
        )
        for number, profile in by_source.items()
    }

    dated = {"type": "number", "date_order": options.date_order or common["date"] or "unknown"}
    features: list[Feature] = [
        {
            "column": column,
            "input": name,
            **(dated if kinds[name] == "date" else {"type": kinds[name]}),
        }
        for column, name in titles.items()
    ]
    for feature in features:
        if options.text and feature["type"] != columns.TEXT:
            feature["optional"] = True  # so that a caller may send the text alone
        if kinds[name := feature["input"]] == "number":
            files = [
                (inputs.sources[number], profile[name]) for number, profile in by_source.items()
            ]
            columns.require_one_unit(name, files)
            if columns.Trait.PERCENT in whole[name].traits:
                feature["percent"] = True
    notes = columns.column_notes(titles, kinds, whole)
    notes += _mixed_columns(inputs, kinds, whole)
    return Schema([*images, *features], styles, serials, notes, ids)


def _is_id(column: str, serials: Sequence[str]) -> bool:
    return column in serials or bool(_ID.search(column))


def _image_feature(source: Source) -> Feature:
    column, shape = next(iter(source.inputs)), list(source.image_shape or ())
    image: Feature = {"column": column, "input": IMAGE, "type": "image", "shape": shape}
    return image if source.bit_depth == 16 else {**image, "bit_depth": source.bit_depth}


def _mixed_columns(inputs: Inputs, kinds: columns.Kinds, profiles: columns.Profiles) -> list[str]:
    """Names the columns that are taken as categories although many cells are numbers or dates."""
    mixed = []
    for column, name in inputs.main.table_inputs.items():
        numbers, dates, texts, _ = profiles[name].evidence
        guessed = kinds[name] == columns.CATEGORY and name not in inputs.kinds
        if guessed and 3 * (numbers + dates) >= max(texts, 1):
            mixed.append(repr(column))
    note = (
        f"Warning: {', '.join(mixed[:10])} has text among numbers or dates, and is read as "
        "categories. --numeric or --dates names the text's lines, and --categorical ends this note."
    )
    return [note] if mixed else []


def kept_features(features: list[Feature]) -> list[Feature]:
    """Drops the columns beside text or images that the model could learn nothing from."""
    main = features[0]["type"]
    if main not in (columns.TEXT, "image"):
        return features
    return [
        feature
        for feature in features
        if feature["type"] == main or statistics.is_informative(feature)
    ]


def feature_notes(features: list[Feature], schema: Schema, inputs: Inputs) -> list[str]:
    """Returns notes on fitted `features`. Raises `InputError` if none is informative."""
    ignored = [feature["column"] for feature in features if not statistics.is_informative(feature)]
    why = "each is constant, or text that hardly ever repeats, in the training rows"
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
        notes.append(f"These columns are left out: {_first_ten(left_out)}. See --columns.")
    if schema.ids:
        notes.append(
            f"These columns look like row ids, and are left out: {_first_ten(schema.ids)}. "
            "Name any that are not in --columns."
        )
    if beside := [kept["column"] for kept in kept_features(features) if kept.get("optional")]:
        notes.append(
            f"Beside the text, the model reads {_first_ten(beside)}. Pass to --drop any that will "
            "not be known when it predicts."
        )
    if ignored:
        notes.append(f"The model ignores {_first_ten(ignored)}: {why}.")
    table = (feature for feature in features if feature["type"] in ("number", columns.CATEGORY))
    used = [feature["column"] for feature in table if statistics.is_informative(feature)]
    if ids := [column for column in used if _is_id(column, schema.serials)]:
        named = ", ".join(map(repr, ids[:10]))
        notes.append(f"Warning: {named} looks like a row id. If it is one, pass it to --drop.")
    return notes


def _first_ten(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + f" and {len(names) - 10:,} more" * (len(names) > 10)
