"""The folder of runs that `sweep` and `compare` fill. A run is named after a hash of its dataset
and options, so none is trained twice."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.clients.store import sharing_rows
from pipelines.data.dataset import Dataset
from pipelines.evaluation.summary import totals
from pipelines.options.training import NO_EFFECT
from pipelines.runs.run import Run
from pipelines.training import stage
from pipelines.training.config import RunConfig
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")


class Trials:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def validated(
        self, title: str, dataset: Dataset, options: dict[str, Any], *, rough: bool = False
    ) -> dict[str, Any]:
        """Trains, and returns the kept round's validation score and the costs. It reads no
        test row. A `rough` score saves the time of fitting `--adapt`."""
        options = {**options, "test_by_round": False}
        path, config = self._place(dataset, options)
        if not validates(dataset, config):
            raise InputError(
                f"{config.train.method} has no validation rows in {dataset.path}. Partition with "
                "--validation_share 0.1, so that each training client sets some aside."
            )
        metric, adapted, adapts = str(config.train.metric), None, config.local.adapt and not rough
        if (
            adapts  # it is fitted after the rounds, so their scores do not include it
            or folders.kind_of(path) != "run"
            or not Run(path).is_finished(Run(path).last_checkpoint().history)
        ):
            _log.info("%s", title)
            with stage.trained(dataset, path, True, options) as (run, evaluator):
                if adapts:
                    kept = run.snapshot(run.kept_checkpoint(), evaluator.parameter_spec)
                    adapted = evaluator.validate(evaluator.adapted(run, kept)[0])
        history = Run(path).last_checkpoint().history
        row = history[Run(path).kept_checkpoint().round]
        score = adapted[metric] if adapted else row.get(f"validation_{metric}")
        if score is None:
            raise InputError(f"The validation rows give no {config.train.metric}. Try another.")
        return {"validation": score, **totals(history), "run": self._name(path)}

    def tested(self, title: str, dataset: Dataset, options: dict[str, Any]) -> dict[str, Any]:
        """Trains, and returns the summary, with the folder as `run`."""
        path, _ = self._place(dataset, options)
        if not (path / "summary.json").exists():
            _log.info("%s", title)
            stage.train(dataset.path, path, resume=True, **options)
        return {**folders.read_json(path / "summary.json"), "run": self._name(path)}

    def _place(self, dataset: Dataset, options: dict[str, Any]) -> tuple[Path, RunConfig]:
        config = RunConfig.of(dataset, options)
        deciding = {n: v for n, v in config.flat().items() if n not in NO_EFFECT}
        key = folders.sha256_of_json([dataset.manifest["fingerprint"], deciding])[:10]
        method = "".join(filter(str.isalnum, str(config.train.method)))
        return self.folder / "runs" / f"{method}-seed{config.train.seed}-{key}", config

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.folder))


@contextlib.contextmanager
def open_trials(folder: Path, kind: str) -> Iterator[Trials]:
    """Continues `folder`, or starts it. If no run came of a new one, it is removed."""
    with folders.locked_output_dir(folder, kind, {}, "--out"), sharing_rows():
        yield Trials(folder)


@contextlib.contextmanager
def outcome_of_trial() -> Iterator[dict[str, Any]]:
    """Yields a dict to fill. If the block fails it gets a `failure`, and the others go on."""
    outcome: dict[str, Any] = {}
    try:
        yield outcome
    except OSError:  # such as a full disk, which the next would meet too
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        known = isinstance(error, InputError)
        outcome["failure"] = reason if known else f"{type(error).__name__}: {reason}"


def write_result(folder: Path, kind: str, content: dict[str, Any]) -> dict[str, Any]:
    """Writes `sweep.json` or `comparison.json`, and returns what the file holds."""
    result = folders.versioned(kind, content)
    with folders.new_file(folder / f"{kind}.json") as draft:
        folders.write_json(draft, json.loads(json.dumps(result, default=str)))
    return folders.read_json(folder / f"{kind}.json")


def validates(dataset: Dataset, config: RunConfig) -> bool:
    """Tells whether a run has validation rows. A held-out client has no personal model."""
    held_out = config.method_class.protocol != "own_test" and dataset.numbers("validation")
    return bool(held_out or dataset.ids(("anchor", "train"), "validation"))
