"""Shows stored runs to a method: the run in `--init`, which it may continue, and its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.core.structures import Weights
from keras_models.predictor_registry import build_predictor
from keras_models.predictors.base import Parameters
from pipelines.data.dataset import Dataset
from pipelines.options.registry import load_method
from pipelines.options.training import FREE_ON_RESUME
from pipelines.runs.run import Run
from pipelines.training.config import parse_training_options
from tff_algos.templates.method import Method
from tff_algos.templates.setting import StoredRun
from tfx_artifacts.store import folders

_NEVER_INHERITED = (*FREE_ON_RESUME, "schedule_rounds", "server_data")


def earlier_run(options: dict[str, Any]) -> Run | None:
    """Returns the run in `--init`, if it is of the same method and that method continues it."""
    if not options.get("init") or folders.kind_of(Path(options["init"])) != "run":
        return None
    run, method = Run(Path(options["init"])), options.get("method")
    if not method or run.manifest["options"]["method"] != method:
        return None
    return run if load_method(method).options_to_continue(contents_of(run), {}) else None


def inherited_options(given: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Returns the options of a new run, with those of the run that it continues as defaults."""
    if not (earlier := earlier_run(given)):
        return given
    if _columns_and_classes(earlier.manifest) != _columns_and_classes(dataset.manifest):
        raise InputError(
            f"{earlier.path} was trained on other columns or classes than those of {dataset.path}. "
            "Partition rows that have the same ones, or leave out --init."
        )
    parsed = _parsed(earlier.manifest["options"] | given)
    inherited = load_method(given["method"]).options_to_continue(
        contents_of(earlier), {name: parsed[name] for name in given}
    )
    return {k: v for k, v in (inherited or {}).items() if k not in _NEVER_INHERITED} | given


def contents_of(run: Run, pretrain: Callable[[str], Weights] | None = None) -> StoredRun:
    """Returns what a method may read of a run."""
    spec, options = run.manifest["predictor"], _parsed(run.manifest["options"])

    def load_parameters() -> Parameters:
        return run.parameters(run.kept_checkpoint(), build_predictor(spec).stored_spec)

    plan = run.manifest["plan"]
    return StoredRun(str(run.path), options, plan, spec, load_parameters, run.load_arrays, pretrain)


def store_method_arrays(run: Run, method: Method) -> None:
    """Stores the arrays that the method wants to keep beside its finished run."""
    earlier = earlier_run(run.manifest["options"])
    stored = method.arrays_to_store(contents_of(run), contents_of(earlier) if earlier else None)
    for name, arrays in stored.items():
        run.save_arrays(name, arrays)


def _parsed(options: dict[str, Any]) -> dict[str, Any]:
    _, *parts = parse_training_options(options)
    return {name: value for part in parts for name, value in vars(part).items()}


def _columns_and_classes(manifest: dict[str, Any]) -> Any:
    columns = [(c["input"], c["type"], c.get("shape")) for c in manifest["features"]]
    return columns, manifest["classes"], manifest["task"]["kind"]
