"""Turns the coordinator's file, `train --server_data`, into the server's pools of a dataset."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keras_models.base.errors import InputError
from keras_models.tasks.registry import stored_task
from pipelines.data.dataset import ROW, SERVER_POOLS, SHARE, SHARES, part_path, target_column
from pipelines.data.options import PartitionOptions
from pipelines.data.readers.source import LABEL, image_column
from pipelines.sites.site_rows import Misfit, Schema, SiteFile

_SCRATCH = "scratch"
_ENDS = (0.4, 0.6)  # of the pretraining and the validation rows, as in `partition`


def write_server_pools(
    dataset: Path, file: str, manifest: dict[str, Any], first_part: int
) -> dict[str, dict[str, Any]]:
    """Reads `file` as a site would, writes a part for each pool, and returns the pools."""
    schema = Schema(*manifest["schema"])
    text = tuple(feature["column"] for feature in schema.features if feature["type"] == "text")
    task = stored_task(manifest)
    label = manifest["label"] if task.has_labels and (len(schema.features) > 1 or text) else None
    if task.target_columns and not task.outputs_may_differ:
        label = ",".join(schema.outputs)
    options = PartitionOptions(label=label, text=text, task=task.kind)
    try:
        reader = SiteFile("server", file, options, dataset / _SCRATCH).under(schema)
    except Misfit as misfit:
        raise InputError(f"--server_data {file} does not fit the sites: {misfit}.") from None
    parts = range(len(reader.dataset.clients))
    inputs, labels, _ = zip(*(reader.read(part, s) for part in parts for s in SHARES), strict=True)
    y = np.concatenate(labels)
    if len(y) < sum(sum(client["shares"].values()) for client in reader.dataset.clients):
        raise InputError(f"{file} has a class that no site has. Remove its rows.")
    columns = {name: np.concatenate([piece[name] for piece in inputs]) for name in inputs[0]}
    table = pa.table(
        {
            **{name: image_column(x) if x.ndim > 1 else x for name, x in columns.items()},
            LABEL: target_column(y),
            SHARE: np.zeros(len(y), np.int8),
            ROW: np.arange(len(y)),
        }
    )
    shutil.rmtree(dataset / _SCRATCH)
    order, pools = np.random.default_rng(0).permutation(len(y)), {}
    groups = np.split(order, np.ceil(np.multiply(_ENDS, len(y))).astype(int))
    for part, (name, rows) in enumerate(zip(SERVER_POOLS, groups, strict=True), first_part):
        if len(rows):
            part_path(dataset, part).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table.take(np.sort(rows)), part_path(dataset, part))
            pools[name] = {"examples": len(rows), "parts": [part]}
    return pools
