"""Transforms for Beam jobs of your own. An example is a dict from column names to values."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import apache_beam as beam
import pyarrow.compute as pc

from keras_models.base.errors import InputError, check_choice
from pipelines.data import storage
from pipelines.data.dataset import ROLES, Dataset
from pipelines.data.inputs import open_spool, plain_cells, request_for, write_spool
from pipelines.data.job.chain import Job
from pipelines.data.job.draft import Draft
from pipelines.data.job.stage import Steps
from pipelines.data.options import PartitionOptions, partition_options
from pipelines.data.readers import open_sources
from pipelines.data.readers.cells import as_text
from pipelines.data.readers.source import ARRAY, CLIENT, LABEL, MAIN, MASK, Source, arrays_of
from tfx_artifacts.store import folders

Example = dict[str, Any]
_FILE_OPTIONS = ("sheet", "split", "no_header", "encoding")
_READING_OPTIONS = ("label", "task", "text", "client_column", "drop", "image_size", *_FILE_OPTIONS)
_CLIENTS_A_TASK = 64


class ReadExamples(beam.PTransform):
    """Reads any input that `partition` takes into examples, leaving out its test split.

    Cells are text, as typed, and an image is a uint8 array under `x`. A bad row fails the job.

    Args:
        input: A file, a folder or a pattern.
        **options: `label`, `task`, `text`, `client_column`, `drop`, `image_size`, `sheet`, `split`,
            `no_header` and `encoding`, as for `partition`.
    """

    def __init__(self, input: str | PathLike[str], **options: Any) -> None:
        super().__init__()
        for name in options:
            check_choice("option", name, _READING_OPTIONS)
        settings = partition_options(options)
        sources = open_sources(input, request_for(settings))
        self._sources = [source for source in sources if source.origin == MAIN]
        label = self._sources[0].label
        self._roles = {LABEL: label} if label and not self._sources[0].label_columns else {}
        if self._sources[0].has_clients:
            self._roles[CLIENT] = settings.client_column or "client"

    def expand(self, pipeline: beam.pvalue.PBegin) -> beam.PCollection:
        return pipeline | beam.Create(self._sources) | beam.FlatMap(_examples_of, self._roles)


class WriteDataset(beam.PTransform):
    """Writes examples as a dataset. Its one output is the dataset's path, once that is complete.

    Examples are ordered by their content, so the order in which they arrive changes nothing.

    Args:
        out: The folder to create.
        shards: The number of groups in which examples are sorted. A worker holds one at a time.
        **options: Those of `partition`.
    """

    def __init__(self, out: str | PathLike[str], *, shards: int = 16, **options: Any) -> None:
        super().__init__()
        self._out, self._shards = storage.locate(out).absolute(), shards
        self._options = partition_options(options)
        storage.require_empty(self._out)

    def expand(self, examples: beam.PCollection) -> beam.PCollection:
        out = self._out
        draft = Draft(out, out if isinstance(out, storage.BeamPath) else folders.draft_path(out))
        start = functools.partial(_job, draft, self._options)
        return (
            examples
            | "Key" >> beam.Map(_keyed, self._shards, self._options.label)
            | "Shard" >> beam.GroupByKey()
            | "Spool" >> beam.Map(_spool, draft.scratch)
            | Steps(start, functools.partial(_commit, draft))
        )


class ReadDataset(beam.PTransform):
    """Reads a dataset into pairs of a client's id and an example.

    An example has the stored features, and its class's name under the label's name. A target that
    is a number is a float under its own name, and NaN if it is missing.

    Args:
        data: The dataset's folder.
        roles: The roles of the clients to read.
        share: Which of their rows to read: `main`, `validation` or `test`.
    """

    def __init__(
        self, data: str | PathLike[str], *, roles: Sequence[str] = ROLES, share: str = "main"
    ) -> None:
        super().__init__()
        self._path, self._share = storage.locate(data).absolute(), share
        self._clients = list(Dataset(self._path).ids(roles, share).items())

    def expand(self, pipeline: beam.pvalue.PBegin) -> beam.PCollection:
        starts = range(0, len(self._clients), _CLIENTS_A_TASK)
        tasks = beam.Create([self._clients[start : start + _CLIENTS_A_TASK] for start in starts])
        return pipeline | tasks | beam.FlatMap(_stored_examples, self._path, self._share)


def _examples_of(source: Source, roles: dict[str, str]) -> Iterator[Example]:
    for block in source.good_blocks():
        if source.array_shape:
            cells = {"x": arrays_of(block[ARRAY], source.array_shape)}
        else:
            cells = {column: as_text(block[n]).to_pylist() for column, n in source.inputs.items()}
        for place, column in enumerate(source.label_columns):
            cells[column] = pc.list_element(block[LABEL], place).to_pylist()
        cells |= {column: block[n].to_pylist() for n, column in roles.items()}
        if source.has_masks:
            cells[roles[LABEL]] = arrays_of(block[MASK], (source.array_shape or ())[:2])
        yield from _rows(cells)


def _stored_examples(clients: Any, path: Path, share: str) -> Iterator[tuple[str, Example]]:
    dataset = Dataset(path)
    task = dataset.task
    for name, number in clients:
        for inputs, labels, *_ in dataset.stream(number, share):
            cells: dict[str, Any] = {f["column"]: inputs[f["input"]] for f in dataset.features}
            if task.has_classes:
                cells[dataset.manifest["label"]] = [dataset.classes[index] for index in labels]
            elif task.has_masks:
                cells[dataset.manifest["label"]] = labels
            elif task.target_columns:
                cells |= zip(task.target_columns, labels.T, strict=True)
            yield from ((name, example) for example in _rows(cells))


def _rows(cells: dict[str, Any]) -> Iterator[Example]:
    return (dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True))


def _keyed(example: Any, shards: int, label: str | None) -> tuple[int, Any]:
    cells = plain_cells(example, label)
    digest = hashlib.sha256(repr(sorted(cells.items())).encode(errors="replace")).digest()
    return int.from_bytes(digest[:8]) % shards, (digest, cells)


def _spool(shard: tuple[int, Iterable[Any]], scratch: Path) -> int:
    number, keyed = shard
    rows = [cells for _, cells in sorted(keyed, key=lambda pair: pair[0])]
    write_spool(scratch, number, rows)
    return len(rows)


def _job(draft: Draft, options: PartitionOptions) -> Job:
    draft.claim()
    return Job(open_spool(draft.scratch, options), draft, options)


def _commit(draft: Draft, fault: str | None) -> str:
    try:
        if fault:
            raise InputError(fault)
        draft.commit()
    except InputError:
        draft.discard()
        raise
    return str(draft.out)
