"""Reads image folders: `class/…` or `client/class/…`, perhaps under `train/` and `test/`."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError, check_choice
from pipelines.data.readers import pictures
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.source import (
    BLOCK_BYTES,
    CLIENT,
    FAULT,
    FILE,
    IMAGE,
    KEY,
    LABEL,
    LINE,
    Reject,
    Request,
    Source,
    fault_column,
)

_TEST_SPLITS = ("test", "val", "valid", "validation")  # the first that exists is the test split
_FILES_PER_SOURCE = 1024


@dataclasses.dataclass
class ImageFiles(Source):
    """Reads some of a folder's images. A row's line number is its position in `names`."""

    path: Path
    names: list[str]  # under `path`
    levels: dict[str, int]  # which part of a name is the label, and which the client
    image_shape: tuple[int, ...]
    bit_depth: int = 16
    is_test: bool = False

    def __post_init__(self) -> None:
        self.inputs, self.label, self.has_clients = {"x": IMAGE}, "folder", CLIENT in self.levels

    @property
    def files(self) -> list[Path]:
        return [self.path / name for name in self.names]

    def where(self, line: int) -> str:
        return text_of(self.path / self.names[line])

    def reject(self, line: int, reason: str) -> Reject:
        return Reject(self.where(line), None, reason, self.where(line))

    def blocks(self) -> Iterator[pa.Table]:
        self.counts.clear()
        step = max(BLOCK_BYTES // math.prod(self.image_shape), 1)
        depth = max(self.levels.values(), default=-1) + 2
        for start in range(0, len(self.names), step):
            names = self.names[start : start + step]
            parts = [name.split("/") for name in names]
            faults = {
                row: "the image lies beside the folders that name classes or clients. Move it in."
                for row, path_parts in enumerate(parts)
                if len(path_parts) < depth
            }
            cells = {
                role: [text_of(path_parts[min(level, len(path_parts) - 1)]) for path_parts in parts]
                for role, level in self.levels.items()
            }
            images = pictures.decode([self.path / n for n in names], self, faults)
            yield pa.table(
                {
                    IMAGE: images,
                    **cells,
                    KEY: list(map(text_of, names)),
                    LINE: start + np.arange(len(names)),
                    FAULT: fault_column(faults, len(names)),
                }
            )


def open_images(root: Path, files: list[Path], request: Request) -> list[Source]:
    """Returns sources for the image `files` under `root`, with those of a test split last."""
    _require_no_columns(root, request)
    names = ["/".join(file.parts[len(root.parts) :]) for file in files]
    notes, test = [], None
    levels = {CLIENT: 0} if request.client else {}
    if request.labelled:
        if loose := [name for name in names if "/" not in name]:
            notes.append(f"Images in no class folder are left out: {len(loose):,}, as {loose[0]}.")
        names = [name for name in names if "/" in name]
        levels, test = _layout(root, names, request)

    def is_test(name: str) -> bool:
        return name.partition("/")[0].lower() == test

    main = [name for name in names if not is_test(name)]
    sample = [root / name for name in main[:: -(-len(main) // pictures.SAMPLE)]]
    shape, resized = pictures.choose_shape(sample, request.image_size)
    depth, depth_notes = pictures.choose_bit_depth(sample, request.bit_depth)
    sources: list[Source] = [
        ImageFiles(
            root, split[start : start + _FILES_PER_SOURCE], levels, shape, depth, split is not main
        )
        for split in (main, list(filter(is_test, names)))
        for start in range(0, len(split), _FILES_PER_SOURCE)
    ]
    sources[0].notes = [*notes, *resized, *depth_notes]
    return sources


def _layout(root: Path, names: list[str], request: Request) -> tuple[dict[str, int], str | None]:
    """Returns which folder levels name the label and the client, and the test split's folder."""
    tops = {name.partition("/")[0].lower() for name in names}
    split = "train" in tops and tops <= {"train", *_TEST_SPLITS}
    depths = collections.Counter(name.count("/") - split for name in names)
    depth = max(depths, key=depths.__getitem__, default=0)
    if depth < 1:
        raise InputError(
            f"The images of {root} are in no class folders. Arrange them as class/image, or as "
            "client/class/image."
        )
    if request.client and depth < 2 and not request.client_optional:
        raise InputError(f"{root} has no client folders. Arrange it as client/class/image.")
    levels = {CLIENT: int(split), LABEL: split + 1} if depth > 1 else {LABEL: int(split)}
    return levels, next((name for name in _TEST_SPLITS if split and name in tops), None)


def _require_no_columns(root: Path, request: Request) -> None:
    if request.drop or request.time:
        raise InputError(f"{root} holds images, not columns. Leave out --drop and --time_column.")
    if request.client and not request.client_optional:
        check_choice(f"client column of the images in {root}:", request.client, ["client"])
    if request.key:
        check_choice(f"key of the images in {root}:", request.key.lower(), [FILE, "row"])
