"""`sweep`, and the folder of runs that it and `compare` fill.

A run is named after a hash of its dataset, its options and the files that those name. So no run is
trained twice, and none is reused after one of its inputs has changed.
"""

import contextlib
import fcntl
import json
import logging
import os
import struct
import zlib
from collections.abc import Collection, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.tasks.registry import METRICS
from pipelines.clients.store import sharing_rows
from pipelines.data.dataset import Dataset
from pipelines.data.storage import write_csv
from pipelines.evaluation.protocols import Evaluator
from pipelines.evaluation.summary import totals
from pipelines.experiments.variants import Over, Settings, grid_of, has_validation_rows, read_over
from pipelines.federated import open_federation
from pipelines.options import option_files
from pipelines.options.live_objects import by_name
from pipelines.options.training import NO_EFFECT
from pipelines.reports.text.figures import describe_options
from pipelines.runs.run import Run
from pipelines.sites.paths import open_dataset
from pipelines.sites.withdrawal import require_consent
from pipelines.training import stage
from pipelines.training.config import RunConfig, parse_training_options
from pipelines.training.own_task import with_own_task
from tfx_artifacts.store import folders

_COLUMNS = ("validation", "bytes_down", "bytes_up", "seconds", "run", "failure")
Trial = dict[str, Any]  # its `settings`, and either a `failure` or a `validation` score and costs
_log = logging.getLogger("fedweave")


def sweep(
    data: str | PathLike[str], out: str | PathLike[str], *, over: Over = (), **options: Any
) -> dict[str, Any]:
    """Trains one method with every combination of some options' values.

    Args:
        data: A dataset, or a coordinator's kit.
        out: The folder for the runs and the results. Finished runs in it are reused.
        over: The values to try, such as `{"experts": [2, 5], "top_k": [1, 2]}`.
        **options: Options of `train`, including `method`.

    Returns:
        The content of `sweep.json`: all `trials`, and the `best` on validation data.
    """
    options, over = by_name(options), by_name(over) if isinstance(over, Mapping) else over
    folder, choices = Path(out), read_over(over)
    asked = parse_training_options(options)[1].metric
    if not choices:
        raise InputError("Say what to try, such as --over experts=2,5 --over top_k=1,2.")
    grid = grid_of(options, choices)
    dataset = open_dataset(Path(data), options | grid[0])
    metric = with_own_task(dataset, options).task.resolve_metric(asked)
    with folders.locked_output_dir(folder, "sweep", {}, "--out"), sharing_rows():
        trials = try_each(folder, dataset, options, grid)
        with folders.new_file(folder / "sweep.csv") as draft:
            rows = ([*trial["settings"].values(), *map(trial.get, _COLUMNS)] for trial in trials)
            write_csv(draft, [*choices, *_COLUMNS], rows)
        content = {"method": options["method"], "metric": metric, "trials": trials}
        return write_result(folder, "sweep", {**content, "best": best_of(trials, metric)})


def try_each(
    folder: Path,
    dataset: Dataset,
    options: Settings,
    grid: list[Settings],
    title: str = "Setting",
    *,
    fit_adapt: bool = True,
) -> list[Trial]:
    """Trains each setting of `grid`, and scores it on validation data. It reads no test row.

    Without `fit_adapt`, the scores ignore `--adapt`, which saves the time of fitting it.
    """
    trials = []
    for number, settings in enumerate(grid, 1):
        heading = f"{title} {number} of {len(grid)}: {describe_options(settings)}"
        with catching_failure() as outcome:
            outcome |= _validated(folder, dataset, options | settings, heading, fit_adapt)
        trials.append({"settings": settings, **outcome})
    if all("failure" in trial for trial in trials):
        raise InputError(trials[0]["failure"])
    return trials


def best_of(trials: list[Trial], metric: str) -> Trial:
    """Returns the trial with the best validation score. Less traffic breaks a tie."""

    def rank(trial: Trial) -> tuple[float, int]:
        return METRICS[metric].sign * trial["validation"], -trial["bytes_down"] - trial["bytes_up"]

    return max((trial for trial in trials if "failure" not in trial), key=rank)


def tested(folder: Path, dataset: Dataset, options: Settings, heading: str) -> dict[str, Any]:
    """Trains and evaluates a run. Returns its summary, with its path in `folder` as `run`."""
    name = run_name(dataset, RunConfig.of(dataset, options))
    require_consent(dataset.path, options)
    with _in_turn(folder, name), _without_rounds():
        if not (folder / name / "summary.json").exists():
            _log.info("%s", heading)
            stage.train_and_evaluate(open_federation(dataset.path), folder / name, True, options)
    return {**folders.read_result(folder / name / "summary.json"), "run": name}


