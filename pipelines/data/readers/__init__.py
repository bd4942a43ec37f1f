"""Readers of users' files. `partition` and `predict` both go through `open_sources`."""

from pathlib import Path

from keras_models.options import InputError
from pipelines.data.readers.delimited import DelimitedSource
from pipelines.data.readers.npz import open_npz
from pipelines.data.readers.source import Request, Source

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip or Excel file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"\x1f\x8b": "gzip-compressed",
    b"PAR1": "a Parquet file",
    b"\x93NUMPY": "a single NumPy array",
}


def open_sources(path: Path, request: Request) -> list[Source]:
    """The file's rows, followed by its test split if it has one."""
    if not path.is_file():
        state = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {state}. Pass a CSV or .npz file.")
    with path.open("rb") as file:
        start = file.read(8)
    if not start:
        raise InputError(f"{path} is empty. Pass a file with a header line and rows, or an .npz.")
    if path.suffix.lower() == ".npz":
        return open_npz(path, request)
    for signature, name in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {name}. Save it as plain CSV or as .npz.")
    return [DelimitedSource(path, request)]
