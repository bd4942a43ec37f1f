"""`partition`: users' files to a federated dataset, in one Beam pipeline."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.data import storage
from pipelines.data.inputs import Inputs, open_inputs
from pipelines.data.job import runners, spool
from pipelines.data.job.chain import STEPS, Job
from pipelines.data.job.draft import Draft, new_draft
from pipelines.data.job.steps import Steps
from pipelines.data.options import PartitionOptions, partition_options
from tfx_artifacts.store import folders

_FAULT_FILE = "fault.json"
_SPOOLED = 4096  # rows a file


def partition(
    input: str | PathLike[str],
    out: str | PathLike[str],
    *,
    beam_options: Sequence[str] = (),
    **options: Any,
) -> Path:
    """Writes a federated dataset at `out`. `options` are the fields of `PartitionOptions`."""
    settings = partition_options(options)
    return _partition(lambda _: open_inputs(input, settings), out, settings, beam_options)


def partition_examples(
    rows: Iterator[dict[str, Any]],
    out: str | PathLike[str],
    *,
    beam_options: Sequence[str] = (),
    **options: Any,
) -> Path:
    """The same, for rows of `spool.plain_cells` that this process makes."""
    settings = partition_options(options)

    def spooled(scratch: Path) -> Inputs:
        for number, batch in enumerate(iter(lambda: list(itertools.islice(rows, _SPOOLED)), [])):
            spool.write_spool(scratch, number, batch)
        return spool.open_spool(scratch, settings)

    return _partition(spooled, out, settings, beam_options)


def _partition(
    open: Callable[[Path], Inputs],
    out: str | PathLike[str],
    settings: PartitionOptions,
    beam_options: Sequence[str],
) -> Path:
    path, runner = storage.locate(out), runners.beam_options(beam_options)
    with new_draft(path) as draft:
        start = functools.partial(Job, open(draft.scratch), draft, settings)
        runners.run(Steps(start, STEPS, functools.partial(_report_fault, draft)), runner)
        if (fault := draft.workspace / _FAULT_FILE).exists():
            raise InputError(folders.read_json(fault))
        if not draft.is_whole:
            raise InputError(
                f"Beam's workers wrote nothing to {path}. They must see the input and --out at the "
                "same paths as this machine: use a shared disk or a bucket."
            )
    return path


def _report_fault(draft: Draft, fault: str | None) -> None:
    """Writes the message to a file, since runners hand no elements back to their program."""
    if fault:
        storage.remove(draft.scratch)  # first, as the fault may be a full disk
        message = fault.replace(str(draft.folder), str(draft.out))
        with storage.create(draft.workspace / _FAULT_FILE) as file:
            file.write(json.dumps(message).encode())