def _validated(
    folder: Path, dataset: Dataset, options: Settings, heading: str, fit_adapt: bool
) -> dict[str, Any]:
    options = {**options, "test_by_round": False}
    config = RunConfig.of(dataset, options)
    require_consent(dataset.path, options)
    if not has_validation_rows(dataset, config):
        raise InputError(
            f"{config.train.method} has no validation rows in {dataset.path}. Partition with "
            "--validation_share 0.1, so that each training client sets some aside."
        )
    name, metric, adapted = run_name(dataset, config), str(config.train.metric), None
    # --adapt is fitted after the rounds, so the scores in a run's history do not include it.
    path, fit_adapt = folder / name, fit_adapt and config.local.adapt
    with _in_turn(folder, name):
        run = Run(path) if folders.kind_of(path) == "run" else None
        if fit_adapt or not (run and run.is_finished(run.last_checkpoint().history)):
            _log.info("%s", heading)
            with training(path, dataset, options) as (run, evaluator):
                if fit_adapt:
                    kept = run.snapshot(run.kept_checkpoint(), evaluator.parameter_spec)
                    adapted = evaluator.validate(evaluator.adapted(run, kept)[0])
        run = Run(path)
        history = run.last_checkpoint().history
        kept_row = history[run.kept_checkpoint().round]
    score = adapted[metric] if adapted else kept_row.get(f"validation_{metric}")
    if config.train.private and f"validation_{metric}" not in kept_row:
        raise InputError(
            "A private run is validated only on the server's rows, with a model that all clients "
            "share. Give it public rows with --server_data FILE."
        )
    if score is None and dataset.sites:
        raise InputError(
            f"Too few people stand behind the sites' validation rows to give {metric}. Start the "
            "sites with a higher --validation_share, or choose another --metric."
        )
    if score is None:
        raise InputError(f"The validation rows give no {metric}. Choose another --metric.")
    return {"validation": score, **totals(history), "run": name}


@contextlib.contextmanager
def training(path: Path, dataset: Dataset, options: Settings) -> Iterator[tuple[Run, Evaluator]]:
    """Trains or resumes the run at `path`, and yields it with its evaluator. It tests nothing."""
    federation = open_federation(dataset.path)
    with _without_rounds(), stage.trained(federation, path, True, options) as opened:
        yield opened


@contextlib.contextmanager
def _in_turn(folder: Path, name: str) -> Iterator[None]:
    """Waits while another of a study's processes works on this run, which two variants or repeats
    may share. It locks one byte of the folder's manifest for each name, and writes nothing."""
    request = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, zlib.crc32(name.encode()), 1, 0)
    with (folder / folders.MANIFEST).open("r+b") as manifest:
        fcntl.fcntl(manifest, fcntl.F_OFD_SETLKW, request)
        yield


@contextlib.contextmanager
def _without_rounds() -> Iterator[None]:
    """Keeps a run's rounds out of the log. Its warnings still show."""
    of_rounds = logging.getLogger("fedweave.training")
    level = of_rounds.level
    of_rounds.setLevel(logging.WARNING)
    try:
        yield
    finally:
        of_rounds.setLevel(level)


def run_name(dataset: Dataset, config: RunConfig, ignoring: Collection[str] = ()) -> str:
    """Returns a run's path in a sweep's folder. Runs that differ only in `ignoring` share it."""
    ignored = {*NO_EFFECT, *ignoring}
    options = {name: value for name, value in config.flat().items() if name not in ignored}
    inputs = [dataset.manifest["fingerprint"], options, *option_files.checksums(options)]
    method = "".join(filter(str.isalnum, str(config.train.method)))
    return f"runs/{method}-seed{config.train.seed}-{folders.sha256_of_json(inputs)[:10]}"


@contextlib.contextmanager
def catching_failure(kind: type[Exception] = Exception) -> Iterator[dict[str, Any]]:
    """Yields a dict to fill. An error of that kind is stored there as `failure`, and not raised."""
    outcome: dict[str, Any] = {}
    try:
        yield outcome
    except OSError:  # such as a full disk, which the next run would meet too
        raise
    except kind as error:
        reason = str(error).strip().partition("\n")[0]
        expected = isinstance(error, InputError)
        outcome["failure"] = reason if expected else f"{type(error).__name__}: {reason}"


def write_result(folder: Path, kind: str, content: dict[str, Any]) -> dict[str, Any]:
    """Writes `sweep.json` or `comparison.json`, and returns what the file holds."""
    result = json.loads(json.dumps(folders.versioned(kind, content), default=str))
    with folders.new_file(folder / f"{kind}.json") as draft:
        folders.write_json(draft, result)
    return folders.read_result(folder / f"{kind}.json")
