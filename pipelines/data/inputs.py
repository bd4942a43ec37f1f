"""Opens what `partition` reads: the input, the server's data and the client map.

Examples that a program makes are first spooled to Parquet files, so that the readers can take them.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from keras_models.base.errors import InputError, check_choice
from keras_models.tasks.registry import task_class
from pipelines.data import storage
from pipelines.data.options import FileOptions, PartitionOptions, image_size
from pipelines.data.readers import open_sources, pictures, tfrecord
from pipelines.data.readers.cells import as_text, column_of, flattened, text_of
from pipelines.data.readers.source import (
    CLIENT,
    MAIN,
    SERVER_FILE,
    Request,
    Source,
    canonical,
    gather_notes,
    input_names,
    require_one_shape,
)
from pipelines.data.readers.table import is_label
from pipelines.data.schema.columns import CATEGORY, TEXT
from pipelines.data.schema.missing import Declared

_KIND_OPTIONS = {"categorical": CATEGORY, "numeric": "number", "dates": "date", "text": TEXT}
_SPOOL = "examples"


class ClientMap:
    """The table of `--client_map`, which gives each example's client by row number or by key."""

    def __init__(self, path: str, encoding: str | None) -> None:
        request = Request(labelled=False, client="client", options=FileOptions(encoding=encoding))
        self.path, self.sources = path, open_sources(path, request)
        if len(self.sources[0].inputs) != 1 or self.sources[0].array_shape:
            raise InputError(
                f"{path} needs two columns: client, and one that names the examples. That is row, "
                "file for images, or a column of the input."
            )
        ((column, self._key_name),) = self.sources[0].inputs.items()
        self.key = None if canonical(column) == "row" else column  # None stands for row numbers

    def clients_of(self, keys: pa.ChunkedArray, *, complete: bool) -> pa.ChunkedArray:
        """Returns each key's client, or null. `complete` says that no input row was rejected."""
        table = [block for source in self.sources for block in source.good_blocks()]
        named, clients = (
            pa.chunked_array([as_text(block[name].combine_chunks()) for block in table], "string")
            for name in (self._key_name, CLIENT)
        )
        first_clients = clients.take(pc.index_in(named, named))
        for row in np.flatnonzero(pc.not_equal(first_clients, clients).to_numpy())[:1]:
            raise InputError(
                f"{self.path} gives {named[row].as_py()!r} to both {first_clients[row].as_py()!r} "
                f"and {clients[row].as_py()!r}. An example has one client: remove a line."
            )
        unknown = named.filter(pc.invert(pc.is_in(named, keys)))
        if len(unknown) == len(named) or (complete and len(unknown)):
            first = repr(unknown[0].as_py()) if len(unknown) else "nothing"
            raise InputError(
                f"{self.path} names {first}, which is not an example of the input. The input's "
                f"examples have names like {keys[0].as_py()!r}."
            )
        return clients.take(pc.index_in(keys, named))


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The opened sources of one partition."""

    name: str  # how messages refer to the input
    sources: list[Source]
    client_map: ClientMap | None
    kinds: dict[str, str]  # the column types that the user or the file declared, by input name
    source: dict[str, str] | None  # absolute paths by option, or None for temporary files
    site: str | None = None  # the real site that holds the input. By default it is the only client

    @property
    def main(self) -> Source:
        return self.sources[0]

    @property
    def files(self) -> list[list[Path]]:
        """Returns three lists: the files of the input, of the server's data and of the map."""
        groups = (
            [source for source in self.sources if source.origin != SERVER_FILE and self.source],
            [source for source in self.sources if source.origin == SERVER_FILE],
            self.client_map.sources if self.client_map else [],
        )
        return [
            list(dict.fromkeys(file for source in group for file in source.files))
            for group in groups
        ]


def open_inputs(input: str | PathLike[str], options: PartitionOptions) -> Inputs:
    """Opens `input` and the files that `options` name, and checks that they fit the options."""
    client_map = ClientMap(options.client_map, options.encoding) if options.client_map else None
    request = request_for(options, key=client_map.key if client_map else None)
    request = dataclasses.replace(request, seeks_people=not options.group_column)
    sources = open_sources(input, request)
    main = sources[0]
    if options.server_data:
        request = dataclasses.replace(request.like(main), client_optional=True, time=None, key=None)
        request = dataclasses.replace(request, group_optional=True)
        for source in open_sources(options.server_data, request):
            if source.origin == MAIN:
                source.origin = SERVER_FILE
                sources.append(source)
    require_one_shape(sources)
    gather_notes([*sources, *(client_map.sources if client_map else ())])
    named = {"input": input, "server_data": options.server_data, "client_map": options.client_map}
    paths = {name: str(path) for name, path in named.items() if path}
    for name, path in paths.items():
        if not path.startswith(tfrecord.TFDS_PREFIX):
            paths[name] = str(storage.locate(path).absolute())
    inputs = Inputs(str(input), sources, client_map, _declared_kinds(main, options), paths)
    _check_options(inputs, options)
    return inputs


def request_for(options: PartitionOptions, key: str | None = None) -> Request:
    """Returns what the readers need to know of `options`. `key` is the client map's column."""
    reads_all = (options.text or options.image) and not options.columns
    reads_all = reads_all and not task_class(options.task).reads_windows
    return Request(
        label=options.label,
        task=options.task,
        client=options.client_column,
        group=options.group_column,
        inputs=input_names([*dict.fromkeys(options.text)]) or None,
        image=options.image,
        beside=("*",) if reads_all else options.named_columns,
        kinds={
            canonical(c): k for flag, k in _KIND_OPTIONS.items() for c in getattr(options, flag)
        },
        drop=options.drop,
        time=options.time_column,
        key=key,
        options=options,
        image_size=image_size(options.image_size),
        bit_depth=options.bit_depth,
    )


