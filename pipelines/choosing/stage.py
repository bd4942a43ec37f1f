"""`train`, which first chooses the options if no method is named."""

import logging
import shutil
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.tasks.own_metric import metric_name
from pipelines import federated
from pipelines.choosing.candidates import candidates_for, with_adapt
from pipelines.choosing.search import Search
from pipelines.clients.store import sharing_rows
from pipelines.data.dataset import Dataset
from pipelines.experiments.variants import Settings, has_validation_rows
from pipelines.options.live_objects import by_name
from pipelines.options.registry import DEFAULT_METHOD
from pipelines.options.training import NO_EFFECT
from pipelines.reports.notebook import Summary
from pipelines.sites.paths import dataset_path, open_dataset
from pipelines.sites.withdrawal import require_consent
from pipelines.training import setup, stage
from pipelines.training.config import RunConfig, option_names, parse_training_options
from pipelines.training.monitoring import Callback, calling
from pipelines.training.own_task import with_own_task
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")


def train(
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    resume: bool = False,
    callback: Callback | None = None,
    **options: Any,
) -> Summary:
    """Trains a model, and evaluates it.

    Args:
        data: A folder that `partition` wrote, or a coordinator's kit.
        out: The run's folder.
        resume: Whether to continue the run in `out`, if there is one. Options that are left out
            then keep the values that the run has.
        callback: Called after each round with its row of `metrics.csv`, and the `run`'s folder.
        **options: The flags of `fedweave train`, such as `method="fedavg"` and `rounds=20`.
            Without a `method`, it trains DDOME with `adapt`, and validation data chooses the
            options that are left out. `model`, `method`, `task`, `loss` and `metric` may also be
            objects, as docs/python.md describes.

    Returns:
        The run's summary, which is also in `out/summary.json`.
    """
    with calling(callback):
        return Summary(_train(dataset_path(data), Path(out), resume, by_name(options)))


def _train(source: Path, path: Path, resume: bool, options: Settings) -> dict[str, Any]:
    if options.get("method") or stage.existing_run(path, resume):
        return federated.train_run(source, path, resume, options)
    given = {name: value for name, value in options.items() if value is not None}
    if function := given.get("metric_function"):
        given.setdefault("metric", metric_name(function))
    named = {"method": DEFAULT_METHOD} | given
    is_private = parse_training_options(named).train.private
    if is_private and given.keys() <= set(option_names("fedavg")):
        named["method"] = "fedavg"  # it can't look for kinds, and DDOME with one expert is FedAvg
    require_consent(source, given)
    dataset = with_own_task(open_dataset(source, named), named)
    if is_private:
        why = "Each trial would spend the privacy budget"
        return _train_usual(dataset, path, given, with_adapt(named, dataset), why)
    if setup.continues_a_run(named):
        return _train_usual(dataset, path, given, named, "The run in --init decides the options")

    options = with_adapt(named, dataset)
    candidates = candidates_for(dataset, options)
    if not has_validation_rows(dataset, RunConfig.of(dataset, options)):
        usual = candidates.shared | candidates.settings[0] | {"rounds": candidates.rungs[-1]}
        return _train_usual(dataset, path, given, usual | options, "There are no validation rows")

    folder = path.resolve().with_name(f"{path.resolve().name}.candidates")
    with folders.locked(path), sharing_rows():
        with folders.locked_output_dir(folder, "candidates", {}, "--out"):
            chosen = Search(folder, dataset, options, candidates).run()
            chosen.run.amend({"choice": _choice(given, options | chosen.settings, chosen.record)})
            folders.commit(chosen.run.path, path.resolve())
            shutil.rmtree(folder / "runs")
        folder.rmdir()
    without_effect = {name: given[name] for name in given.keys() & NO_EFFECT}
    return federated.train_run(dataset.path, path, True, without_effect)


def _train_usual(
    dataset: Dataset, path: Path, given: Settings, options: Settings, why: str
) -> dict[str, Any]:
    """Trains one run with these options, where nothing can be chosen."""
    note = f"{why}, so nothing is tried."
    _log.info("%s", note)
    choice = _choice(given, options, {"metric": None, "trials": [], "notes": [note], "cost": None})
    federation = federated.open_federation(dataset.path)
    federation.manifest_entries["choice"] = choice
    return stage.train_and_evaluate(federation, path, False, options)


def _choice(given: Settings, options: Settings, record: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest's `choice`, for a run that added to the `given` options."""
    settings = {name: value for name, value in options.items() if name not in given}
    return {"given": [*given], "settings": settings, **record}
