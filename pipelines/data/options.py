"""The options of the commands that read a user's file, and the limits on that file."""

import dataclasses
import io
import itertools
import math
import os
import re
from os import PathLike
from typing import Any, Literal

from keras_models.base.errors import InputError
from keras_models.base.options import Options, option, parse_options
from keras_models.tasks.registry import TASKS, register_live, task_class

# docs/inputs.md lists these limits.
MAX_COLUMNS = 10_000
MAX_CELL_CHARACTERS = 131_072
MAX_LINE_CHARACTERS = 2**22
MAX_RECORD_BYTES = 2**26  # of a TFRecord, which may hold an encoded image
MAX_CLASSES = 2000
MAX_TARGET_VALUES = 2**28  # rows × targets, of regression and multi-label tasks
MAX_LABEL_COUNTS = 50_000_000  # clients × classes
MAX_PIXELS = 2**27  # of an image file
MAX_IMAGE_VALUES = 2**24  # of an image or another array, as it is stored
MAX_MASK_CLASSES = 100
MAX_EXPANSION, FREE_EXPANSION_BYTES = 500, 2**28

Decimal = Literal["point", "comma"]
DateOrder = Literal["day_first", "month_first"]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A parsed `--scheme`, which says how labels are spread over generated clients."""

    kind: str
    parameter: float = 0

    @classmethod
    def parse(cls, text: str) -> "Scheme":
        kind, colon, parameter = text.strip().lower().partition(":")
        try:
            if kind == "iid" and not colon:
                return cls(kind)
            if kind in ("labels", "shards") and int(parameter) >= 1:
                return cls(kind, int(parameter))
            if kind in ("dirichlet", "quantity") and 0 < float(parameter) < math.inf:
                return cls(kind, float(parameter))
        except ValueError:
            pass
        raise InputError(
            f"Unknown scheme {text!r}. Use iid, labels:N or shards:N with N a client (labels:4), "
            "or dirichlet:A or quantity:A with A above 0 (dirichlet:0.3)."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    """How a user's file is read, by every command that reads one."""

    no_header: bool = option(False, "The table has no header. Its columns are named 1, 2, 3...")
    encoding: str | None = option(
        None, "Encoding of text files, such as cp1251. By default it is detected."
    )
    split: str | None = option(None, "The split of a TFF SQLite file to read. By default train.")
    sheet: str | None = option(
        None, "The sheet of an Excel workbook to read. By default the first that has the table."
    )
    decimal: Decimal | None = option(None, "The decimal mark, for numbers such as 1,500.")
    date_order: DateOrder | None = option(
        None, "The order of day and month, for dates such as 01/02/2024."
    )
    missing_values: tuple[str, ...] = option(
        (),
        "Codes that stand for a missing value, as in --missing_values=-999,ND. COL=0 is a code "
        "in one column, and COL= says that a column has none.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"Unknown --encoding {self.encoding!r}. Give one such as utf-8, cp1251 or gbk."
            ) from None

    @property
    def styles(self) -> dict[str, str | None]:
        return {"number": self.decimal, "date": self.date_order}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelledFileOptions(FileOptions):
    rename_labels: tuple[str, ...] = option((), "Labels to rename or merge, as old=new,old=new.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartitionOptions(LabelledFileOptions):
    label: str | None = option(
        None,
        "The column to predict, by default label, target, class or y. Name several as a,b,c or "
        "as 'tag_*'.",
    )
    task: str | None = option(
        None, f"What to predict: {', '.join(TASKS)}. By default the label's values decide."
    )
    text: tuple[str, ...] = option((), "The column of text to learn from, or several with commas.")
    image: str | None = option(None, "A table's column of images, or of paths from its folder.")
    columns: tuple[str, ...] = option(
        (),
        "The columns to read beside text or images: a,b,c or '*'. By default all beside --text or "
        "--image, except ids, and none beside other images.",
    )
    client_column: str | None = option(
        None, "The column that names each row's client, or `file` for a client a file."
    )
    group_column: str | None = option(
        None,
        "The column that names each row's person, `file` for a person a file, or `row` for a "
        "person a row. By default a column that clearly names people.",
    )
    client_map: str | None = option(None, "A table that gives each example's client.")
    scheme: str | None = option(
        None,
        "How to generate clients: labels:N, shards:N, dirichlet:A, quantity:A or iid. "
        "By default dirichlet:0.5.",
    )
    min_examples: int | None = option(
        None, "Fewest examples that a generated client gets, not counting its test share.", least=1
    )
    clients: int | None = option(
        None, "Number of training clients to generate, anchors included.", least=1
    )
    anchors: int | None = option(
        None, "Number of anchors: training clients that are each tied to one expert.", least=0
    )
    domains: int | None = option(
        None,
        "Number of ways in which clients see images: the four quarter turns, then those inverted.",
        least=1,
        below=9,
    )
    unseen_clients: int | None = option(
        None, "Number of clients held out for the final score.", least=0
    )
    unseen_ids: tuple[str, ...] = option(
        (), "Names of the clients to hold out for the final score: a,b."
    )
    validation_clients: int | None = option(
        None, "Number of clients held out for validation.", least=0
    )
    data_shares: str | None = option(
        None,
        "Splits generated clients into tiers that get these shares of the data, such as 1:3:6.",
    )
    client_shares: str | None = option(
        None, "Relative numbers of clients in those tiers, such as 25:5:1. By default equal."
    )
    test_share: float = option(
        0.2,
        "Fraction of each training client's rows that is kept for testing.",
        least=0.01,
        below=1,
    )
    validation_share: float | None = option(
        None,
        "Fraction of each training client's other rows that is kept for validation. By default "
        "0.1, or none if whole clients are held out for validation.",
        least=0.01,
        below=1,
    )
    time_column: str | None = option(
        None, "Column of times. Each client is then tested on its latest rows."
    )
    horizon: int | None = option(
        None,
        "For --task forecast, how many steps ahead to predict.",
        least=1,
        below=MAX_CLASSES + 1,
    )
    history: int | None = option(
        None,
        "How many past steps a forecast reads. By default up to seven seasons.",
        least=1,
        below=MAX_COLUMNS + 1,
    )
    season: int | None = option(
        None,
        "The steps after which a series repeats, such as 24 hours. By default the times decide.",
        least=1,
        below=MAX_COLUMNS + 1,
    )
    server_data: str | None = option(None, "A second file, with the server's own rows.")
    server_share: float | None = option(
        None,
        "Fraction of the rows that the server gets. By default 0.1, up to 5,000 rows.",
        least=0,
        below=1,
    )
    drop: tuple[str, ...] = option((), "Columns to leave out, with commas between.")
    categorical: tuple[str, ...] = option((), "Columns to read as categories, not numbers.")
    numeric: tuple[str, ...] = option(
        (),
        "Columns to read as numbers. In an .npz, x is then an array, even if it could be images.",
    )
    dates: tuple[str, ...] = option((), "Columns to read as dates.")
    may_differ: tuple[str, ...] = option(
        (), "Columns that really differ between clients, although it looks like a change of unit."
    )
    image_size: str | None = option(
        None, "Size to give image files, as HEIGHTxWIDTH. Add x1 for grey or x3 for colour."
    )
    bit_depth: int | None = option(
        None,
        "How many bits 16-bit images really use. By default the brightest pixel decides.",
        least=8,
        below=17,
    )
    max_rejects: float = option(
        0.0,
        "How many bad rows may be set aside in rejects.csv. Below 1, it is a fraction.",
        least=0,
    )
    seed: int = option(0, "Seed for every random choice.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if Scheme.parse(self.scheme or "iid").kind == "shards" and self.data_shares:
            raise InputError("Shards are all of one size. Leave out --data_shares.")
        image_size(self.image_size)
        task = task_class(self.task)
        if task.reads_windows and (self.label or len(self.text) != 1):
            raise InputError(f"--task {self.task} needs one column in --text, and no --label.")
        if task.reads_windows and self.named_columns:
            raise InputError(f"--task {self.task} reads only text, not {self.named_columns[0]!r}.")
        if self.rename_labels and not task.has_classes:
            raise InputError(f"--rename_labels is for classes, not --task {self.task}.")
        self._check_series(task.reads_series)
        for first, second in _EXCLUSIVE:
            if getattr(self, first) not in (None, ()) and getattr(self, second) not in (None, ()):
                raise InputError(f"--{first} and --{second} don't go together. Pass only one.")
        if len(ratios(self.client_shares)) not in (0, len(ratios(self.data_shares))):
            raise InputError("--client_shares needs --data_shares, with as many parts.")

    def _check_series(self, reads_series: bool) -> None:
        if reads_series and not (self.label and self.time_column and self.horizon):
            raise InputError(f"--task {self.task} needs --label, --time_column and --horizon.")
        for flag in _NOT_FOR_SERIES if reads_series else ("horizon", "history", "season"):
            if getattr(self, flag) and reads_series:
                raise InputError(
                    f"--{flag} is not for --task {self.task}, which cuts windows from the series "
                    "of one table, inside each client of --client_column. Leave it out."
                )
            if getattr(self, flag):
                raise InputError(f"--{flag} is for --task forecast. Add that, or leave it out.")

    @property
    def named_columns(self) -> tuple[str, ...]:
        """The columns asked for beside text or images. Giving a column a type also asks for it."""
        return (*self.columns, *self.categorical, *self.numeric, *self.dates)

    @property
    def generates_clients(self) -> bool:
        return any(getattr(self, name) for name in _GENERATING)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictOptions(FileOptions):
    client_column: str | None = option(
        None, "The column that names each row's client. Without it, all rows are one client's."
    )
    keep: tuple[str, ...] = option((), "Columns to copy into the predictions, such as an id.")
    each_row: bool = option(False, "Predict each row alone, as serving_default does.")
    probabilities: bool = option(False, "Add a column probability_NAME for each class or label.")
    explain: bool = option(
        False, "Add a baseline and each column's contribution_COLUMN, which add up to the answer."
    )
    explain_for: str | None = option(
        None, "With --explain, the class, label or target whose number is explained."
    )
    explain_orders: int | None = option(
        None,
        "With --explain, how many orders of over 10 columns are sampled. By default 32.",
        least=2,
        below=4097,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("explain_for", "explain_orders"):
            if getattr(self, name) is not None and not self.explain:
                raise InputError(f"--{name} applies only to --explain. Add that, or leave it out.")


def partition_options(options: dict[str, Any]) -> PartitionOptions:
    """Parses the options of a Python call, which may also give paths, lists and a task's class."""
    plain = {n: os.fspath(v) if isinstance(v, PathLike) else v for n, v in options.items()}
    if isinstance(plain.get("label"), list | tuple):
        plain["label"] = ",".join(map(str, plain["label"]))
    if callable(plain.get("task")):
        plain["task"] = task_class(register_live(plain["task"])).kind
    return parse_options(plain, PartitionOptions)[0]


def image_size(text: str | None) -> tuple[int, ...]:
    """Parses `--image_size` into height, width and, if they are given, channels."""
    if not text:
        return ()
    match = re.fullmatch(r"([1-9]\d{0,7})(?:[x×,]([1-9]\d{0,7})(?:[x×,]([13]))?)?", text.lower())
    size = tuple(int(n) for n in (match[1], match[2] or match[1], match[3]) if n) if match else ()
    if not size or math.prod((*size, 3)[:3]) > MAX_IMAGE_VALUES:
        raise InputError(
            f"Can't use --image_size {text}. Give one like 64, 48x64 or 48x64x1, within the limit "
            "of 2^24 values an image."
        )
    return size


def ratios(text: str | None) -> list[float]:
    """Parses shares such as `1:3:6`."""
    try:
        parts = [float(part) for part in text.replace(",", ":").split(":")] if text else []
    except ValueError:
        parts = [0]
    if not all(0 < part < math.inf for part in parts):
        raise InputError(f"Can't read the shares {text!r}. Give numbers above 0, such as 1:3:6.")
    return parts


_GENERATING = ("data_shares", "scheme", "clients", "min_examples")
_NOT_FOR_SERIES = (*_GENERATING, "client_map", "server_data", "text", "image")
_EXCLUSIVE = [
    *itertools.product(("client_column", "client_map"), _GENERATING),
    ("text", "image"),
    ("client_column", "client_map"),
    ("unseen_clients", "unseen_ids"),
    ("server_data", "server_share"),
]
