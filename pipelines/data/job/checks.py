"""Checks the features against the label, and the named clients against each other."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_models.base.errors import InputError, first_few
from keras_models.tasks.targets import Targets
from pipelines.data.inputs import Inputs
from pipelines.data.job.blocks import Block
from pipelines.data.job.samples import columns_of, sampled
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import canonical
from pipelines.data.schema import conflicts, giveaways, outlines
from pipelines.data.schema.statistics import Feature


def giveaway_columns(
    inputs: Inputs,
    blocks: list[Block],
    features: Sequence[Feature],
    targets: Targets,
    options: PartitionOptions,
) -> tuple[list[str], list[str]]:
    """Lists the columns that give the label away, other than those that the user gave a type. It
    also returns notes, on those and on others that might."""
    if len(features) == 1:  # a table of just that column and the label is meant as it is
        return [], []
    asked = set(map(canonical, options.named_columns))
    table = [f for f in features if f["type"] in ("number", "category")]
    if not (table := [f for f in table if canonical(f["column"]) not in asked]):
        return [], []
    sample = sampled(blocks, table)
    picked = {block.path for block in sample}
    is_sampled = np.repeat([b.path in picked for b in blocks], [b.rows for b in blocks])
    targets = dataclasses.replace(targets, values=targets.values[is_sampled])
    columns = columns_of(sample, table)
    found = giveaways.giveaways(columns, str(inputs.main.label), targets)
    if len(found) == len(features):
        raise InputError(
            f"{inputs.name} has no column to learn from, as the label is given away by "
            f"{first_few(found)}. If one is known before the label is, name it in --numeric or "
            "--categorical."
        )
    notes = [
        f"These columns give the label away, and are left out: {first_few(found)}. If one is known "
        "before the label is, name it in --numeric or --categorical."
    ] * bool(found)
    if doubts := [column for column in giveaways.matches(columns, targets) if column not in found]:
        notes.append(
            f"Warning: the label follows from {first_few(doubts)} alone. If such a column is "
            "filled in only once the label is known, pass it to --drop."
        )
    return found, notes


def compare_clients(
    outlined: Mapping[int, outlines.Outline],
    clients: Sequence[dict[str, Any]],
    label: str | None,
    classes: Sequence[str],
    options: PartitionOptions,
) -> list[str]:
    """Refuses clients that clearly have a column in another unit or coding than the others, and
    returns notes on what they lack.

    `outlined` has the larger clients by number. `classes` is empty for other tasks.
    """
    by_name = {}
    for number, outline in outlined.items():
        client = clients[number]
        by_name[client["id"]] = outline
        if classes:
            held = list(itertools.compress(classes, client["label_counts"]))
            by_name[client["id"]] = {**outline, "values": outline["values"] | {str(label): held}}
    if found := conflicts.conflicts(by_name, set(map(canonical, options.may_differ))):
        raise InputError(conflicts.described(found, label=None))
    return conflicts.gap_notes(by_name, str(label)) if len(by_name) == len(clients) else []
