"""Reads a pipeline's TOML file: a table of options for each stage, and paths from its folder."""

import contextlib
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import parse_options
from keras_models.tasks.registry import METRICS
from pipelines.data.options import PartitionOptions
from pipelines.options import named_files
from pipelines.options.export import ExportOptions
from pipelines.options.registry import METHODS, import_string
from pipelines.options.toml_file import as_options, read_toml
from pipelines.options.training import NO_EFFECT, EvaluateOptions
from tfx_artifacts.release.blessing import Thresholds
from tfx_artifacts.store import folders

STAGES = ("partition", "train", "evaluate", "export", "bless", "push")
_VERSION = 1


class PipelineFile:
    """Checks every table when it is made, except for the options of `[train]`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_toml(path, '`[train]` and `method = "ddome"`')
        with self.naming_errors():
            for key in content:
                check_choice("table or key", key, (*STAGES, "out", "metadata", "version"))
            if content.get("version", _VERSION) != _VERSION:
                raise InputError(f"This fedweave reads version {_VERSION} only. Upgrade fedweave.")
            self.out = self._path(content, "out") or path.with_name(f"{path.stem}-out")
            self.metadata = self._path(content, "metadata")
        self.tables: dict[str, dict[str, Any]] = {}
        self._contents: dict[str, dict[str, Any]] = {}  # the tables, with paths hashed
        for stage in STAGES:
            with self.naming_errors(stage):
                table = _checked(stage, content.get(stage, {}))
                self.tables[stage] = named_files.with_paths(table, self._absolute)
                self._contents[stage] = named_files.with_paths(
                    table, lambda path: named_files.checksum(Path(self._absolute(path)))
                )
        self.serving = self._path(self.tables["push"], "to")

    @contextlib.contextmanager
    def naming_errors(self, stage: str | None = None) -> Iterator[None]:
        """Puts the file's name and the stage before any `InputError` that the block raises."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}{f', [{stage}]' if stage else ''}: {error}") from None

    def key(self, stage: str, source: str = "") -> str:
        """Returns a hash of all that a stage's output depends on. `source` identifies its input."""
        options = _without(self._contents[stage], *NO_EFFECT)
        code = map(folders.sha256_of, named_files.source_files(self.tables[stage]))
        return folders.sha256_of_json([version("fedweave"), source, options, *code])[:12]

    def check_training(self) -> None:
        """Checks `[train]`. It imports TensorFlow, so call it only when there is work to do."""
        from pipelines.training.config import parse_training_options

        with self.naming_errors("train"):
            parse_training_options(self.tables["train"])

    def _absolute(self, path: str) -> str:
        return str(self.path.parent.resolve() / Path(path).expanduser())

    def _path(self, table: dict[str, Any], name: str) -> Path | None:
        return self.path.parent / Path(_text(table, name)).expanduser() if name in table else None


def _checked(stage: str, content: Any) -> dict[str, Any]:
    """Returns a stage's table of options, after checking what can be checked without data."""
    if not isinstance(content, dict):
        raise InputError(f"It must be one table. Write [{stage}] on a line above its options.")
    table = as_options(content)
    try:
        folders.sha256_of_json(table)
    except TypeError:
        raise InputError("No option takes a date or a time. Put it in quotes.") from None
    for name in named_files.FILE_OPTIONS:
        _text(table, name)
    if stage == "partition":
        parse_options(_without(table, "input", "beam_options"), PartitionOptions)
        if "input" not in table:
            raise InputError('Name the data to read, as in input = "patients.csv".')
        beam = table.get("beam_options", [])
        if not isinstance(beam, list) or not all(isinstance(word, str) for word in beam):
            raise InputError('beam_options must be a list, such as ["--direct_num_workers=2"].')
    elif stage == "train":
        if "method" not in table:
            raise InputError(f'Choose a method, as in method = "ddome": {", ".join(METHODS)}.')
        import_string(_text(table, "method"))
    elif stage == "evaluate":
        parse_options(table, EvaluateOptions)
    elif stage == "bless":
        metric = table.get("metric", "accuracy")
        check_choice("metric", metric, METRICS)
        (thresholds,) = parse_options(_without(table, "metric", "against"), Thresholds)
        try:  # checked now, so that a wrong floor does not wait for training
            thresholds.check_for(metric)
        except InputError as error:
            raise InputError(
                f'{error} If the metric is an error, name it, as in metric = "rmse".'
            ) from None
        if not isinstance(table.get("against", True), bool):
            raise InputError("against must be true or false. The folder is [push]'s `to`.")
    elif stage == "export":
        parse_options(table, ExportOptions)
    else:
        for name in table:
            _text(table, check_choice("option", name, ["to"]))
    return table


def _without(table: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}


def _text(table: dict[str, Any], name: str) -> str:
    value = table.get(name, "")
    if name in table and not (isinstance(value, str) and value and "\0" not in value):
        raise InputError(f"{name} must be text in quotes, not {value!r}.")
    return value
