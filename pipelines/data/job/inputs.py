"""Opens everything that one partition reads, and checks it against the options."""

import dataclasses
from os import PathLike
from pathlib import Path

from keras_models.base.errors import InputError, check_choice
from pipelines.data import storage
from pipelines.data.options import PartitionOptions, image_size
from pipelines.data.readers import open_sources, tfds
from pipelines.data.readers.client_map import ClientMap
from pipelines.data.readers.source import (
    Request,
    Source,
    canonical,
    gather_notes,
    input_names,
    require_one_shape,
)
from pipelines.data.schema.columns import CATEGORY, TEXT
from pipelines.data.splitting.plan import MAIN, SERVER_FILE, TEST_SPLIT

_KIND_OPTIONS = {"categorical": CATEGORY, "numeric": "number", "dates": "date", "text": TEXT}


@dataclasses.dataclass(frozen=True)
class Inputs:
    name: str
    sources: list[Source]
    origins: list[int]  # MAIN, TEST_SPLIT or SERVER_FILE, for each source
    client_map: ClientMap | None
    kinds: dict[str, str]  # that the user or the file gave, by input name
    source: dict[str, str] | None  # absolute paths by option, or None for temporary files
    site: str | None = None  # the real site that holds the input. By default it is the one client

    @property
    def main(self) -> Source:
        return self.sources[0]

    @property
    def files(self) -> list[list[Path]]:
        """Three lists: the files of the input, of the server's data and of the client map."""

        def of(*origins: int) -> list[Source]:
            return [s for s, own in zip(self.sources, self.origins, strict=True) if own in origins]

        own = of(MAIN, TEST_SPLIT) if self.source else []
        groups = own, of(SERVER_FILE), getattr(self.client_map, "sources", [])
        return [
            list(dict.fromkeys(f for source in group for f in source.files)) for group in groups
        ]


def open_inputs(input: str | PathLike[str], options: PartitionOptions) -> Inputs:
    client_map = None
    if options.client_map:
        client_map = ClientMap.open(options.client_map, options.encoding)
    request = request_for(options, key=client_map.key if client_map else None)
    sources = open_sources(input, request)
    main, origins = sources[0], [TEST_SPLIT if source.is_test else MAIN for source in sources]
    if options.server_data:
        asked = dataclasses.replace(request.like(main), client_optional=True, time=None, key=None)
        own = [source for source in open_sources(options.server_data, asked) if not source.is_test]
        sources, origins = [*sources, *own], [*origins, *[SERVER_FILE] * len(own)]
    require_one_shape(sources)
    gather_notes([*sources, *getattr(client_map, "sources", ())])
    named = {
        "input": str(input),
        "server_data": options.server_data,
        "client_map": options.client_map,
    }
    source = {name: _absolute(text) for name, text in named.items() if text}
    inputs = Inputs(str(input), sources, origins, client_map, _given_kinds(main, options), source)
    _check(inputs, options)
    return inputs


def request_for(options: PartitionOptions, key: str | None = None) -> Request:
    return Request(
        label=options.label,
        task=options.task,
        client=options.client_column,
        inputs=input_names([*dict.fromkeys(options.text)]) or None,
        image=options.image,
        beside=options.columns_beside,
        drop=options.drop,
        time=options.time_column,
        key=key,
        options=options,
        image_size=image_size(options.image_size),
        bit_depth=options.bit_depth,
    )


def _absolute(text: str) -> str:
    return text if text.startswith(tfds.PREFIX) else str(storage.locate(text).absolute())


def _given_kinds(source: Source, options: PartitionOptions) -> dict[str, str]:
    known = {canonical(column): name for column, name in source.table_inputs.items()}
    kinds: dict[str, str] = {}
    for flag, kind in _KIND_OPTIONS.items():
        for column in getattr(options, flag):
            if not known:
                raise InputError(f"--{flag} is for tables, not images. Leave it out.")
            if canonical(column) not in known:
                check_choice(f"column in --{flag}:", column, source.table_inputs)
            if kinds.setdefault(known[canonical(column)], kind) != kind:
                raise InputError(f"The column {column!r} is given two types. Choose one.")
    return dict.fromkeys(source.categorical, CATEGORY) | kinds


def _check(inputs: Inputs, options: PartitionOptions) -> None:
    main, (own, server, _) = inputs.main, inputs.files
    if server and {file.resolve() for file in own} & {file.resolve() for file in server}:
        raise InputError("--server_data is the input itself, or part of it. Use --server_share.")
    roles = (main.label, *main.label_columns, options.client_column, *options.drop)
    taken = set(map(canonical, filter(None, roles)))
    for flag in ("text", "columns"):
        if both := [own for own in getattr(options, flag) if canonical(own) in taken]:
            raise InputError(
                f"{both[0]!r} can't be --{flag}, and also the label, the client or dropped."
            )
    shape, asked = main.image_shape or (), image_size(options.image_size)
    what = f"a row of {inputs.name} is {main.row_shape}"
    if (options.columns or options.image) and not main.columns:
        raise InputError(f"--columns and --image are for tables, and {what}. Leave them out.")
    if options.columns and not (shape or options.text):
        raise InputError(
            "--columns adds columns to --text or to images, and there are neither. Every column "
            "of a table is read unless --drop names it."
        )
    if options.domains and (not shape or shape[0] != shape[1]):
        raise InputError(f"--domains turns square images, and {what}. Leave it out.")
    if shape[: len(asked)] != asked:
        raise InputError(f"--image_size resizes encoded images, and {what}. Leave it out.")
