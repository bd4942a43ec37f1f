"""The interface of every reader: a `Source` yields blocks of rows as Arrow tables."""

import abc
import collections
import dataclasses
import functools
import keyword
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from keras_models.base.errors import InputError
from keras_models.tasks.registry import task_class
from pipelines.data.options import FileOptions

# A block has these columns and one for each input, whose name never starts with an underscore.
LABEL, CLIENT, TIME, KEY = "_label", "_client", "_time", "_key"  # text; present if requested
GROUP = "_group"  # text that names the row's person, likewise
SPARE = "_spare_"  # before the name of a column that is read only because it may name people
IMAGE_PATH, ID_CHARACTERS = "_image_path", 200  # of a longer id, only the start is read
LINE, FAULT = "_line", "_fault"  # FAULT says why a row is bad, and is null for a good row
KEPT = "_kept_"  # before the name of a column that is copied as text
ARRAY = "inputs"  # the input that holds an image, or another array
MASK = "_mask"  # a uint8 for each pixel. LABEL then lists the values that occur, as 0|255
FILE = "file"  # this column is the name of a row's file, unless the table has its own
EACH_ROW = "row"  # as the group column, it makes each row a person, unless the table has its own
BLOCK_BYTES = 2**22
# Where a row came from. An UNMAPPED row is in the input, but the client map gives it no client.
MAIN, TEST_SPLIT, SERVER_FILE, UNMAPPED = range(4)
# Signatures take these beside a row's inputs, so no input may have their names.
_ROUTE = ("experts", "scores", "label_mix", "class_means", "class_means_weight", "model_id")
_RESERVED = {*_ROUTE, "self", *keyword.kwlist}


class Reject(NamedTuple):
    """A bad row, and why it is bad."""

    file: str
    line: int | None
    reason: str
    where: str  # the file and the line, as a message names them
    is_expected: bool = False  # whether an option asked for such rows to be set aside

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class Request:
    """Says which columns a reader is to read, by the names that the user gave."""

    labelled: bool = True
    test_split: bool = False  # read the test split of an unlabelled file that has one
    label: str | None = None  # None tries the default names; `a,b` or `tag_*` names several columns
    client: str | None = None
    client_optional: bool = False
    group: str | None = None  # the column that names each row's person
    group_optional: bool = False
    seeks_people: bool = False  # whether to read `Source.spare` too
    inputs: dict[str, str] | None = None  # column -> input name; None takes all other columns
    image: str | None = None  # a table's column of images or their paths; None looks for bytes
    beside: tuple[str, ...] = ()  # columns or patterns to read in addition to `inputs` or images
    optional: frozenset[str] = frozenset()  # columns of `inputs` that count as empty if absent
    kinds: dict[str, str] = dataclasses.field(default_factory=dict)  # if known, by canonical name
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    time: str | None = None
    key: str | None = None  # the column that a client map identifies examples by
    options: FileOptions = dataclasses.field(default_factory=FileOptions)
    task: str | None = None  # the task's name, if the user or a trained model gave one
    image_size: tuple[int, ...] = ()  # height, width and perhaps channels, of decoded images
    bit_depth: int | None = None  # of 16-bit images; None takes it from their brightest pixel
    path_columns: dict[str, str] = dataclasses.field(default_factory=dict)  # as from site=a/

    @property
    def reads_label(self) -> bool:
        """Whether a table must have a label column."""
        return self.labelled and task_class(self.task).has_labels

    @property
    def needs_group(self) -> bool:
        return bool(self.group and not self.group_optional and canonical(self.group) != EACH_ROW)

    @property
    def columns(self) -> set[str]:
        """The canonical names that a header should have."""
        label = None if set(self.label or "") & {",", "*"} else self.label  # it may name several
        group = self.group if self.needs_group else None
        named = (label, self.client, group, self.image, *(set(self.inputs or ()) - self.optional))
        return {canonical(name) for name in named if name} - set(map(canonical, self.path_columns))

    def like(self, source: "Source") -> "Request":
        """Returns a request for another file with the same inputs as `source`."""
        label = source.label if source.label_columns else self.label  # in the same order
        same = dataclasses.replace(self, label=label, beside=())
        if source.array_shape:
            same = dataclasses.replace(
                same, image_size=source.array_shape, bit_depth=source.bit_depth
            )
            same = dataclasses.replace(same, kinds={"x": source.array_type} | self.kinds)
            if not (source.table_inputs or self.image):
                return same
            same = dataclasses.replace(same, image=next(iter(source.inputs)))
        beside_text = source.inputs.keys() - (self.inputs or source.inputs).keys()
        optional = self.optional | beside_text
        return dataclasses.replace(same, inputs=source.inputs, optional=optional, drop=())

    def for_test_split(self) -> "Request":
        return dataclasses.replace(self, client=None, time=None, key=None, group_optional=True)


