"""Reads the SQLite files of TFF's `SqlClientData`, without TFF.

The table `examples` has a `split_name`, a `client_id` and a serialized `tf.train.Example`.
"""

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keras_models.base.errors import InputError, check_choice
from pipelines.data import storage
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.compression import open_plain
from pipelines.data.readers.federated import Example, FederatedSource
from pipelines.data.readers.source import Request, Source
from pipelines.data.readers.tfrecord import parse_example

SIGNATURE = b"SQLite format 3\0"


def open_sqlite(path: Path, request: Request) -> list[Source]:
    """Opens a split and, if its name has `train`, the one with `test` instead as its test split."""
    with _connect(path) as database:
        splits = sorted(
            text_of(row[0]) for row in database.execute("SELECT DISTINCT split_name FROM examples")
        )
    if not splits:
        raise InputError(f"{path} has no rows. Pass a file with examples in it.")
    candidates = [name for name in splits if "train" in name] or splits
    if not request.options.split and len(candidates) > 1:
        raise InputError(f"{path} has the splits {', '.join(splits[:30])}. Choose with --split.")
    main = check_choice(f"split of {path}:", request.options.split or candidates[0], splits)
    test = main.replace("train", "test")
    has_test = test != main and test in splits
    if has_test and request.test_split and not request.options.split:
        main, has_test = test, False
    sources: list[Source] = [SqliteSource(path, request, main)]
    if has_test and request.labelled:
        sources.append(SqliteSource(path, request.like(sources[0]).for_test_split(), test))
        sources[1].is_test = True
    if unused := [name for name in splits if name not in (main, test)[: len(sources)]]:
        sources[0].add_note(f"Splits left out: {', '.join(unused[:10])}. --split chooses one.")
    return sources


class SqliteSource(FederatedSource):
    def __init__(self, path: Path, request: Request, split: str) -> None:
        self._split = split
        super().__init__(path, request)

    def where(self, line: int) -> str:
        return f"{self.path}, split {self._split!r}, example {line}"

    def _examples(self) -> Iterator[Example]:
        query = "SELECT client_id, serialized_example_proto FROM examples WHERE split_name = ?"
        with _connect(self.path) as database:
            for client, content in database.execute(query, [self._split]):
                features = parse_example(content) if isinstance(content, bytes) else None
                fields = {
                    name: list(values) or None for name, (_, values) in (features or {}).items()
                }
                yield text_of(client), fields or None


@contextlib.contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.ExitStack() as stack:
        local = path
        with path.open("rb") as file:
            packed = file.read(len(SIGNATURE)) != SIGNATURE
        if packed or isinstance(path, storage.BeamPath):  # SQLite opens only plain, local files
            local = Path(stack.enter_context(tempfile.TemporaryDirectory()), "copy.sqlite")
            with open_plain(path) as file, local.open("wb") as copy:
                shutil.copyfileobj(file, copy)
        try:
            database = sqlite3.connect(
                f"{local.absolute().as_uri()}?mode=ro", uri=True, check_same_thread=False
            )
            stack.callback(database.close)
            # A view would be a program of the file's own, and might never end.
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            if ("examples",) not in tables.fetchall():
                raise sqlite3.Error("it has no table named examples")
            yield database
        except sqlite3.Error as error:
            raise InputError(
                f"{path} is not a whole database of TFF's SqlClientData: {error}. Save any other "
                "table as CSV or Parquet."
            ) from None
