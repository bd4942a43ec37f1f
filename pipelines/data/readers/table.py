"""The base class for files with named columns. It assigns their roles and marks bad rows."""

import abc
import collections
import fnmatch
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_models.base.errors import InputError, check_choice
from keras_models.tasks.registry import task_class
from pipelines.data.options import MAX_CELL_CHARACTERS, MAX_COLUMNS
from pipelines.data.readers import pictures
from pipelines.data.readers.cells import MISSING_CATEGORY, as_text, column_of, verbatim_column_of
from pipelines.data.readers.headers import may_name_people
from pipelines.data.readers.source import (
    ARRAY,
    BLOCK_BYTES,
    CLIENT,
    GROUP,
    ID_CHARACTERS,
    IMAGE_PATH,
    KEPT,
    KEY,
    LABEL,
    SPARE,
    TIME,
    Request,
    Source,
    canonical,
    input_names,
    list_column,
)

_DEFAULT_LABELS = ("label", "target", "class", "y", "labels", "image/class/label")
_ROLES = {LABEL: "label", CLIENT: "client", GROUP: "person", TIME: "time", KEY: "key"}
_BLOCK_CELLS = 250_000
_MAX_BLOCK_BYTES = 2**25
_MAX_SPARE = 16


class Record(NamedTuple):
    line: int  # the first, if it has several
    cells: Any  # a sequence in a CSV file or a sheet, and elsewhere a dict by field
    size: int = 0  # roughly, in bytes
    fault: str | None = None


# A `Record` without a fault, as a plain tuple. The garbage collector stops visiting those, and
# would otherwise take half of the time that short rows need.
Row = tuple[int, Sequence[Any], int]
_Sized = TypeVar("_Sized", Record, Row)


class Batch(NamedTuple):
    lines: Sequence[int]
    cells: Callable[[str], Any]  # a column's values, as a list or an Arrow array
    faults: dict[int, str]  # why a row is bad, by its position in the batch


