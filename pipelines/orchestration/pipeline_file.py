"""A pipeline's TOML file: a table of options for each stage, with paths relative to the file."""

import contextlib
import re
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import parse_options
from keras_models.tasks.metrics import METRICS
from pipelines.data import storage
from pipelines.data.options import PartitionOptions
from pipelines.options.registry import METHODS, import_string
from pipelines.options.toml_file import as_options, read_toml
from pipelines.options.training import NO_EFFECT, EvaluateOptions
from tfx_artifacts.release.blessing import Thresholds
from tfx_artifacts.store import folders

STAGES = ("partition", "train", "evaluate", "export", "bless", "push")
_VERSION = 1
# Options that name files, whose content counts.
_FILES = ("input", "server_data", "client_map", "public_data", "init", "slim")
_MODELS = ("model", "encoder", "common_expert", "prototypes", "architectures")
# A Keras file or a folder of weights, in a model's name or a list of them.
_MODEL_PATH = re.compile(
    r"[^=,\s][^=,]*\.(?:keras|h5|hdf5)\b|(?<![^=,\s])[^=,:+\s]*/[^=,:+]*", re.IGNORECASE
)
_NOT_LOCAL = re.compile(r"tfds:|\w[\w+.-]+://")


class PipelineFile:
    """Reads and checks every table at once, except `[train]`: see `check_training`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_toml(path, '`[train]` and `method = "ddome"`')
        with self.blaming():
            for key in content:
                check_choice("table or key", key, (*STAGES, "out", "metadata", "version"))
            if content.get("version", _VERSION) != _VERSION:
                raise InputError(f"This fedweave reads version {_VERSION} only. Upgrade fedweave.")
            self.out = self._path(content, "out") or path.with_name(f"{path.stem}-out")
            self.metadata = self._path(content, "metadata")
        self.tables: dict[str, dict[str, Any]] = {}
        self._contents: dict[str, dict[str, Any]] = {}  # the tables, with checksums for paths
        for stage in STAGES:
            with self.blaming(stage):
                table = _checked(stage, content.get(stage, {}))
                self.tables[stage] = _with_paths(table, lambda path: str(self._file(path)))
                self._contents[stage] = _with_paths(table, self._checksum)
        self.serving = self._path(self.tables["push"], "to")

    @contextlib.contextmanager
    def blaming(self, stage: str | None = None) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}{f', [{stage}]' if stage else ''}: {error}") from None

    def key(self, stage: str, source: str = "") -> str:
        """Returns a hash of all that a stage's output depends on. `source` identifies its input."""
        options = _without(self._contents[stage], *NO_EFFECT)
        return folders.sha256_of_json([version("fedweave"), source, options])[:12]

    def check_training(self) -> None:
        """Checks `[train]`. It imports TensorFlow, so call it only when there is work to do."""
        from pipelines.training.config import parse_training_options

        with self.blaming("train"):
            parse_training_options(self.tables["train"])

    def _file(self, path: str) -> Path:
        return self.path.parent.resolve() / Path(path).expanduser()

    def _checksum(self, text: str) -> str:
        """Hashes a file, a folder or a glob. Names count too, as they may be labels or clients."""
        path = self._file(text)
        root, files = storage.find_files(path)
        return folders.sha256_of_json(
            {str(file.relative_to(root)): folders.sha256_of(file) for file in files}
        )

    def _path(self, table: dict[str, Any], name: str) -> Path | None:
        return self.path.parent / Path(_text(table, name)).expanduser() if name in table else None


def _with_paths(table: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(name: str, value: Any) -> Any:
        if name in _FILES:
            return value if _NOT_LOCAL.match(_text(table, name)) else change(value)
        if isinstance(value, list):
            return [changed(name, item) for item in value]
        is_model = isinstance(value, str) and name in _MODELS
        return _MODEL_PATH.sub(lambda found: change(found[0]), value) if is_model else value

    return {name: changed(name, value) for name, value in table.items()}


def _checked(stage: str, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise InputError(f"It must be one table. Write [{stage}] on a line above its options.")
    table = as_options(content)
    try:
        folders.sha256_of_json(table)
    except TypeError:
        raise InputError("No option takes a date or a time. Put it in quotes.") from None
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
        try:  # the task is not known before the data is read, and that work may be long
            thresholds.check_for(metric)
        except InputError as error:
            raise InputError(f'{error} For an error, name it, as in metric = "rmse".') from None
        if not isinstance(table.get("against", True), bool):
            raise InputError("against must be true or false. The folder is [push]'s `to`.")
    else:
        for name in table:
            check_choice(
                "option", name, ("to",) if stage == "push" else ("prototype", "client", "slim")
            )
            _text(table, name)
    return table


def _without(table: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}


def _text(table: dict[str, Any], name: str) -> str:
    value = table.get(name, "")
    if name in table and not (isinstance(value, str) and value and "\0" not in value):
        raise InputError(f"{name} must be text in quotes, not {value!r}.")
    return value
