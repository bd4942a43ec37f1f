"""Partitions files without Beam, as a site does, and looks at where their rows went."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np

from pipelines.data.dataset import SHARES, Dataset
from pipelines.data.inputs import open_inputs
from pipelines.data.job.chain import STEPS, Job
from pipelines.data.job.draft import new_draft
from pipelines.data.options import partition_options
from support import files


def partition(path, site=None, **flags):
    options, out = partition_options(flags), Path(tempfile.mkdtemp(".data", dir=path.parent))
    with new_draft(out) as draft:
        inputs = dataclasses.replace(open_inputs(path, options), site=site)
        job, results = Job(inputs, draft, options), []
        for step in STEPS:
            results = [task() for task in step(job, results)]
    return Dataset(out)


def write_columns(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
    return files.write_csv(path, [list(columns), *cells])


def notes_of(dataset):
    return " ".join(dataset.manifest["notes"])


def column_of(dataset, name):
    """Returns a feature's cells at the clients, in the order of the file."""
    shares = [dataset.read(*range(len(dataset.clients)), share=share) for share in SHARES]
    order = np.argsort(np.concatenate([share.rows for share in shares]))
    return np.concatenate([share.inputs[name] for share in shares])[order]


def sides_of(dataset):
    """Returns the numbers of the rows that a model learns from, and of those that it is tested on."""

    def rows(parts, share="main"):
        return set(dataset.read(*parts, share=share).rows.tolist()) if parts else set()

    training, pools = dataset.numbers("anchor", "train"), dataset.pools
    return (
        rows([*training, *pools["pretrain"]["parts"], *pools["public"]["parts"]]),
        rows(training, "test") | rows([*dataset.numbers("unseen"), *pools["global_test"]["parts"]]),
    )