class TableSource(Source):
    """A subclass calls `_assign_columns` once it knows its columns, and yields `_batches`."""

    _has_image_paths = False
    _verbatim: Collection[str] = ()  # the columns in which spaces count

    @abc.abstractmethod
    def _batches(self) -> Iterator[Batch]: ...

    def blocks(self) -> Iterator[pa.Table]:
        self.counts.clear()  # sampling has counted some rows already
        for lines, cells, faults in self._batches():
            block = {}
            for name, column in self._read.items():
                if self.array_shape and name == ARRAY:
                    block[name] = pictures.decode(self._images(cells), self, faults)
                else:
                    convert = verbatim_column_of if column in self._verbatim else column_of
                    block[name] = self._check_cells(name, convert(cells(column)), lines, faults)
            for column, name in self.spare.items():
                block[name] = _cut_short(column_of(cells(column)))
            if self.label_columns:
                labels = [as_text(column_of(cells(column))) for column in self.label_columns]
                block[LABEL] = list_column(labels)
            block |= {role: pa.repeat(cell, len(lines)) for role, cell in self._constant.items()}
            yield self._block(block, lines, faults)

    @property
    def files(self) -> list[Path]:
        batches = self._batches() if self._has_image_paths else ()
        images = {path for batch in batches for path in self._images(batch.cells)}
        return [self.path, *sorted(filter(Path.is_file, images))]

    def sample_image_files(self, request: Request) -> None:
        """Finds the shape of the images that a column names. It needs the file to be open."""
        if self._has_image_paths:
            paths = (path for batch in self._batches() for path in self._images(batch.cells))
            sample = list(itertools.islice(paths, pictures.SAMPLE))
            if sample and not any(path.is_file() for path in sample):
                raise InputError(
                    f"{self._read[ARRAY]!r} in {self.path} holds neither images nor their paths: "
                    f"there is no file {sample[0]}. Paths start from the table's folder."
                )
            self._choose_image_format(sample, request)

    def _images(self, cells: Callable[[str], Any]) -> Sequence[Any]:
        """Returns a batch's images, as bytes or as paths."""
        images = cells(self._read[ARRAY])
        if not self._has_image_paths:
            return images
        names = as_text(column_of(images)).to_pylist()
        return [self.path.parent / name.replace("\\", "/") for name in names]

    def _check_cells(
        self, name: str, cells: pa.Array, lines: Sequence[int], faults: dict[int, str]
    ) -> pa.Array:
        cells = as_text(cells) if name in _ROLES or name.startswith(KEPT) else cells
        if pa.types.is_floating(cells.type):
            return cells
        cells = cells.fill_null("")
        lengths = pc.utf8_length(cells).to_numpy()
        if lengths.max() > MAX_CELL_CHARACTERS:
            raise InputError(
                f"{self.where(lines[lengths.argmax()])} has a cell of {lengths.max():,} characters "
                f"in {self._read[name]!r}. The limit is {MAX_CELL_CHARACTERS:,}."
            )
        required = name in _ROLES and not (name == LABEL and self._allows_empty_label)
        is_empty = lengths == 0
        if name == GROUP:  # the rows of "NA" are not one person's
            is_empty = np.array(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_CATEGORY)))
        for row in np.flatnonzero(is_empty).tolist() if required else ():
            faults.setdefault(
                row,
                f"the row has no {_ROLES[name]} in the column {self._read[name]!r}. "
                "Fill it in, or remove the row.",
            )
        return cells

    @property
    def _block_rows(self) -> int:
        if self.array_shape:
            return max(min(BLOCK_BYTES // math.prod(self.array_shape), 256), 1)
        rows = _BLOCK_CELLS // len(self.columns)
        return max(rows, min(8 * rows, 2048), 64)  # each column of a block has a fixed cost

    def _in_blocks(self, records: Iterable[_Sized]) -> Iterator[list[_Sized]]:
        block, nbytes, max_rows = [], 0, self._block_rows
        for record in records:
            block.append(record)
            nbytes += record[2]
            if len(block) >= max_rows or nbytes > _MAX_BLOCK_BYTES:
                yield block
                block, nbytes = [], 0
        if block:
            yield block

    def _assign_columns(
        self, columns: Sequence[str], request: Request, binary: Mapping[str, list[Any]]
    ) -> None:
        """Gives each column its role. `binary` samples columns of bytes, which may be images."""
        self.columns = columns
        check_column_limit(self, len(columns))
        index = {canonical(name): name for name in columns}

        def find(name: str) -> str:
            return index.get(canonical(name)) or self._refuse_column(name)

        from_path = {canonical(name): cell for name, cell in request.path_columns.items()}
        asked = self._roles(request, {*index, *from_path})
        self._allows_empty_label = task_class(request.task).allows_empty_label
        label = asked.get(LABEL, "")
        if canonical(label) not in index and ("," in label or "*" in label):
            labels = _matching_columns(asked.pop(LABEL).split(","), index, find) or [find(label)]
            asked |= {LABEL: labels[0]} if len(labels) == 1 else {}
            self.label_columns = labels if len(labels) > 1 else ()
        self._constant = {
            role: from_path[canonical(name)]
            for role, name in asked.items()
            if canonical(name) in from_path and canonical(name) not in index
        }
        self._read = {
            role: find(name) for role, name in asked.items() if role not in self._constant
        }
        self.label, self.has_clients = self._read.get(LABEL, asked.get(LABEL)), CLIENT in asked
        self.label = ",".join(self.label_columns) or self.label
        self.has_group = GROUP in asked
        for role, flag in ((CLIENT, "--client_column"), (GROUP, "--group_column")):
            if (column := self._read.get(role)) and column in (self.label, *self.label_columns):
                raise InputError(f"{column!r} can't be both --label and {flag}.")
        with_role = (column for role, column in self._read.items() if role in _ROLES)
        taken = {*with_role, *self.label_columns, *map(find, request.drop)}
        others = [name for name in index.values() if name not in taken]
        image = find(request.image) if request.image else None
        if image in taken:
            raise InputError(f"{image!r} can't be --image, and also the label, client or dropped.")
        if not (image or request.inputs):
            image = next((n for n in others if _has_images(binary.get(n, ()), request)), None)
        self._choose_inputs(others, image, request, find)
        if image and (sample := binary.get(image)):
            self._choose_image_format(sample, request)
        else:
            self._has_image_paths = bool(image)
        if not (self.inputs or task_class(request.task).reads_series):
            raise InputError(f"{self.path} has no column to learn from. Add one beside the label.")
        if task_class(request.task).reads_windows:
            self._verbatim = [self._read[n] for n in self.inputs.values() if n in self._read]
        if request.seeks_people:
            used = {*self._read.values(), *self.label_columns}
            self._choose_spare([n for n in index.values() if n not in used and not binary.get(n)])
        uses = collections.Counter(map(canonical, columns))
        for name in (*self._read.values(), *self.label_columns):
            if uses[canonical(name)] > 1:
                raise InputError(
                    f"{self.path} names two columns {name!r}. Rename one, or --drop both."
                )

    def _refuse_column(self, name: str) -> str:
        return check_choice(f"column of {self.path}:", name, self.columns)

    def _choose_spare(self, unused: list[str]) -> None:
        """Sets `spare`, since even a dropped column may say whose each row is."""
        likeliest = sorted(unused, key=may_name_people, reverse=True)[:_MAX_SPARE]
        self.spare = {column: SPARE + canonical(column) for column in likeliest}
        if self._has_image_paths:
            self.spare = {**self.spare, self._read[ARRAY]: IMAGE_PATH}

    def _roles(self, request: Request, known: set[str]) -> dict[str, str]:
        asked = {CLIENT: request.client, TIME: request.time, KEY: request.key}
        asked |= {KEPT + column: column for column in request.keep}
        if request.client_optional and canonical(request.client or "") not in known:
            del asked[CLIENT]
        if request.needs_group or canonical(request.group or "") in known:
            asked[GROUP] = request.group
        if request.reads_label:
            asked[LABEL] = request.label or next((n for n in _DEFAULT_LABELS if n in known), None)
            if asked[LABEL] is None:
                raise InputError(
                    f"Say which column of {self.path} to predict, with --label. "
                    f"Its columns are: {', '.join(self.columns[:30])}."
                )
        return {role: name for role, name in asked.items() if name}

    def _choose_inputs(
        self, free: list[str], image: str | None, request: Request, find: Callable[[str], str]
    ) -> None:
        """Sets `inputs`, from the `free` columns that have no other role."""
        self.inputs = request.inputs or ({image: ARRAY} if image else input_names(free))
        index = {canonical(name): name for name in self.columns}
        absent = [c for c in self.inputs if c in request.optional and canonical(c) not in index]
        used = {find(column) for column in self.inputs if column not in absent}
        unused = [name for name in free if name not in used]
        asked = _matching_columns(request.beside, index, find) if image or request.inputs else []
        beside = [name for name in unused if name in asked]
        self.inputs = self.inputs | input_names(beside, self.inputs.values())
        self._read |= {name: find(c) for c, name in self.inputs.items() if c not in absent}
        self._constant |= {self.inputs[column]: "" for column in absent}
        if absent:
            named = ", ".join(map(repr, absent[:10]))
            self.add_note(f"Warning: {self.path.name} has no {named}, which counts as missing.")
        self.left_out = [name for name in unused if name not in beside]
        if image and len(self.inputs) == 1 and not request.image:
            self.inputs = {"x": ARRAY}  # as for every other format of images

    def _choose_image_format(self, sample: list[Any], request: Request) -> None:
        self.array_shape, notes = pictures.choose_shape(sample, request.image_size)
        self.bit_depth, depth_notes = pictures.choose_bit_depth(sample, request)
        self.guesses_bit_depth = request.bit_depth is None
        self.notes = [*self.notes, *notes, *depth_notes]


def _cut_short(cells: pa.Array) -> pa.Array:
    is_text = not pa.types.is_floating(cells.type)
    return pc.utf8_slice_codeunits(cells, 0, ID_CHARACTERS) if is_text else cells


def _has_images(sample: Iterable[Any], request: Request) -> bool:
    """Tests for bytes that are an encoded image, or as many as the requested shape has pixels."""
    raw_bytes = math.prod(request.image_size) if len(request.image_size) == 3 else None
    cells = (cell for cell in sample if isinstance(cell, bytes))
    return any(len(cell) == raw_bytes or pictures.is_image(cell) for cell in cells)


def is_label(column: str, request: Request) -> bool:
    """Returns whether `column` may be the label. A list in it is then kept whole, as text."""
    return canonical(column) in ([canonical(request.label)] if request.label else _DEFAULT_LABELS)


def _matching_columns(
    names: Iterable[str], index: dict[str, str], find: Callable[[str], str]
) -> list[str]:
    """Returns the columns that `a` or `tag_*` name. `index` has them by their canonical names."""
    columns = []
    for name in filter(None, map(str.strip, names)):
        matched = fnmatch.filter(index, canonical(name)) if "*" in name else []
        columns += [index[key] for key in matched] or [find(name)]
    return list(dict.fromkeys(columns))


def check_column_limit(source: Source, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{source.path} has {count:,} columns. The limit is {MAX_COLUMNS:,}.")