def _declared_kinds(source: Source, options: PartitionOptions) -> dict[str, str]:
    known = {canonical(column): name for column, name in source.table_inputs.items()}
    kinds: dict[str, str] = {}
    for flag, kind in _KIND_OPTIONS.items():
        for column in getattr(options, flag):
            if source.array_type == "array" and canonical(column) == "x":
                continue
            if not known:
                raise InputError(f"--{flag} is for tables, not images. Leave it out.")
            if source.has_group and canonical(column) == canonical(options.group_column or ""):
                raise InputError(
                    f"{column!r} can't be --{flag}: --group_column is never a feature."
                )
            if canonical(column) not in known:
                check_choice(f"column in --{flag}:", column, source.table_inputs)
            if kinds.setdefault(known[canonical(column)], kind) != kind:
                raise InputError(f"The column {column!r} is given two types. Choose one.")
    return dict.fromkeys(source.categorical, CATEGORY) | kinds


def _check_options(inputs: Inputs, options: PartitionOptions) -> None:
    main, (files, server_files, _) = inputs.main, inputs.files
    if server_files and {f.resolve() for f in files} & {f.resolve() for f in server_files}:
        raise InputError("--server_data is the input itself, or part of it. Use --server_share.")
    known = [*main.columns, *main.inputs, *filter(None, [main.label])]
    Declared(options.missing_values).require_columns(known)
    for column in options.may_differ:
        if canonical(column) not in map(canonical, known):
            check_choice("column in --may_differ:", column, known)
    group = options.group_column if main.has_group else None
    roles = (main.label, *main.label_columns, options.client_column, *options.drop)
    taken = set(map(canonical, filter(None, (*roles, group))))
    for flag in ("text", "columns"):
        if both := [name for name in getattr(options, flag) if canonical(name) in taken]:
            raise InputError(
                f"{both[0]!r} can't be --{flag}, and also the label, the client, the group or "
                "dropped."
            )
    shape, asked = main.array_shape or (), image_size(options.image_size)
    what = f"a row of {inputs.name} is {main.row_shape}"
    if (options.image or (options.columns and not main.table_inputs)) and not main.columns:
        raise InputError(f"--columns and --image are for tables, and {what}. Leave them out.")
    if options.columns and not (shape or options.text):
        raise InputError(
            "--columns adds columns to --text or to images, and there are neither. Every column "
            "of a table is read unless --drop names it."
        )
    if task_class(options.task).reads_series and (shape or not main.columns):
        raise InputError(f"--task {options.task} needs a table with a row for each time.")
    if options.domains and main.has_masks:
        raise InputError("--domains would turn images away from their masks. Leave it out.")
    if options.domains and (main.array_type != "image" or not shape or shape[0] != shape[1]):
        raise InputError(f"--domains turns square images, and {what}. Leave it out.")
    if shape[: len(asked)] != asked:
        raise InputError(f"--image_size resizes encoded images, and {what}. Leave it out.")


def plain_cells(example: Mapping[str, Any], label: str | None = None) -> dict[str, Any]:
    """Flattens an example into cells. An image becomes a PNG, and a vector one cell per item."""
    if not isinstance(example, Mapping):
        raise InputError(f"An example is a {type(example).__name__}. Make each a dict of cells.")
    cells, request = _plain("", example), Request(label=label)
    for name, value in cells.items():
        if isinstance(value, list) and len(value) != 1 and is_label(str(name), request):
            cells[name] = json.dumps(list(map(text_of, value)), ensure_ascii=False)
    return flattened(cells)


def write_spool(scratch: Path, number: int, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes rows of `plain_cells` as the Parquet file with this `number`."""

    def column(name: str) -> pa.Array:
        cells = [row.get(name) for row in rows]
        binary = all(isinstance(cell, bytes | None) for cell in cells) and any(cells)
        return pa.array(cells, pa.binary()) if binary else column_of(cells)

    names = dict.fromkeys(name for row in rows for name in row)
    with storage.create(scratch / _SPOOL / f"{number:08}.parquet") as file:
        pq.write_table(pa.table({name: column(name) for name in names}), file)


def open_spool(scratch: Path, options: PartitionOptions) -> Inputs:
    """Opens all the files that `write_spool` wrote."""
    if not (scratch / _SPOOL).exists():
        raise InputError("There are no examples to write. Check the code that makes them.")
    inputs = open_inputs(scratch / _SPOOL, options)
    return dataclasses.replace(inputs, name="The input", source=None)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(key, item) for key, item in value.items()}
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.ndim < 2:
        return value.tolist()
    top = 1 if value.dtype.kind == "f" else 255
    is_image = value.shape[2:] in ((), (1,), (3,), (4,)) and value.dtype.kind in "iuf"
    if not (is_image and value.min() >= 0 and value.max() <= top):
        raise InputError(
            f"{name!r} is {value.dtype} of shape {value.shape}. Give an image as H×W or H×W×C, "
            "from 0 to 255 or as floats from 0 to 1, and anything else as a vector."
        )
    return pictures.encode_png(np.round(np.multiply(value, 255 / top)).astype(np.uint8))
