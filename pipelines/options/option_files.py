"""Reads options from TOML files, and hashes the files that options name.

The hashes ensure that a dataset or a run is reused only if its inputs are unchanged.
"""

import re
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import PathFinder
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError, check_choice
from pipelines.data import storage
from tfx_artifacts.store import folders

FILE_OPTIONS = ("input", "server_data", "client_map", "public_data", "init", "slim")
MODEL_OPTIONS = (
    *("model", "encoder", "common_expert"),
    *("prototypes", "architectures", "expert_models"),
)
# A Keras file or a folder of weights, in a model's name or a list of them.
_MODEL_PATH = re.compile(
    r"[^=,\s][^=,]*\.(?:keras|h5|hdf5)\b|(?<![^=,\s])[^=,:+\s]*/[^=,:+]*", re.IGNORECASE
)
_MODULE = re.compile(r"(?<![^=,\s])([^\W\d][\w.]*):[^\W\d]")  # of MODULE:FUNCTION
_NOT_LOCAL = re.compile(r"tfds:|\w[\w+.-]+://")


def read_config(path: str | None) -> dict[str, Any]:
    return as_options(read_toml(Path(path), "`rounds = 50`")) if path else {}


def read_toml(path: Path, example: str) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(
            f"Can't read {path}: {reason}. It should be UTF-8 text with lines like {example}."
        ) from None


def as_options(table: dict[str, Any]) -> dict[str, Any]:
    """Returns a TOML table in the form that flags would give."""
    options = {name.replace("-", "_"): value for name, value in table.items()}
    if isinstance(options.get("prototypes"), list):
        options["prototypes"] = [_prototype_text(entry) for entry in options["prototypes"]]
    return options


def _prototype_text(table: Any) -> Any:
    """Converts a `[[prototypes]]` table to the text that the flag takes."""
    if not isinstance(table, dict):
        return table
    for key in table:
        check_choice("key of [[prototypes]]:", key, ("name", "model", "share", "participation"))
    text = f"{table.get('name', '')}={table.get('model', '')}:{table.get('share', 1)}"
    return f"{text}:{table['participation']}" if "participation" in table else text


def with_paths(options: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Returns a copy of `options` in which each local path is replaced by `change(path)`."""

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [changed(name, item) for item in value]
        if name in FILE_OPTIONS and value and isinstance(value, str | PathLike):
            return value if _NOT_LOCAL.match(fspath(value)) else change(fspath(value))
        if name in MODEL_OPTIONS and isinstance(value, str):
            return _MODEL_PATH.sub(lambda match: change(match[0]), value)
        return value

    return {name: changed(name, value) for name, value in options.items()}


def checksum(path: Path) -> str:
    """Hashes a file, a folder or a glob. Names count too, as they may be labels or clients."""
    root, files = storage.find_files(path)
    if folders.kind_of(path) == "run":  # a report or a new summary changes none of its weights
        files = [file for file in files if file.suffix == ".npz" and file.stem != "sample"]
    return folders.sha256_of_json(
        {str(file.relative_to(root)): folders.sha256_of(file) for file in files}
    )


def checksums(options: Mapping[str, Any]) -> list[str]:
    """Hashes every file that `options` name, and the source file of every MODULE:FUNCTION.

    A missing file is left out, since the command that reads it has the better message.
    """
    return [
        checksum(path) for path in (*source_files(options), *paths_in(options)) if path.exists()
    ]


def paths_in(options: Mapping[str, Any]) -> list[Path]:
    """Lists the local files and folders that `options` name."""
    paths = []

    def collect(path: str) -> str:
        paths.append(Path(path).expanduser())
        return path

    with_paths(options, collect)
    return paths


def source_files(options: Mapping[str, Any]) -> Iterator[Path]:
    """Finds the module of each MODULE:FUNCTION without importing it, which would run its code."""
    for name in (*MODEL_OPTIONS, "method", "loss", "metric_function"):
        value = options.get(name) or ""
        for module in _MODULE.findall(value if isinstance(value, str) else ",".join(value)):
            search_path = [*sys.path, str(Path.cwd())]
            for part in module.split("."):
                spec = PathFinder.find_spec(part, search_path)
                search_path = list((spec and spec.submodule_search_locations) or ())
            if spec and spec.origin:
                yield Path(spec.origin)
