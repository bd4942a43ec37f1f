"""Builds a run's method: from new initial models and trials, or from what a run has stored.

A new run may continue the one in `--init`. Ray's workers build the method from the run's folder.
"""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tree

from keras_models.base.errors import InputError
from keras_models.core.structures import Weights
from keras_models.predictor_registry import build_predictor
from keras_models.predictors.base import Parameters
from keras_models.preprocessing.encoders import table_values
from pipelines.clients.store import ClientStore
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import Evaluator, named_predictor
from pipelines.loading.encoder import new_encoder, stored_encoder
from pipelines.loading.server_data import ServerData
from pipelines.options.registry import load_method
from pipelines.options.training import FREE_ON_RESUME
from pipelines.privacy.view import Known, PublicDatasetView
from pipelines.runs.checkpoint import Row, Snapshot
from pipelines.runs.run import Run
from pipelines.training import monitoring
from pipelines.training.config import RunConfig, parse_training_options
from pipelines.training.devices import Strategy, choose_strategy
from pipelines.training.driver import NO_STATES, Driver
from pipelines.training.federation import Federation
from pipelines.training.initial_model import InitialModel, make_initial_models, rebuilt_models
from tff_algos import runtime
from tff_algos.aggregators.factory import Aggregation
from tff_algos.client.context import RoundConfig
from tff_algos.templates.method import Method
from tff_algos.templates.setting import NO_LABEL_MIX, FederatedSetting, StoredRun, Trial
from tfx_artifacts.store import folders

_NEVER_INHERITED = (*FREE_ON_RESUME, "schedule_rounds", "server_data", "sites", "unseen_sites")
_log = logging.getLogger("fedweave")


def new_method(config: RunConfig, federation: Federation) -> tuple[ServerData, Method]:
    """Builds the method of a new run: loads and pretrains its models, and lets it make its plan."""
    options, names = config.train, config.model_names
    earlier = _earlier_run(vars(options))
    encoder = stored_encoder(earlier) if earlier else new_encoder(config.dataset, names, options)
    if earlier and table_values(encoder.features) != table_values(config.dataset.features):
        _log.warning("Experts keep their inputs, so new categories count as unknown to them.")
    server = ServerData(config.dataset, encoder, options.cache_megabytes)
    server_rows = _server_rows(server, options.public_data)

    def pretrain_afresh(name: str) -> InitialModel:
        afresh = dataclasses.replace(options, init=None)
        models, _ = make_initial_models([name], server, afresh, config.local.compile)
        return models[name]

    if earlier:
        starts = _stored_starts(earlier)
        starts |= {name: pretrain_afresh(name) for name in names if name not in starts}
        strategy = choose_strategy(options, [start.weights for start in starts.values()])
    else:
        starts, strategy = make_initial_models(names, server, options, config.local.compile)
    contents = earlier and _contents_of(earlier, lambda name: pretrain_afresh(name).weights)
    setting = setting_for(config, starts, server_rows, strategy, earlier=contents)
    run_trial = functools.partial(_run_trial, federation, config, server)
    with runtime.serving(federation.clients(server, config.flat()), None):
        setting = config.method_class.plan(config.method_options, setting, run_trial)
    # The plan may decide what the models learn, so the setting is made again, as on resuming.
    training = setting_for(config, starts, server_rows, strategy, plan=setting.plan).training
    setting = dataclasses.replace(setting, training=training)
    return server, config.method_class(setting, config.method_options)


def stored_method(config: RunConfig, run: Run) -> tuple[ServerData, Method]:
    """Builds a run's method again, from the initial models and the plan that the run stored."""
    options = config.train
    server = ServerData(config.dataset, stored_encoder(run), options.cache_megabytes)
    starts = _stored_starts(run)
    strategy = choose_strategy(options, [start.weights for start in starts.values()])
    server_rows = _server_rows(server, options.public_data)
    setting = setting_for(config, starts, server_rows, strategy, plan=run.manifest["plan"])
    return server, config.method_class(setting, config.method_options)


