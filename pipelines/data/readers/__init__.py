"""Readers of users' files. `partition` and `predict` both go through `open_sources`."""

import dataclasses
import re
import urllib.parse
from os import PathLike
from pathlib import Path

from keras_models.base.errors import InputError
from pipelines.data import storage
from pipelines.data.readers import federated, masks, pictures, statistical, tfrecord
from pipelines.data.readers.cells import text_of
from pipelines.data.readers.files import open_plain
from pipelines.data.readers.grid import DelimitedSource
from pipelines.data.readers.npz import open_npz
from pipelines.data.readers.parquet import ParquetSource
from pipelines.data.readers.records import ArffSource, JsonLinesSource, starts_arff
from pipelines.data.readers.source import (
    FILE,
    TEST_SPLIT,
    Request,
    Source,
    canonical,
    require_one_shape,
)
from pipelines.data.readers.table import TableSource
from pipelines.data.readers.tfrecord import TfRecordSource, starts_tfrecord

_DATA_SUFFIX = re.compile(
    r"\.(csv|tsv|tab|xls[xm]?|parquet|pq|jsonl|ndjson|npz|z?sav|dta|sas7bdat|xpt|"
    r"tfrec(ords?)?(-\d+-of-\d+)?)(\.gz)?$",
    re.IGNORECASE,
)
# In a folder these count only if it has no table: beside one, they are mostly metadata or models.
_OTHER_SUFFIX = re.compile(r"\.(arff|json|h5|hdf5|sqlite3?|db)(\.gz)?$", re.IGNORECASE)
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive. Unpack it, or save a spreadsheet as .xlsx",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as .xlsx without a password",
    b"\x93NUMPY": "a single NumPy array. Save it with numpy.savez(path, x=..., y=...)",
    b"BZh91AY": "packed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with Zstandard. Unpack it, or use gzip",
}


def open_sources(input: str | PathLike[str], request: Request) -> list[Source]:
    """Opens a file, a folder, a glob or `tfds:NAME`. The sources of a test split come last."""
    if str(input).startswith(tfrecord.TFDS_PREFIX):
        return tfrecord.open_tfds(
            tfrecord.prepare_tfds(str(input).removeprefix(tfrecord.TFDS_PREFIX)), request
        )
    path = storage.locate(input).absolute()
    root, files = storage.find_files(path)
    if prepared := tfrecord.tfds_folders(files):
        if len(prepared) > 1:
            raise InputError(f"{path} holds several TFDS datasets. Pass one, as {prepared[-1]}.")
        return tfrecord.open_tfds(prepared[0], request)

    images = [file for file in files if file.suffix.lower() in pictures.SUFFIXES]
    tables = [file for file in files if _DATA_SUFFIX.search(file.name)]
    if len(images) > len(tables):
        chosen, sources = images, masks.open_folder(root, images, request)
    else:
        tables = tables or [file for file in files if _OTHER_SUFFIX.search(file.name)]
        chosen = tables if root == path else files
        if not chosen:
            raise InputError(
                f"{path} holds no images, and no table with a known suffix. Name its files with a "
                f"glob, such as '{path}/*{files[0].suffix}'."
            )
        sources = _open_tables(root, chosen, request)
    if others := sorted(set(files) - set(chosen)):
        note = f"Files of other kinds are left out: {len(others):,}, as {text_of(others[0].name)}."
        sources[0].add_note(note)
    return sources


def _open_tables(root: Path, files: list[Path], request: Request) -> list[Source]:
    """Opens each file as a table with the columns of the first."""
    names = {file: _DATA_SUFFIX.sub("", "/".join(file.parts[len(root.parts) :])) for file in files}
    tests = _test_files(names) if request.labelled else set()
    sources: list[Source] = []
    for file in sorted(files, key=tests.__contains__):
        file_request = dataclasses.replace(request, path_columns=_path_columns(names[file]))
        file_request = file_request.like(sources[0]) if sources else file_request
        is_test = file in tests
        for source in _open_file(file, file_request.for_test_split() if is_test else file_request):
            source.origin = TEST_SPLIT if is_test else source.origin
            if isinstance(source, TableSource):
                source.sample_image_files(file_request)
            sources.append(source)
    require_one_shape(sources)
    if request.labelled and not tests and {"train", "test"} <= set(map(_split_of, names.values())):
        sources[0].add_note(
            "Files with train and test in their names are pooled. For a test split, pass a folder "
            "of just two tables, named train and test."
        )
    first, known = sources[0], set(map(canonical, sources[0].columns))
    for source in sources:
        if extra := [name for name in source.columns if canonical(name) not in known]:
            note = f"{extra[0]!r} is left out, as {source.path.name} has it and {first.path.name}"
            first.add_note(f"{note} does not.")
            break
    return sorted(sources, key=lambda source: source.origin)


def _test_files(names: dict[Path, str]) -> set[Path]:
    """Returns the files of the test split, if each file's name or folder gives its split."""
    other = all(_OTHER_SUFFIX.search(name) for name in names.values())
    if not other and sorted(map(str.lower, names.values())) != ["test", "train"]:
        return set()
    splits = {file: _split_of(name) for file, name in names.items()}
    if set(splits.values()) != {"train", "test"}:
        return set()
    return {file for file, split in splits.items() if split == "test"}


def _split_of(name: str) -> str | None:
    """Finds the split in names such as `fed_emnist_test.h5` and `train/all_data_0.json`."""
    return next((w for w in re.split(r"[\W_]", name.lower()) if w in ("train", "test")), None)


def _path_columns(name: str) -> dict[str, str]:
    """Returns the columns that a path gives: the file's name, and folders such as `site=a`."""
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    cells = {key: urllib.parse.unquote(value) for key, _, value in folders if value}
    return {key: text_of(value) for key, value in {FILE: name, **cells}.items()}


def _open_file(path: Path, request: Request) -> list[Source]:
    """Chooses the reader from the file's first bytes, and else from its name."""
    with open_plain(path) as file:
        start = file.read(4096)
    name = path.name.lower().removesuffix(".gz")
    if not start:
        raise InputError(f"{path} is empty. Pass a file with a header line and rows.")
    if name.endswith(".npz"):
        return open_npz(path, request)
    if starts_tfrecord(start):
        return [TfRecordSource(path, request)]
    if start.startswith(b"PAR1\x15") or name.endswith(".parquet"):
        return [ParquetSource(path, request)]
    if start.startswith(b"PK\x03\x04") and not name.endswith((".zip", ".ods")):
        from pipelines.data.readers.excel import ExcelSource  # openpyxl is slow to import

        return [ExcelSource(path, request)]
    if file_format := statistical.format_of(start):
        return [statistical.StatisticalSource(path, request, file_format)]
    if start.startswith(federated.SQLITE_SIGNATURE):
        return federated.open_sqlite(path, request)
    if start.startswith(b"\x89HDF\r\n"):
        return [federated.Hdf5Source(path, request)]
    if name.endswith(".arff") or starts_arff(start):
        return [ArffSource(path, request)]
    if federated.is_leaf(path, start):
        return [federated.LeafSource(path, request)]
    for signature, what in _UNSUPPORTED.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {what}.")
    if name.endswith((".json", ".jsonl", ".ndjson")) or start.lstrip().startswith(b'{"'):
        return [JsonLinesSource(path, request)]
    return [DelimitedSource(path, request)]