class Source(abc.ABC):
    """Rows that one worker reads. It is sent to Beam workers, so it holds no open file."""

    path: Path
    inputs: dict[str, str]  # column -> input name
    label: str | None = None
    label_columns: Sequence[str] = ()  # if there are several; LABEL then holds lists of their cells
    array_shape: tuple[int, ...] | None = None
    array_type: str = "image"  # which is uint8, or else "array", which is float32
    has_masks: bool = False
    bit_depth: int = 16  # how many bits its 16-bit images use
    guesses_bit_depth: bool = False  # from a sample
    class_names: list[str] | None = None
    columns: Sequence[str] = ()  # every column of a table, read or not
    left_out: Sequence[str] = ()  # the columns that are neither read nor dropped
    categorical: Sequence[str] = ()  # the inputs that the file itself declares as categories
    separator: str = ","
    unit: str = "line"
    has_clients: bool = False
    has_group: bool = False
    spare: Mapping[str, str] = {}  # unused column -> its name in a block, if it may name people
    has_literal_labels: bool = False  # whether even a label such as `.` or a space is a class
    has_percent_format: bool = False  # whether the file stores 80% as the number 0.8
    origin: int = MAIN  # or TEST_SPLIT, or SERVER_FILE
    notes: Sequence[str] = ()

    def add_note(self, note: str) -> None:
        self.notes = [*self.notes, note]

    @functools.cached_property
    def counts(self) -> collections.Counter[str]:
        """Counts what `blocks` skipped or changed, under the sentence that reports it."""
        return collections.Counter()

    @abc.abstractmethod
    def blocks(self) -> Iterator[pa.Table]:
        """Yields all rows, with bad ones marked. Raises `InputError` if it can't read on."""

    def _block(self, columns: dict[str, Any], lines: Any, faults: dict[int, str]) -> pa.Table:
        """Adds LINE and FAULT to `columns`. `faults` says why a row is bad, by its position."""
        reasons = map(faults.get, range(len(lines)))
        marks = pa.array(reasons, pa.string()) if faults else pa.nulls(len(lines), pa.string())
        return pa.table({**columns, LINE: pa.array(lines, pa.int64()), FAULT: marks})

    def good_blocks(self) -> Iterator[pa.Table]:
        return map(self.require_good, self.blocks())

    def require_good(self, block: pa.Table) -> pa.Table:
        if rejects := self.rejects_in(block):
            raise InputError(str(rejects[0]))
        return block.drop_columns(FAULT)

    def rejects_in(self, block: pa.Table) -> list[Reject]:
        bad = block.select([LINE, FAULT]).drop_null().to_pydict()
        return list(map(self.reject, bad[LINE], bad[FAULT]))

    def reject(self, line: int, reason: str) -> Reject:
        return Reject(str(self.path), line, reason, self.where(line))

    @property
    def files(self) -> list[Path]:
        return [self.path]

    @property
    def table_inputs(self) -> dict[str, str]:
        """The `inputs` other than the array, which is always the first."""
        return dict(list(self.inputs.items())[bool(self.array_shape) :])

    @property
    def row_shape(self) -> str:
        if self.array_shape:
            beside = f" with {len(self.table_inputs)} columns" * bool(self.table_inputs)
            return f"an {self.array_type} of {'×'.join(map(str, self.array_shape))}{beside}"
        return f"a table row of {len(self.inputs)} columns"

    def where(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"


def gather_notes(sources: Sequence[Source]) -> None:
    """Gives the first source the notes of all, each once."""
    sources[0].notes = list(dict.fromkeys(note for source in sources for note in source.notes))


def count_notes(counted: Iterable[tuple[Source, Mapping[str, int]]]) -> list[str]:
    """Adds up each source's `counts` into one note for each kind."""
    totals: collections.Counter[str] = collections.Counter()
    first: dict[str, str] = {}
    for source, counts in counted:
        totals.update(counts)
        first = dict.fromkeys(counts, source.path.name) | first
    return [f"{what}: {count:,}, first in {first[what]}." for what, count in totals.items()]


def require_one_shape(sources: Sequence[Source]) -> None:
    main = sources[0]
    for other in sources:
        if (other.row_shape, other.inputs) != (main.row_shape, main.inputs):
            raise InputError(
                f"A row of {other.path} is {other.row_shape}, and one of {main.path} is "
                f"{main.row_shape}. Give them the same shape."
            )


def list_column(columns: Sequence[pa.Array]) -> pa.Array:
    """Joins columns of text into one that holds a list for each row."""
    order = np.arange(len(columns) * len(columns[0])).reshape(len(columns), -1).T.ravel()
    return pa.FixedSizeListArray.from_arrays(pa.concat_arrays(columns).take(order), len(columns))


@functools.lru_cache(2**15)
def canonical(column: str) -> str:
    """Normalises a column's name, so that letter case and spacing don't matter."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", column).strip().casefold())


def input_names(columns: Sequence[str], used: Iterable[str] = ()) -> dict[str, str]:
    """Maps each column to a unique name that TensorFlow accepts unchanged in a signature."""
    names: dict[str, str] = {}
    taken = {*_RESERVED, *used}
    for column in columns:
        plain = unicodedata.normalize("NFKD", column).encode("ascii", "ignore").decode().lower()
        name = re.sub(r"[^a-z0-9]+", "_", plain).strip("_")
        name = name if name[:1].isalpha() else f"column_{name or len(names) + 1}"
        while name in taken:
            name += "_"
        taken.add(name)
        names[column] = name
    return names


def array_column(rows: np.ndarray) -> pa.Array:
    """Packs each row into bytes: floats as float32, and whole numbers as uint8."""
    rows = np.ascontiguousarray(rows, np.float32 if rows.dtype.kind == "f" else np.uint8)
    kind = pa.binary(math.prod(rows.shape[1:]) * rows.itemsize)
    return pa.FixedSizeBinaryArray.from_buffers(kind, len(rows), [None, pa.py_buffer(rows.ravel())])


def arrays_of(column: pa.ChunkedArray, shape: Sequence[int]) -> np.ndarray:
    """Reverses `array_column`, for rows of this `shape`."""
    size, width = math.prod(shape), column.type.byte_width
    dtype = np.uint8 if width == size else np.float32
    if not len(column):
        return np.zeros([0, *shape], dtype)
    array = column.combine_chunks()
    values = np.frombuffer(array.buffers()[1], dtype, len(array) * size, array.offset * width)
    return values.reshape(len(array), *shape)
