"""`train` and `evaluate`."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from keras_models.base.options import parse_options
from keras_models.tasks.metrics import CLASSIFICATION
from pipelines.data.dataset import SERVER_POOLS, Dataset
from pipelines.evaluation.protocols import Evaluator, evaluator_for
from pipelines.evaluation.summary import cost_of_reaching, summarize
from pipelines.federation.connection import open_dataset
from pipelines.loading.server_data import ServerData
from pipelines.options.training import EvaluateOptions
from pipelines.privacy.budget import fit_to_budget, warn_of_uncovered_rows
from pipelines.privacy.evaluator import PrivateEvaluator
from pipelines.runs.run import Run, link_to
from pipelines.training import at_sites, continuing, devices, resuming, workers
from pipelines.training.config import RunConfig
from pipelines.training.diagnostics import diagnose
from pipelines.training.driver import Driver
from pipelines.training.setup import announce, set_up
from tff_algos import runtime
from tff_algos.templates.method import Method
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")


def train(
    data: str | PathLike[str], out: str | PathLike[str], *, resume: bool = False, **options: Any
) -> dict[str, Any]:
    """Trains into the run folder `out`, evaluates, and returns the summary.

    `options` are the fields of `TrainOptions`, `LocalOptions` and the method's own options. With
    `resume`, those left out are the run's.
    """
    earlier = _existing_run(Path(out), resume)
    dataset = open_dataset(Path(data), options, earlier.dataset_if_there() if earlier else None)
    with trained(dataset, Path(out), resume, options) as (run, evaluator):
        summary = _summary(run, evaluator)
        run.write_summary(summary)
        return summary


@contextlib.contextmanager
def trained(
    dataset: Dataset, path: Path, resume: bool, options: dict[str, Any]
) -> Iterator[tuple[Run, Evaluator]]:
    """Runs the rounds that are left. In the block the run is still locked, and its runtime open."""
    files = (name for name in ("public_data", "server_data") if options.get(name))
    options = options | {name: Path(options[name]).resolve() for name in files}
    with contextlib.ExitStack() as stack:
        run = _existing_run(path, resume)
        # A new run takes this empty folder's place. Until then its lock keeps a second one out.
        stack.enter_context(run.lock() if run else folders.locked(path))
        if run:
            config = RunConfig.of(dataset, resuming.options_of(run, options))
        else:
            config = RunConfig.of(dataset, continuing.inherited_options(options, dataset))
        checkpoint = resuming.resumable(run, config) if run else None
        sites = stack.enter_context(at_sites.connected(dataset, config.train, run))
        stack.enter_context(devices.open_runtime(config.train))
        # Blocks round differently, so a run that began without them goes on without them.
        stack.enter_context(runtime.allowing_blocks(not run or "client_blocks" in run.manifest))
        server, method, store = set_up(config, run, path)
        stack.enter_context(runtime.serving(store, None))  # Ray's workers have no run to open yet
        evaluator = evaluator_for(server, _predictor_spec(config, method, run))
        if config.train.private:
            evaluator = PrivateEvaluator(server, evaluator, path)
        driver = Driver(method, server.encoder, evaluator, config.train)
        if run:
            run.amend({"options": config.flat(), "dataset": link_to(dataset, path)})
            resuming.warn_of_another_machine(
                run, devices.describe(method.setting.training.strategy)
            )
        else:
            folders.remove_drafts(path.resolve().parent, of=path.resolve().name)
            run = _create_run(path, server, config, method, evaluator, driver)
            stack.enter_context(run.lock())
        stack.enter_context(workers.serving(store, run, config.train.cache_megabytes))
        checkpoint = checkpoint or run.last_checkpoint()
        announce(config, method)
        if ledger := run.ledger():
            warn_of_uncovered_rows(dataset)
            fit_to_budget(run, ledger, checkpoint.round)
        with sites.training(run) if sites else contextlib.nullcontext():
            driver.finish(run, checkpoint)
        continuing.record_known_clients(run, method, config.train)
        yield run, evaluator


def evaluate(run: str | PathLike[str], **options: Any) -> dict[str, Any]:
    """Evaluates a run's model. `options` are the fields of `EvaluateOptions`."""
    (settings,) = parse_options(options, EvaluateOptions)
    found = Run(Path(run))
    with found.lock(), devices.open_runtime(settings), contextlib.ExitStack() as stack:
        server, ledger = workers.server_data_of(found, settings.cache_megabytes), found.ledger()
        if ledger and settings.diagnostics and not settings.exact:
            raise InputError("--diagnostics reads clients' rows without noise. Pass --exact too.")
        store = workers.open_store(found.path, settings.cache_megabytes, server)
        if sites := stack.enter_context(at_sites.connected(server.dataset, settings, found)):
            store = sites.open(server, found.manifest["options"])
        stack.enter_context(workers.serving(store, found, settings.cache_megabytes))
        evaluator, asked = evaluator_for(server, found.manifest["predictor"]), {}
        if ledger and not settings.exact:
            evaluator = PrivateEvaluator(server, evaluator, found.path)
        if settings.target_accuracy is not None:
            history = found.last_checkpoint().history
            asked["target"] = cost_of_reaching(history, settings.target_accuracy)
        if settings.diagnostics:
            asked["diagnostics"] = diagnose(found)
        summary = {**_summary(found, evaluator), **asked}
        if ledger and settings.exact:
            summary["privacy"]["exact"] = True
        else:
            found.write_summary(summary)
        return summary


