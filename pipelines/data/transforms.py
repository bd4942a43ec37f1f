"""The Beam transforms of `partition`: they stage the input, profile it and deal it out.

Elements are blocks of rows, not rows. Each transform is a single chain that writes its files
from a `Map`, and a fault in the input travels as data, since some runners lose anything else.
"""

import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import feather

from keras_models.options import InputError
from pipelines.data import columns, statistics
from pipelines.data.dataset import ROW, SHARE, part_path
from pipelines.data.readers.source import IMAGE, LABEL, Source, image_column, images_of
from pipelines.data.schemes import grouped
from tfx_artifacts import folders

_PART, _FIT = "_part", "_fit"


@dataclasses.dataclass(frozen=True)
class Block:
    """A staged block of rows. Its files lie in a scratch folder that all workers share."""

    scratch: Path
    source: int
    number: int

    def file(self, suffix: str) -> Path:
        return self.scratch / f"block-{self.source}-{self.number:08}.{suffix}"

    def read(self, names: Sequence[str] | None = None) -> pa.Table:
        return feather.read_table(self.file("arrow"), names, memory_map=True)

    @classmethod
    def all_in(cls, scratch: Path) -> list["Block"]:
        """Raises the first fault that staging met."""
        for fault in sorted(scratch.glob("*.fault")):
            raise InputError(folders.read_json(fault))
        names = sorted(path.stem for path in scratch.glob("block-*.arrow"))
        return [cls(scratch, *map(int, name.split("-")[1:])) for name in names]


class Stage(beam.PTransform):
    """(number, source) -> nothing. Writes each block, and the fault that ends a source early."""

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self._scratch = scratch

    def expand(self, sources: beam.PCollection) -> beam.PCollection:
        return sources | "Read" >> beam.MapTuple(functools.partial(_read, self._scratch))


def _read(scratch: Path, index: int, source: Source) -> None:
    try:
        for number, table in enumerate(source.blocks()):
            feather.write_feather(
                table, Block(scratch, index, number).file("arrow"), "uncompressed"
            )
    except InputError as fault:
        (scratch / f"source-{index}.fault").write_text(json.dumps(str(fault)))


class Profile(beam.PTransform):
    """Block of a table -> nothing. Writes the profiles of its columns."""

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return blocks | "Profile" >> beam.Map(_profile)


def _profile(block: Block) -> None:
    profiles = columns.profile_block(block.read(), np.load(block.file("npy"))["fit"])
    block.file("json").write_text(
        json.dumps({name: own.as_json() for name, own in profiles.items()})
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """How staged blocks become parts."""

    dataset: Path
    scratch: Path
    features: list[dict[str, Any]]
    styles: list[dict[str, str]]  # for each source, how its numeric columns are spelled
    bucket_starts: np.ndarray  # neighbouring parts share a bucket, so that shuffles stay coarse

    def report(self, bucket: int) -> Path:
        return self.scratch / f"bucket-{bucket}.json"


class Deal(beam.PTransform):
    """(block, its first row's number) -> nothing. Writes the parts, and a report a bucket."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return (
            blocks
            | "Place" >> beam.FlatMapTuple(functools.partial(_place, self._layout))
            | "Gather" >> beam.GroupByKey()
            | "Write" >> beam.MapTuple(functools.partial(_write, self._layout))
        )


def _place(layout: Layout, block: Block, first_row: int) -> Iterator[tuple[int, pa.Table]]:
    placements = np.load(block.file("npy"))
    table = columns.typed(block.read(), layout.styles[block.source])
    inputs = {feature["input"]: table[feature["input"]] for feature in layout.features}
    if placements["domain"].any():
        images = images_of(table[IMAGE], layout.features[0]["shape"])
        inputs[IMAGE] = image_column(_seen_in(placements["domain"], images))
    fields = {LABEL: "label", SHARE: "share", _PART: "part", _FIT: "fit"}
    placed = {name: placements[field].copy() for name, field in fields.items()}
    table = pa.table({**inputs, **placed, ROW: first_row + np.arange(len(table))})
    buckets = np.searchsorted(layout.bucket_starts, placements["part"], side="right") - 1
    for bucket, rows in grouped(buckets):
        if bucket >= 0:
            yield bucket, table.take(rows)


def _seen_in(domains: np.ndarray, images: np.ndarray) -> np.ndarray:
    shifted = np.empty_like(images)
    for domain, rows in grouped(domains):
        turned = np.rot90(images[rows], domain % 4, axes=(1, 2))
        shifted[rows] = 255 - turned if domain >= 4 else turned
    return shifted


def _write(layout: Layout, bucket: int, pieces: Iterable[pa.Table]) -> None:
    table = pa.concat_tables(pieces).sort_by(ROW).combine_chunks()  # whatever the order of arrival
    fit = table.filter(table[_FIT])
    measured = [statistics.measure(fit, f) for f in layout.features if f["type"] != "image"]
    checksums = []
    for part, rows in grouped(table[_PART].to_numpy()):
        path = part_path(layout.dataset, part)
        path.parent.mkdir(parents=True, exist_ok=True)
        own = table.take(rows).drop_columns([_PART, _FIT])
        pq.write_table(
            own, path, use_dictionary=False, write_statistics=False, write_page_checksum=True
        )
        checksums.append(folders.sha256_of(path))
    report = {"rows": len(table), "statistics": measured, "checksums": checksums}
    layout.report(bucket).write_text(json.dumps(report))
