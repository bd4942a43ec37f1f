"""The `run` command, which runs the stages of a pipeline file that are not up to date.

A dataset and a run are kept under a hash of all that they depend on. So nothing is overwritten, an
interrupted run resumes, and going back to earlier options costs nothing.
"""

import contextlib
from collections.abc import Iterator
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import pipelines  # its stages load on first use, so that an idle pipeline needs no TensorFlow
from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import parse_options
from keras_models.tasks.registry import METRICS
from pipelines.data.dataset import Dataset
from pipelines.data.options import PartitionOptions
from pipelines.options import option_files
from pipelines.options.commands import ExportOptions
from pipelines.options.option_files import as_options, read_toml
from pipelines.options.registry import DEFAULT_METHOD, import_string
from pipelines.options.training import NO_EFFECT, EvaluateOptions, RuntimeOptions
from pipelines.runs.run import Run
from pipelines.sites.kits import Kit
from pipelines.sites.paths import open_dataset
from tfx_artifacts.export import saved_model
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.release import blessing, pushing
from tfx_artifacts.store import folders

STAGES = ("partition", "train", "evaluate", "export", "bless", "push")
_VERSION = 1


class PipelineFile:
    """A TOML file with a table of options for each stage. Paths start at the file's folder.

    Every table is checked at once, except for the options of `[train]`: see `check_training`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_toml(path, '`[train]` and `method = "ddome"`')
        with self.naming_errors():
            for key in content:
                check_choice("table or key", key, (*STAGES, "out", "kit", "metadata", "version"))
            if content.get("version", _VERSION) != _VERSION:
                raise InputError(f"This fedweave reads version {_VERSION} only. Upgrade fedweave.")
            self.out = self._path(content, "out") or path.with_name(f"{path.stem}-out")
            self.metadata, self.kit = self._path(content, "metadata"), self._path(content, "kit")
            if self.kit and "partition" in content:
                raise InputError("With a kit, each site reads its own file. Remove [partition].")
            if self.kit:
                Kit(self.kit, of_site=False)
        self.tables: dict[str, dict[str, Any]] = {}
        self._contents: dict[str, dict[str, Any]] = {}  # the tables, with paths hashed
        for stage in STAGES[bool(self.kit) :]:
            with self.naming_errors(stage):
                table = _checked(stage, content.get(stage, {}))
                if "input" in table and folders.kind_of(path.parent / table["input"]) == "kit":
                    raise InputError('Name a kit above all tables instead, as in kit = "KIT".')
                self.tables[stage] = option_files.with_paths(table, self._absolute)
                self._contents[stage] = option_files.with_paths(
                    table, lambda path: option_files.checksum(Path(self._absolute(path)))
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
        code = map(folders.sha256_of, option_files.source_files(self.tables[stage]))
        return folders.sha256_of_json([version("fedweave"), source, options, *code])[:12]

    def check_training(self) -> None:
        """Checks `[train]`. It imports TensorFlow, so call it only when there is work to do."""
        from pipelines.training.config import parse_training_options

        with self.naming_errors("train"):
            parse_training_options({"method": DEFAULT_METHOD} | self.tables["train"])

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
    for name in option_files.FILE_OPTIONS:
        _text(table, name)
    if stage == "partition":
        parse_options(_without(table, "input", "beam_options"), PartitionOptions)
        if "input" not in table:
            raise InputError(
                'Name the data to read, as in input = "patients.csv". For real sites, put kit = '
                '"KITS/coordinator" above all tables instead.'
            )
        beam = table.get("beam_options", [])
        if not isinstance(beam, list) or not all(isinstance(word, str) for word in beam):
            raise InputError('beam_options must be a list, such as ["--direct_num_workers=2"].')
    elif stage == "train":
        import_string(_text(table, "method") or DEFAULT_METHOD)
    elif stage in ("evaluate", "export"):
        parse_options(table, EvaluateOptions if stage == "evaluate" else ExportOptions)
    elif stage == "bless":
        metric = check_choice("metric", table.get("metric", "accuracy"), METRICS)
        (thresholds,) = parse_options(_without(table, "metric", "against"), blessing.Thresholds)
        try:  # checked now, so that a wrong floor does not wait for training
            thresholds.check_for(metric)
        except InputError as error:
            raise InputError(
                f'{error} If the metric is an error, name it, as in metric = "rmse".'
            ) from None
        if not isinstance(table.get("against", True), bool):
            raise InputError("against must be true or false. The folder is [push]'s `to`.")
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


def run(pipeline: str | PathLike[str], out: str | PathLike[str] | None = None) -> dict[str, Any]:
    """Partitions, trains, evaluates, exports, blesses and pushes, skipping what is up to date.

    Args:
        pipeline: A TOML file with a table of options for each stage.
        out: The folder to work in. It overrides `out` in the file.

    Returns:
        A dict with `blessed`, the `verdict`, and under `stages` each stage's `state` and `path`.
    """
    file = PipelineFile(Path(pipeline))
    folder = Path(out) if out else file.out
    work = _Stages(file, folder)
    with folders.locked_output_dir(folder, "pipeline", {"evaluations": {}, "exports": {}}, "`out`"):
        dataset = work.partition()
        trained = work.train(dataset)
        work.evaluate(trained)
        export = work.export(trained)
        verdict = work.bless(export, dataset)
        work.push(export, verdict["blessed"])
    verdict = {**verdict, "path": str(export.path)}
    return {"blessed": verdict["blessed"], "stages": work.stages, "verdict": verdict}


class _Stages:
    """Runs each stage if it is due, and notes in `stages` what happened."""

    def __init__(self, file: PipelineFile, out: Path) -> None:
        self.stages: dict[str, dict[str, str]] = {}
        self._file, self._out = file, out
        self._serving = file.serving or out / "serving"
        with file.naming_errors("push"):
            saved_model.next_version(self._serving, "`to`")  # refuses a folder of other things

    def partition(self) -> Dataset:
        """Partitions the input, or lets the sites agree. Unchanged files give the same dataset."""
        if kit := self._file.kit:
            self._file.check_training()
            known = {*kit.glob("datasets/*")}
            with self._file.naming_errors("train"):
                dataset = open_dataset(kit, {"method": DEFAULT_METHOD} | self._file.tables["train"])
            self._note("partition", "up to date" if dataset.path in known else "done", dataset.path)
            return dataset
        path = self._out / "data" / self._file.key("partition")
        self._run_unless(path.exists(), "partition", path, out=path)
        return Dataset(path)

    def train(self, dataset: Dataset) -> Run:
        """Trains unless a run on a dataset with this content and these options has finished."""
        path = self._out / "runs" / self._file.key("train", dataset.manifest["fingerprint"])
        run = Run(path) if folders.kind_of(path) == "run" else None
        finished = bool(run and run.is_finished(run.last_checkpoint().history))
        self._run_unless(finished, "train", path, data=dataset.path, out=path, resume=True)
        return Run(path)

    def evaluate(self, run: Run) -> None:
        """Evaluates only if `[evaluate]` asks for more than training's own evaluation."""
        trained, table = self.stages["train"]["state"] == "done", self._file.tables["evaluate"]
        asked = {name: value for name, value in table.items() if not hasattr(RuntimeOptions, name)}
        evaluated = {} if trained else self._recall("evaluations", run.path.name)
        current = run.summary_file.exists() and asked == evaluated
        self._run_unless(current, "evaluate", run.summary_file, run=run.path)
        if trained:  # training has evaluated it
            self._note("evaluate", "done", run.summary_file)
        self._remember("evaluations", run.path.name, asked)

    def export(self, run: Run) -> Export:
        model, key = self._out / "model", self._file.key("export", run.path.name)
        known = self._recall("exports", key)
        version = model / known.get("version", "")
        intact = saved_model.is_export(version) and Export(version).digest == known.get("sha256")
        version = version if intact else saved_model.next_version(model)
        paths = {"run": run.path, "out": model, "metadata": self._file.metadata}
        self._run_unless(intact, "export", version, **paths)
        export = Export(version)
        self._remember("exports", key, {"version": version.name, "sha256": export.digest})
        return export

    def bless(self, export: Export, dataset: Dataset) -> dict[str, Any]:
        path, verdict = export.path / blessing.FOLDER, blessing.read(export)
        current = bool(verdict and self._is_current(verdict, export, dataset))
        against = self._serving if self._file.tables["bless"].get("against", True) else None
        paths = {"model": export.path, "data": dataset.path, "metadata": self._file.metadata}
        self._run_unless(current, "bless", path, against=against, **paths)
        return folders.read_manifest(path, "blessing")

    def push(self, export: Export, blessed: bool) -> None:
        served = pushing.served_in(self._serving)
        if served and served.digest == export.digest:
            self._note("push", "up to date", served.path)
        elif pushing.was_rolled_back(export, self._serving):
            self._note("push", "rolled back", self._serving)
        elif not blessed:
            self._note("push", "not blessed", self._serving)
        else:
            with self._file.naming_errors("push"):
                version = pipelines.push(export.path, self._serving, metadata=self._file.metadata)
            self._note("push", "done", version)

    def _is_current(self, verdict: dict[str, Any], export: Export, dataset: Dataset) -> bool:
        """Tests whether a stored verdict is for this export, data, options and served model."""
        options = dict(self._file.tables["bless"])
        compares, metric = options.pop("against", True), options.pop("metric", None)
        fingerprint = dataset.manifest["fingerprint"]  # a private export's verdict has none
        asked = {
            "export_sha256": export.digest,
            "dataset_fingerprint": verdict["dataset_fingerprint"] and fingerprint,
            "metric": metric or dataset.task.export_metric(None, export.manifest["metric"]),
            "thresholds": vars(blessing.Thresholds(**options)),
        }
        if not asked.items() <= verdict.items() or compares != bool(verdict["against"]):
            return False
        served = pushing.served_in(self._serving)
        return (
            not compares
            or (served and served.digest) in (verdict["against"]["export_sha256"], export.digest)
            or pushing.was_rolled_back(export, self._serving)
        )

    def _recall(self, section: str, key: str) -> dict[str, Any]:
        return folders.read_manifest(self._out, "pipeline")[section].get(key, {})

    def _remember(self, section: str, key: str, value: dict[str, Any]) -> None:
        if self._recall(section, key) != value:
            manifest = folders.read_manifest(self._out, "pipeline")
            manifest[section][key] = value
            folders.write_manifest(self._out, "pipeline", manifest)

    def _run_unless(self, up_to_date: bool, stage: str, path: Path, **arguments: Any) -> None:
        self._note(stage, "up to date" if up_to_date else "done", path)
        if up_to_date:
            return
        if stage in ("partition", "train"):  # so that a typo in [train] does not wait for Beam
            self._file.check_training()
        with self._file.naming_errors(stage):
            getattr(pipelines, stage)(**{**self._file.tables[stage], **arguments})

    def _note(self, stage: str, state: str, path: Path) -> None:
        self.stages[stage] = {"state": state, "path": str(path)}
