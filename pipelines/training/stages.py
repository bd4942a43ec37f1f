"""`train` and `evaluate`."""

import contextlib
import dataclasses
import logging
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.architectures import ModelSpec
from keras_models.network import Network
from keras_models.options import InputError, deal_options, option_value
from pipelines.data.dataset import SERVER_POOLS, Dataset
from pipelines.training import devices
from pipelines.training.driver import Driver
from pipelines.training.evaluator import AnyEvaluator, evaluator_for
from pipelines.training.feed import Feed
from pipelines.training.job import Job
from pipelines.training.options import FREE_ON_RESUME, RuntimeOptions
from pipelines.training.run import Run, link_to
from pipelines.training.start import starting_weights
from pipelines.training.summary import summarize
from tff_algos.method import Method, Setting
from tfx_artifacts import arrays, folders

_log = logging.getLogger("fedweave")


def train(
    data: str | PathLike[str], out: str | PathLike[str], *, resume: bool = False, **options: Any
) -> dict[str, Any]:
    """Trains into the run folder `out`, evaluates, and returns the summary.

    `options` are the fields of `TrainOptions`, `LocalOptions` and the method's own options. With
    `resume`, those left out are the run's.
    """
    dataset, path = Dataset(Path(data)), Path(out)
    if options.get("public_data"):
        options["public_data"] = str(Path(options["public_data"]).resolve())
    with contextlib.ExitStack() as stack:
        run = _existing_run(path, resume)
        if run:
            stack.enter_context(run.lock())
            options = {**run.manifest["options"], **options}
            _require_same(run, {"method": options["method"]})
        job = Job.of(dataset, options)
        if run:
            _require_resumable(run, dataset, job)
        stack.enter_context(devices.open_runtime(job.train))
        feed, method = _prepare(dataset, job, run)
        evaluator = evaluator_for(feed, method.predictor_spec())
        driver = Driver(method, feed, evaluator, job.train)
        if run:
            run.amend({"options": job.flat(), "dataset": link_to(dataset, path)})
        else:
            run = _create_run(path, dataset, job, method, evaluator, driver)
            stack.enter_context(run.lock())
        driver.finish(run)
        return summarize(run, evaluator)


def evaluate(run: str | PathLike[str], **options: Any) -> dict[str, Any]:
    """Evaluates a run's last checkpoint. `options` are the fields of `RuntimeOptions`."""
    (settings,) = deal_options(options, RuntimeOptions)
    found = Run(Path(run))
    with found.lock(), devices.open_runtime(settings):
        feed = Feed(found.dataset(), settings.cache_megabytes)
        return summarize(found, evaluator_for(feed, found.manifest["predictor"]))


def _existing_run(path: Path, resume: bool) -> Run | None:
    is_run = folders.kind_of(path) == "run"
    if is_run and resume:
        return Run(path)
    if is_run:
        folders.require_vacant(path, "Pass --resume to continue it, or choose another --out.")
    folders.require_new_folder(path)
    return None


def _require_same(run: Run, options: dict[str, Any]) -> None:
    stored = run.manifest["options"]
    changes = [
        f"{name} is {stored[name]} there and {value} here"
        for name, value in options.items()
        if name not in FREE_ON_RESUME and stored.get(name, value) != value
    ]
    if changes:
        raise InputError(
            f"Can't resume {run.path}: {'; '.join(changes)}. Match it, or choose another --out."
        )


def _require_resumable(run: Run, dataset: Dataset, job: Job) -> None:
    if dataset.manifest["fingerprint"] != run.manifest["dataset"]["fingerprint"]:
        raise InputError(
            f"Can't resume {run.path}: it was trained on other data, "
            f"{run.manifest['dataset']['path']}. Pass that dataset, or choose another --out."
        )
    _require_same(run, job.flat())
    if _public_checksum(job) != run.manifest["public_data_sha256"]:
        raise InputError(
            f"Can't resume {run.path}: {job.train.public_data} has changed. Restore it."
        )
    if (done := run.last_checkpoint().round) > job.train.rounds:
        raise InputError(
            f"{run.path} has done {done} rounds already. Pass --rounds {done} or more."
        )


def _public_checksum(job: Job) -> str | None:
    return folders.sha256_of(Path(job.train.public_data)) if job.train.public_data else None


def _prepare(dataset: Dataset, job: Job, run: Run | None) -> tuple[Feed, Method]:
    strategy = devices.choose_strategy(job.train.strategy, job.train.runtime)
    feed = Feed(dataset, job.train.cache_megabytes)
    model = ModelSpec(job.train.model, feed.encoder.shape, len(dataset.classes))
    names = job.method_class.models(job.own, model.name)
    specs = {name: dataclasses.replace(model, name=name) for name in names}
    weight_specs = {name: Network(spec.build()).weight_spec for name, spec in specs.items()}
    public = feed.read_file(Path(job.train.public_data)) if job.train.public_data else None

    def server_rows(pool: str) -> Any:
        if pool == "public" and public is not None:
            return public, None
        x, y = feed.read(*dataset.pools[pool]["parts"])
        return x, None if pool == "public" else y

    used = " and ".join(devices.describe(strategy)["devices"])
    chosen = {
        name: value
        for name, value in vars(job.own).items()
        if value != getattr(type(job.own), name)
    }
    own = "; ".join(f"{name}={option_value(value)}" for name, value in chosen.items())
    _log.info("Training %s%s on %s.", job.train.method, f" ({own})" if own else "", used)
    if run:
        starts = arrays.load(run.start_file, weight_specs)
    else:
        starts = {
            name: starting_weights(feed, spec, job.train, strategy) for name, spec in specs.items()
        }
    setting = Setting(
        population=job.population,
        model=model,
        starts=starts,
        server_rows=server_rows,
        metric=job.train.metric,
        local=job.local,
        clients_per_round=job.train.clients_per_round,
        seed=job.train.seed,
        strategy=strategy,
    )
    return feed, job.method_class(setting, job.own)


def _create_run(
    path: Path, dataset: Dataset, job: Job, method: Method, evaluator: AnyEvaluator, driver: Driver
) -> Run:
    protocols = evaluator.protocols()
    if not protocols:
        raise InputError(f"{dataset.path} has no rows to test on. Partition it into fewer clients.")
    manifest = {
        "options": job.flat(),
        "dataset": link_to(dataset, path),
        "protocol": method.protocol if method.protocol in protocols else protocols[0],
        "predictor": method.predictor_spec(),
        # So that exporting needs no dataset.
        **{
            key: dataset.manifest[key] for key in ("label", "classes", "features", "decimal_commas")
        },
        "server_examples": sum(dataset.pools[name]["examples"] for name in SERVER_POOLS),
        "public_data_sha256": _public_checksum(job),
        "environment": devices.describe(method.setting.strategy),
    }
    state, fixed = method.initialize(), method.fixed_parameters()
    row = driver.first_row(state)
    return Run.create(
        path, manifest, start=method.setting.starts, fixed=fixed, state=state, row=row
    )