def setting_for(
    config: RunConfig,
    starts: dict[str, InitialModel],
    server_rows: Callable[[str], Any],
    strategy: Strategy,
    **fields: Any,
) -> FederatedSetting:
    """Returns what a method is built from. `fields` may add its `plan`, or the `earlier` run."""
    options, sizes = config.train, config.population.sizes.values()
    cohort = min(options.clients_per_round, len(sizes))
    people = config.population.sizes if options.protects_people else None
    heaviest = (not people and config.local.max_examples) or max(*sizes, 1)
    aggregation = Aggregation(options, cohort, heaviest)
    training = RoundConfig(config.local, options.seed, strategy, options, aggregation)
    training = training._replace(people=people, even_batches=bool(config.dataset.sites))
    if NO_LABEL_MIX not in fields.get("plan", {}):
        training = training._replace(label_mix=config.population.label_mix)
    logged = max(config.population.ids) + 1 if options.log_clients else 0
    return FederatedSetting(
        population=config.population,
        model=config.model,
        specs={name: start.spec for name, start in starts.items()},
        starts={name: start.weights for name, start in starts.items()},
        server_rows=server_rows,
        metric=str(options.metric),
        clients_per_round=options.clients_per_round,
        training=training._replace(logged_clients=logged),
        **fields,
    )


def _server_rows(server: ServerData, public_data: str | None) -> Callable[[str], Any]:
    """Returns a reader of the server's pools. It hides the labels of the `public` pool, and
    `--public_data` replaces that pool."""
    public = server.read_file(Path(public_data)) if public_data else None

    def read(pool: str) -> Any:
        if pool != "public":
            return server.rows(pool)
        return server.rows(pool)[0] if public is None else public, None

    return read


def _stored_starts(run: Run) -> dict[str, InitialModel]:
    return rebuilt_models(run.manifest["models"], functools.partial(run.load, run.start_file))


