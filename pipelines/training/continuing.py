"""`--init RUN` for a routed run: the new run takes over its options, encoder, gate and experts.
This module also records which clients a gate has seen."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError
from keras_models.core.structures import Weights
from keras_models.experts.known_clients import KnownClients
from keras_models.predictors.adapted import trained_spec
from keras_models.predictors.base import Parameters
from keras_models.predictors.registry import build_predictor
from pipelines.data.dataset import Dataset
from pipelines.options.training import FREE_ON_RESUME, TrainOptions
from pipelines.runs.known_clients import load_known_clients, save_known_clients
from pipelines.runs.run import Run
from pipelines.training.config import parse_training_options
from tff_algos.analytics.known_clients import describe_clients
from tff_algos.templates.method import Method
from tff_algos.templates.setting import EarlierRun, sample
from tfx_artifacts.store import folders

_DECIDE_THE_MODEL = (
    *("model", "encoder", "max_tokens", "adapt", "loss"),
    *("expert_models", "expert_layers", "experts", "groups", "gate_width"),
)
_MAX_CLIENTS = 2000


def earlier_run(options: dict[str, Any]) -> Run | None:
    """Returns the run that `--init` names, if it is routed and has the same method."""
    if not options.get("init") or folders.kind_of(Path(options["init"])) != "run":
        return None
    run = Run(Path(options["init"]))
    is_same = run.manifest["options"]["method"] == options.get("method")
    if not (is_same and "common" in run.manifest["predictor"]):
        return None
    if not run.manifest["predictor"]["common"]:
        raise InputError(
            f"{run.path} has one expert and no gate, so there is no routing to continue. Train a "
            "new run on all the clients, which finds their kinds again."
        )
    return run


def inherited_options(given: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Returns the options of a new run, with those of the run that it continues as defaults."""
    if not (earlier := earlier_run(given)):
        return given
    _require_same_data(earlier, dataset)
    stored = earlier.manifest["options"]
    method, _, _, own = parse_training_options(stored)
    kept = {name: value for name, value in stored.items() if name not in FREE_ON_RESUME}
    adapts = "adaptation" in earlier.manifest["predictor"]
    kept |= method.options_to_continue(own, earlier.manifest.get("plan", {}), adapts)
    kept |= dict.fromkeys(("experts", "schedule_rounds", "server_data"))
    before, after = (_flat({**kept, **changes}) for changes in ({}, given))
    for name in (*_DECIDE_THE_MODEL, *(() if after["new_experts"] else ["anchors"])):
        if before[name] != after[name]:
            raise InputError(f"The model in {earlier.path} decides --{name}. Leave it out.")
    if parse_training_options(kept | given)[1].hides_clients:
        raise InputError(
            f"To continue {earlier.path}, the server must see each client's mean embedding, which "
            "privacy and --secure_sum forbid. Train a new run."
        )
    return kept | given


def _flat(options: dict[str, Any]) -> dict[str, Any]:
    return {name: v for own in parse_training_options(options)[1:] for name, v in vars(own).items()}


def _require_same_data(earlier: Run, dataset: Dataset) -> None:
    def form(manifest: dict[str, Any]) -> Any:
        features = [(one["input"], one["type"], one.get("shape")) for one in manifest["features"]]
        return features, manifest["classes"], (manifest.get("task") or {}).get("kind")

    if form(earlier.manifest) != form(dataset.manifest):
        raise InputError(
            f"{earlier.path} was trained on other columns or classes than those of {dataset.path}. "
            "Partition rows that have the same ones, or leave out --init."
        )


def contents_of(run: Run, pretrain: Callable[[str], Weights]) -> EarlierRun:
    known = load_known_clients(run)
    return EarlierRun(run.manifest["predictor"], _parameters_of(run), known, pretrain)


def _parameters_of(run: Run) -> Parameters:
    spec = trained_spec(build_predictor(run.manifest["predictor"]))
    return run.parameters(run.kept_checkpoint(), spec)


def record_known_clients(run: Run, method: Method, options: TrainOptions) -> None:
    """Records what the clients of a finished run are like, unless the run hides them."""
    spec = run.manifest["predictor"]
    if not spec.get("common") or options.hides_clients:
        return
    before = None
    if run.manifest["options"].get("new_experts"):  # the old kinds may be absent from this data
        before = load_known_clients(earlier_run(vars(options)) or run)
    asked = sample(np.random.default_rng(0), [*method.setting.population.ids], _MAX_CLIENTS)
    clients, scatter = describe_clients(spec, _parameters_of(run), asked)
    save_known_clients(run, KnownClients.fit([*clients.values()], scatter, spec["experts"], before))
