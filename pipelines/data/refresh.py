"""Replaces a dataset with one that was made again from the same file."""

import contextlib
import shutil
from pathlib import Path

import numpy as np

from keras_models.base.errors import InputError
from pipelines.data.dataset import SHARES, Dataset, Examples
from tfx_artifacts.store import folders


def replace_dataset(path: Path, new: Dataset) -> bool:
    """Moves `new` to `path`, and returns whether the dataset there held the same clients and rows.

    If so, its fingerprint carries over. A fingerprint hashes Parquet files, whose bytes change
    with PyArrow's version, so an upgrade would otherwise end every run that it identifies.
    """
    same = False
    with contextlib.suppress(InputError):  # there is none, or it is damaged
        earlier = Dataset(path)
        fingerprint = earlier.manifest["fingerprint"]
        same = fingerprint == new.manifest["fingerprint"] or _same_clients(earlier, new)
    if same:
        folders.write_manifest(new.path, "dataset", {**new.manifest, "fingerprint": fingerprint})
    shutil.rmtree(path, ignore_errors=True)
    new.path.rename(path)
    return same


def _same_clients(one: Dataset, other: Dataset) -> bool:
    return (one.classes, one.clients) == (other.classes, other.clients) and all(
        _same_rows(one.read(part, share=share), other.read(part, share=share))
        for part in range(len(one.clients))
        for share in SHARES
    )


def _same_rows(one: Examples, other: Examples) -> bool:
    ours, theirs = ([own.labels, own.rows, *own.inputs.values()] for own in (one, other))
    return [*one.inputs] == [*other.inputs] and all(
        a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        for a, b in zip(ours, theirs, strict=True)
    )
