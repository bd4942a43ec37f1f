"""The `run` command, which runs the stages of a pipeline file that are not up to date.

A dataset and a run are kept under a hash of all that they depend on. So nothing is overwritten, an
interrupted run resumes, and going back to earlier options costs nothing.
"""

from os import PathLike
from pathlib import Path
from typing import Any

import pipelines  # its stages load on first use, so that an idle pipeline needs no TensorFlow
from pipelines.data.dataset import Dataset
from pipelines.options.training import RuntimeOptions
from pipelines.orchestration.pipeline_file import PipelineFile
from pipelines.runs.run import Run
from tfx_artifacts.export import saved_model
from tfx_artifacts.export.saved_model import Export
from tfx_artifacts.release import blessing, pushing
from tfx_artifacts.store import folders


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
        path = self._out / "data" / self._file.key("partition")
        if self._is_due("partition", path, path.exists()):
            self._file.check_training()  # so that a typo does not wait for Beam
            self._do("partition", out=path)
        return Dataset(path)

    def train(self, dataset: Dataset) -> Run:
        """Trains unless a run on a dataset with this content and these options has finished."""
        path = self._out / "runs" / self._file.key("train", dataset.manifest["fingerprint"])
        if self._is_due("train", path, folders.kind_of(path) == "run" and _is_finished(Run(path))):
            self._file.check_training()
            self._do("train", data=dataset.path, out=path, resume=True)
        return Run(path)

    def evaluate(self, run: Run) -> None:
        """Evaluates only if `[evaluate]` asks for more than training's own evaluation."""
        trained, table = self.stages["train"]["state"] == "done", self._file.tables["evaluate"]
        asked = {name: value for name, value in table.items() if not hasattr(RuntimeOptions, name)}
        evaluated = {} if trained else self._recall("evaluations", run.path.name)
        current = run.summary_file.exists() and asked == evaluated
        if self._is_due("evaluate", run.summary_file, current):
            self._do("evaluate", run=run.path)
        elif trained:
            self._note("evaluate", "done", run.summary_file)
        self._remember("evaluations", run.path.name, asked)

    def export(self, run: Run) -> Export:
        model, key = self._out / "model", self._file.key("export", run.path.name)
        known = self._recall("exports", key)
        intact = bool(known) and _is_intact(model / known["version"], known["sha256"])
        version = model / known["version"] if intact else saved_model.next_version(model)
        if self._is_due("export", version, intact):
            self._do("export", run=run.path, out=model, metadata=self._file.metadata)
            made = {"version": version.name, "sha256": Export(version).digest}
            self._remember("exports", key, made)
        return Export(version)

    def bless(self, export: Export, dataset: Dataset) -> dict[str, Any]:
        path, verdict = export.path / blessing.FOLDER, blessing.read(export)
        if self._is_due(
            "bless", path, bool(verdict and self._is_current(verdict, export, dataset))
        ):
            against = self._serving if self._file.tables["bless"].get("against", True) else None
            paths = {"model": export.path, "data": dataset.path, "metadata": self._file.metadata}
            self._do("bless", against=against, **paths)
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
            "metric": metric or export.manifest["metric"],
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

    def _is_due(self, stage: str, path: Path, up_to_date: bool) -> bool:
        self._note(stage, "up to date" if up_to_date else "done", path)
        return not up_to_date

    def _do(self, stage: str, **arguments: Any) -> None:
        with self._file.naming_errors(stage):
            getattr(pipelines, stage)(**{**self._file.tables[stage], **arguments})

    def _note(self, stage: str, state: str, path: Path) -> None:
        self.stages[stage] = {"state": state, "path": str(path)}


def _is_finished(run: Run) -> bool:
    return run.is_finished(run.last_checkpoint().history)


def _is_intact(version: Path, digest: str) -> bool:
    return saved_model.is_export(version) and Export(version).digest == digest
