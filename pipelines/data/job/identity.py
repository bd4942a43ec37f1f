"""Works out who each row is, so that it keeps its side, and which rows are too alike to part."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from keras_models.tasks.targets import Targets
from pipelines.data.inputs import Inputs
from pipelines.data.job import people
from pipelines.data.job.blocks import Block
from pipelines.data.job.samples import columns_of, sampled
from pipelines.data.readers.source import MAIN
from pipelines.data.schema.statistics import Feature
from pipelines.data.splitting import copies, keys, windows
from pipelines.data.splitting.people import People
from pipelines.data.splitting.plan import LabelIndex


def identified(
    index: LabelIndex,
    inputs: Inputs,
    blocks: list[Block],
    features: Sequence[Feature],
    targets: Targets,
    found: people.Finding,
    seed: int,
) -> LabelIndex:
    """Completes an `index` whose `row_keys` are still the keys of the rows' features.

    A row without an id is known by its features, its label and its client. Copies get one key.
    Rows that are equal by chance are interchangeable, so they are told apart by counting them.
    """
    contents, labels = index.row_keys, keys.of_labels(targets.names, targets.values)
    are_copies = copies.are_copies(
        contents, labels, lambda: columns_of(sampled(blocks, features), features)
    )
    row_keys = keys.mix(contents, labels)
    if index.client_ids:
        main = index.origins == MAIN
        row_keys[main] = keys.mix(row_keys[main], keys.of_names(index.client_ids)[index.owners])
    if not are_copies:
        row_keys += keys.mix(row_keys, repeats := keys.occurrences(row_keys)) * (repeats > 0)

    named = None
    if group := found.group or found.identity:
        ids = people.ids_of(inputs, blocks, group)
        # Rows with an empty id count as one person. A file without the column has none at all.
        id_keys = keys.of_cells(ids.fill_null(""))
        has_id = ids.is_valid().to_numpy() if found.group else id_keys != 0
        if found.group:
            named = People(np.where(has_id, id_keys, row_keys), seed)
        else:
            row_keys = np.where(has_id, id_keys, row_keys)
    return dataclasses.replace(
        index,
        row_keys=row_keys,
        people=named,
        contents=contents if are_copies else None,
        stretches=_stretches(blocks, features),
    )


def _stretches(blocks: list[Block], features: Sequence[Feature]) -> windows.Stretches | None:
    if len(texts := [feature for feature in features if feature["type"] == "text"]) != 1:
        return None
    if not windows.are_windows(*columns_of(sampled(blocks, texts), texts).values()):
        return None
    return windows.stretches_of(*columns_of(blocks, texts).values())
