"""Writes what `predict` has found, and replaces nothing but earlier predictions."""

import contextlib
import csv
import itertools
import re
import shutil
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from keras_models.base.errors import InputError
from keras_models.tasks.base import Task
from keras_models.tasks.registry import TASKS
from pipelines.data import storage
from pipelines.data.readers.pictures import shape_of
from pipelines.data.series import SERIES
from pipelines.data.storage import write_csv
from tfx_artifacts.store import folders

OUTPUTS = ("expert", "shared_weight")  # written where the export has them
EXPLAINED, BASELINE, CONTRIBUTION = "explained", "baseline", "contribution_"
_SHARED_HEADINGS = ("probability_.*", *OUTPUTS, "client", "file")  # beside a task's
_MASK, _TABLE_OF_MASKS = "mask", "predictions.csv"
_MAX_HEADER = 2**24  # characters
Columns = dict[str, np.ndarray]


class PredictionFiles:
    """Where `--out` puts the table and any masks. Opening it refuses what may not be replaced.

    An `.npz` holds both. Otherwise masks are PNG files: in a folder beside a `.csv`, or in `--out`
    itself, which then also holds the table.
    """

    def __init__(self, out: Path, input: Path, kept: Container[str], task: Task) -> None:
        self._input, self._table, self._masks = input, out, None
        self._old_masks: list[Path] = []
        if out.suffix == ".npz":
            if out.exists():
                raise InputError(f"{out} exists. Choose another file for --out, or remove it.")
            return
        if task.has_masks and out.suffix.lower() == ".csv":
            self._masks = out.with_name(f"{out.stem}_masks")
        elif task.has_masks:
            self._table, self._masks = out.resolve() / _TABLE_OF_MASKS, out.resolve()
        _require_replaceable(self._table, input, kept)
        if self._masks and self._masks.exists():
            self._old_masks = self._earlier_masks(self._masks)

    def write(self, columns: Columns) -> None:
        if self._table.suffix == ".npz":
            plain: dict[str, Any] = {
                name: values.astype(str) if values.dtype == object else values
                for name, values in columns.items()
            }
            with storage.new_file(self._table) as draft, draft.open("wb") as file:
                np.savez_compressed(file, allow_pickle=False, **plain)
            return
        if self._masks:
            columns = columns | {_MASK: self._write_masks(self._masks, columns)}
        with storage.new_file(self._table) as draft:
            write_csv(draft, list(columns), zip(*columns.values(), strict=True))

    def _write_masks(self, folder: Path, columns: Columns) -> np.ndarray:
        """Gives each mask its image's name and size. Returns the paths that the table lists."""
        masks, images = columns[_MASK], columns.get("file")
        names = [f"{row:0{len(str(len(masks)))}}.png" for row in range(len(masks))]
        if images is not None:
            names = [str(Path(image).with_suffix(".png")) for image in images]
            names = names if len({*names}) == len(names) else [f"{image}.png" for image in images]
        root = self._input if images is None else storage.root_of(self._input)
        with folders.new_folder(written := folders.draft_path(folder)) as draft:
            for row, (name, mask) in enumerate(zip(names, masks, strict=True)):
                shape = (images is not None and shape_of(root / images[row])) or mask.shape
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(mask).resize(shape[1::-1], Image.Resampling.NEAREST).save(
                    draft / name
                )
        for path in self._old_masks:
            path.unlink()
        shutil.copytree(written, folder, copy_function=shutil.move, dirs_exist_ok=True)
        shutil.rmtree(written)
        return np.array([str((folder / name).relative_to(self._table.parent)) for name in names])

    def _earlier_masks(self, folder: Path) -> list[Path]:
        """Refuses a folder that has any other file, or a mask that someone may have corrected."""
        listed = {self._table}
        with contextlib.suppress(OSError), self._table.open(encoding="utf-8", newline="") as file:
            listed |= {self._table.parent / row.get(_MASK, "") for row in csv.DictReader(file)}
        files = [path for path in folder.rglob("*") if not path.is_dir()]
        if not (folder.is_dir() and listed.issuperset(files)):
            raise InputError(f"{folder} exists and holds something else. Choose another --out.")
        for path in files:
            if path.stat().st_mtime > self._table.stat().st_mtime:
                raise InputError(
                    f"{path} was changed after it was predicted. Choose another --out."
                )
        return [path for path in files if path != self._table]


def _is_heading(column: str, own: Task | type[Task]) -> bool:
    """Tells whether `predict` may write such a column for this task, or reserves its name."""
    tasks = [own, *(task for task in TASKS.values() if task.reserves_headings)]
    patterns = [*_SHARED_HEADINGS, *(name for task in tasks for name in task.headings)]
    patterns += [SERIES] * own.reads_series
    return any(re.fullmatch(pattern, column, re.S) for pattern in patterns)


def kept_heading(column: str, task: Task, explain: bool) -> str:
    """Without `explain`, a kept column such as `baseline` clashes with none, and keeps its name."""
    explains = column in (EXPLAINED, BASELINE) or column.startswith(CONTRIBUTION)
    return f"input_{column}" if _is_heading(column, task) or (explain and explains) else column


def _without_explanation(header: list[str]) -> list[str]:
    """Drops the columns of `--explain`, which stand together and before any that were kept."""
    for place, pair in enumerate(itertools.pairwise(header)):
        if pair == (EXPLAINED, BASELINE):
            rest = itertools.dropwhile(re.compile(CONTRIBUTION).match, header[place + 2 :])
            return [*header[:place], *rest]
    return header


def _are_predictions(header: list[str]) -> bool:
    """Tells whether a header starts with some task's columns, and has no foreign column."""
    return any(
        len(header) >= len(task.headings)
        and all(map(re.fullmatch, task.headings, header))
        and all(_is_heading(column, task) for column in header)
        for task in TASKS.values()
    )


def _require_replaceable(out: Path, input: Path, kept: Container[str]) -> None:
    """Refuses to overwrite anything but earlier predictions that kept no other columns."""
    if out.is_file() and out.resolve() != input.resolve():
        with out.open(encoding="utf-8", errors="replace", newline="") as file:
            start = file.read(_MAX_HEADER)
        # A heading in quotes may hold a line break, as those of spreadsheets often do.
        line = re.match(r'(?:[^"\r\n]++|"[^"]*+")*+\r\n', start)
        with contextlib.suppress(csv.Error):  # a cell is too long for a heading
            header = _without_explanation(next(csv.reader([line[0]]))) if line else []
            if not start or _are_predictions([name for name in header if name not in kept]):
                return
    if out.exists():
        raise InputError(f"{out} exists and holds something else. Choose another file for --out.")
