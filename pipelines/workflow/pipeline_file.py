"""A pipeline's TOML file: a table of options for each stage, with paths relative to the file."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from keras_models.options import InputError, choose, deal_options
from pipelines.data.options import PartitionOptions
from pipelines.reports.scores import METRICS
from pipelines.training.options import FREE_ON_RESUME, RuntimeOptions
from pipelines.training.registry import METHODS
from pipelines.workflow.config import as_options, read_toml
from tfx_artifacts import folders
from tfx_artifacts.blessing import Thresholds

STAGES = ("partition", "train", "evaluate", "export", "bless", "push")
_VERSION = 1
_FILES = ("input", "server_data", "public_data", "slim")  # options whose content counts
_NOT_LOCAL = re.compile(r"tfds:|\w[\w+.-]+://")
_NO_EFFECT = FREE_ON_RESUME - {"rounds"}


class PipelineFile:
    """Refuses a mistake in any table at once, but for `[train]`: see `check_training`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_toml(path, '`[train]` and `method = "ddome"`')
        with self.blaming():
            for key in content:
                choose("table or key", key, (*STAGES, "out", "metadata", "version"))
            if content.get("version", _VERSION) != _VERSION:
                raise InputError(f"This fedweave reads version {_VERSION} only. Upgrade fedweave.")
            self.out = path.parent / (_text(content, "out") or f"{path.stem}-out")
            self.metadata = self._path(content, "metadata")
        self.tables: dict[str, dict[str, Any]] = {}
        self._checksums: dict[str, Any] = {}
        for stage in STAGES:
            with self.blaming(stage):
                self.tables[stage] = self._read_table(stage, content.get(stage, {}))
        self.serving = self._path(self.tables["push"], "to")

    @contextlib.contextmanager
    def blaming(self, stage: str | None = None) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}{f', [{stage}]' if stage else ''}: {error}") from None

    def key(self, stage: str, source: str = "") -> str:
        """Changes with all that the stage's output depends on. `source` stands for its input."""
        options = {
            name: self._checksums.get(name, value)
            for name, value in self.tables[stage].items()
            if name not in _NO_EFFECT
        }
        return folders.sha256_of_json([version("fedweave"), source, options])[:12]

    def check_training(self) -> None:
        """Only for when there is work to do, since a method's options need TensorFlow."""
        from pipelines.training.options import TrainOptions
        from pipelines.training.registry import load_method
        from tff_algos.options import LocalOptions

        with self.blaming("train"):
            method = load_method(self.tables["train"]["method"])
            options = {**method.defaults, **self.tables["train"]}
            deal_options(options, TrainOptions, LocalOptions, method.options_class)

    def _read_table(self, stage: str, content: Any) -> dict[str, Any]:
        if not isinstance(content, dict):
            raise InputError(f"It must be one table. Write [{stage}] on a line above its options.")
        table = as_options(content)
        _check(stage, table)
        for name in table.keys() & _FILES:
            if not _NOT_LOCAL.match(_text(table, name)):
                table[name] = str(self._path(table, name))
                self._checksums[name] = _checksums(Path(table[name]))
        return table

    def _path(self, table: dict[str, Any], name: str) -> Path | None:
        return self.path.parent / Path(_text(table, name)).expanduser() if name in table else None


def _check(stage: str, table: dict[str, Any]) -> None:
    def without(*names: str) -> dict[str, Any]:
        return {name: value for name, value in table.items() if name not in names}

    try:
        folders.sha256_of_json(table)
    except TypeError:
        raise InputError("No option takes a date or a time. Put it in quotes.") from None
    if stage == "partition":
        deal_options(without("input", "beam_options"), PartitionOptions)
        if "input" not in table:
            raise InputError('Name the data to read, as in input = "patients.csv".')
        beam = table.get("beam_options", [])
        if not isinstance(beam, list) or not all(isinstance(word, str) for word in beam):
            raise InputError('beam_options must be a list, such as ["--direct_num_workers=2"].')
    elif stage == "train":
        if "method" not in table:
            raise InputError(f'Choose a method, as in method = "ddome": {", ".join(METHODS)}.')
        choose("method", table["method"], METHODS)
    elif stage == "evaluate":
        deal_options(table, RuntimeOptions)
    elif stage == "bless":
        deal_options(without("metric", "against"), Thresholds)
        choose("metric", table.get("metric", METRICS[0]), METRICS)
        if not isinstance(table.get("against", True), bool):
            raise InputError("against must be true or false. The folder is [push]'s `to`.")
    else:
        for name in table:
            choose("option", name, ("to",) if stage == "push" else ("prototype", "client", "slim"))
            _text(table, name)


def _text(table: dict[str, Any], name: str) -> str:
    value = table.get(name, "")
    if name in table and not (isinstance(value, str) and value and "\0" not in value):
        raise InputError(f"{name} must be text in quotes, not {value!r}.")
    return value


def _checksums(path: Path) -> list[tuple[str, str]]:
    """Of a file, a folder or a glob. Names count too, as they may be labels or clients."""
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = sorted(file for one in matches for file in (one, *one.rglob("*")) if file.is_file())
    if not files:
        raise InputError(f"{path} does not exist, or is empty. Paths start at the file's folder.")
    root = os.path.commonpath([file.parent for file in files])
    return [(str(file.relative_to(root)), folders.sha256_of(file)) for file in files]