def _summary(run: Run, evaluator: Evaluator) -> dict[str, Any]:
    summary, sites = summarize(run, evaluator), at_sites.current()
    return sites.completed(summary) if sites else summary


def _existing_run(path: Path, resume: bool) -> Run | None:
    if resume and (path / folders.MANIFEST).exists() and (path / "checkpoints").exists():
        return Run(path)
    if folders.kind_of(path) == "run":
        folders.require_empty(path, "Pass --resume to continue it, or choose another --out.")
    folders.require_new_folder(path)
    return None


def _predictor_spec(config: RunConfig, method: Method, run: Run | None) -> dict[str, Any]:
    """Marks a predictor that takes a fitted adaptation. That of a run of format 1 takes none."""
    adapts = config.local.adapt and config.population.task == CLASSIFICATION
    if run:
        adapts = "adaptation" in run.manifest["predictor"]
    return method.describe_model().predictor | ({"adaptation": True} if adapts else {})


def _create_run(
    path: Path,
    server: ServerData,
    config: RunConfig,
    method: Method,
    evaluator: Evaluator,
    driver: Driver,
) -> Run:
    dataset, frozen, protocols = server.dataset, server.encoder.frozen, evaluator.protocols()
    if not protocols:
        raise InputError(f"{dataset.path} has no rows to test on. Partition it into fewer clients.")
    if config.train.test_by_round and "global_test" not in protocols:
        raise InputError(f"{config.train.method} has no global_test. Leave out --test_by_round.")
    if config.train.patience and not evaluator.validation_rows:
        raise InputError(
            f"--patience needs validation rows, and {config.train.method} has none in "
            f"{dataset.path}. Partition with --validation_share 0.1."
        )
    description = method.describe_model()
    manifest = {
        "options": config.flat(),
        "dataset": link_to(dataset, path),
        "protocol": method.protocol if method.protocol in protocols else protocols[0],
        "predictor": _predictor_spec(config, method, None),
        "models": {name: dataclasses.asdict(own) for name, own in method.setting.specs.items()},
        "plan": method.setting.plan,
        # So that exporting needs no dataset.
        **{key: dataset.manifest[key] for key in ("label", "classes", "decimal_commas")},
        "task": dataset.manifest.get("task"),
        "features": server.encoder.features,
        "encoder": frozen and dataclasses.asdict(frozen.spec),
        "server_examples": sum(dataset.pools[name]["examples"] for name in SERVER_POOLS),
        "server_rows_from_clients": dataset.server_rows_from_clients,
        "public_data_sha256": resuming.public_checksum(config),
        "client_blocks": True,
        "environment": devices.describe(method.setting.training.strategy),
        **({"run_id": sites.run_id} if (sites := at_sites.current()) else {}),
    }
    state, fixed = method.initialize(), description.fixed
    fixed = {**fixed, "encoder": frozen.parameters} if frozen else fixed
    row = driver.first_row(state)
    if config.train.patience and row.get(f"validation_{config.train.metric}") is None:
        _log.warning(
            "The validation rows give no %s, so the run won't stop early.", config.train.metric
        )
    return Run.create(
        path,
        manifest,
        start=method.setting.starts,
        fixed=fixed,
        state=state,
        row=row,
        clients=len(config.population.ids),
        versioned=method.versioned_rows(state),
    )