def _run_trial(
    federation: Federation,
    config: RunConfig,
    server: ServerData,
    setting: FederatedSetting,
    rounds: int,
) -> Trial:
    """Trains for some rounds, and scores the mean of the last third's models on the clients that
    did not train."""
    if config.train.private:  # its rounds would not be charged, and its scores would be exact
        raise InputError(
            f"{config.train.method} would plan with a trial, which ε does not cover. Choose "
            "options that need no trial, or train without privacy."
        )
    method = config.method_class(setting, config.method_options)
    description, history, mean = method.describe_model(), list[Row]([{}]), None
    with runtime.serving(federation.clients(server, config.flat(), method), None):
        predictor = named_predictor(description.predictor)
        evaluator = Evaluator(server, predictor)
        driver = Driver(federation, method, evaluator, config.train)
        for state, row in driver.rounds(driver.first_state(), 1, rounds):
            history.append(row)
            monitoring.require_progress(history, last=row["round"] == rounds)
            if (count := row["round"] - rounds * 2 // 3) > 0:
                mean = _running_mean(mean or state.model, state.model, count)
        snapshot = Snapshot(Parameters(mean, description.fixed), NO_STATES)
        by_client = (evaluator.validate(snapshot) or {}).get("clients", {})
        left_out = [n for n in config.population.ids if n not in setting.population.ids]
        if left_out and predictor.has_shared_model:
            by_client |= evaluator.on_training_rows(snapshot, left_out)["clients"]
    scores = {client: figures[setting.metric] for client, figures in by_client.items()}
    scores = {client: score for client, score in scores.items() if score is not None}
    down, up = (sum(int(row[way]) for row in history[1:]) for way in ("bytes_down", "bytes_up"))
    return Trial(mean, scores, down, up)


def _running_mean(mean: object, new: object, count: int) -> object:
    return tree.map_structure(lambda a, b: a + np.asarray((b - a) / count, a.dtype), mean, new)


def stored_config(run: Run) -> RunConfig:
    return RunConfig.of(run.dataset(), run.manifest["options"], Known.of(run))


def server_data_of(run: Run, cache_megabytes: int) -> ServerData:
    """Returns the server's rows of a stored run, encoded as that run encodes them."""
    known = Known.of(run)
    dataset = PublicDatasetView(run.dataset(), known) if known else run.dataset()
    return ServerData(dataset, stored_encoder(run), cache_megabytes)


def _open_store(path: Path, cache_megabytes: int) -> runtime.ClientStore:
    """Opens the clients of the run at `path`. Its method is built only if a round needs it."""
    run = Run(path)
    server = server_data_of(run, cache_megabytes)

    @functools.cache
    def process() -> Any:
        with runtime.using(runtime.LocalRuntime(1)):
            config = stored_config(run)
            return stored_method(config, run)[1].process

    building = threading.Lock()

    def make_member(rows: Any, **arguments: Any) -> Any:
        with building:  # or each of a worker's threads would build it
            built = process()
        return built.client(rows, **arguments)

    cohort_size = run.manifest["options"]["clients_per_round"]
    store = ClientStore(server.dataset, server.encoder, path, cache_megabytes, cohort_size)
    return store.with_members(make_member)


def serving(
    store: runtime.ClientStore, run: Run, cache_megabytes: int
) -> contextlib.AbstractContextManager[None]:
    """Loads clients from `store` in a `with` block. Ray's workers open the run themselves."""
    reopen = functools.partial(_open_store, run.path.resolve(), cache_megabytes)
    return runtime.serving(store, reopen)


def _earlier_run(options: dict[str, Any]) -> Run | None:
    """Returns the run in `--init`, if it is of the same method and that method continues it."""
    if not options.get("init") or folders.kind_of(Path(options["init"])) != "run":
        return None
    run, method = Run(Path(options["init"])), options.get("method")
    if not method or run.manifest["options"]["method"] != method:
        return None
    return run if load_method(method).options_to_continue(_contents_of(run), {}) else None


def continues_a_run(options: dict[str, Any]) -> bool:
    """Says whether a new run takes over the options and the plan of the one in `--init`."""
    return _earlier_run(options) is not None


def inherited_options(passed: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Returns the options of a new run, with those of the run that it continues as defaults."""
    if not (earlier := _earlier_run(passed)):
        return passed
    if _columns_and_classes(earlier.manifest) != _columns_and_classes(dataset.manifest):
        raise InputError(
            f"{earlier.path} was trained on other columns or classes than those of {dataset.path}. "
            "Partition rows that have the same ones, or leave out --init."
        )
    parsed = parse_training_options(earlier.manifest["options"] | passed).flat()
    inherited = load_method(passed["method"]).options_to_continue(
        _contents_of(earlier), {name: parsed[name] for name in passed}
    )
    return {k: v for k, v in (inherited or {}).items() if k not in _NEVER_INHERITED} | passed


def _contents_of(run: Run, pretrain: Callable[[str], Weights] | None = None) -> StoredRun:
    """Returns what a method may read of a run."""
    spec = run.manifest["predictor"]
    options = parse_training_options(run.manifest["options"]).flat()

    def load_parameters() -> Parameters:
        return run.parameters(run.kept_checkpoint(), build_predictor(spec).stored_spec)

    plan = run.manifest["plan"]
    return StoredRun(str(run.path), options, plan, spec, load_parameters, run.load_arrays, pretrain)


def store_method_arrays(run: Run, method: Method) -> None:
    """Stores the arrays that the method wants to keep beside its finished run."""
    earlier = _earlier_run(run.manifest["options"])
    stored = method.arrays_to_store(_contents_of(run), _contents_of(earlier) if earlier else None)
    for name, arrays in stored.items():
        run.save_arrays(name, arrays)


def _columns_and_classes(manifest: dict[str, Any]) -> Any:
    columns = [(c["input"], c["type"], c.get("shape")) for c in manifest["features"]]
    return columns, manifest["classes"], manifest["task"]["kind"]
