"""`train` and `evaluate`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from keras_models.options import InputError, deal_options
from pipelines.data.dataset import SERVER_POOLS, Dataset
from pipelines.training import devices
from pipelines.training.diagnostics import diagnose
from pipelines.training.driver import Driver
from pipelines.training.encoding import stored_encoder
from pipelines.training.evaluator import Evaluator, evaluator_for
from pipelines.training.feed import Feed
from pipelines.training.job import Job
from pipelines.training.options import FREE_ON_RESUME, EvaluateOptions
from pipelines.training.run import Run, link_to
from pipelines.training.setup import announce, set_up
from pipelines.training.summary import cost_of_reaching, summarize
from tff_algos.method import Method
from tfx_artifacts import folders


def train(
    data: str | PathLike[str], out: str | PathLike[str], *, resume: bool = False, **options: Any
) -> dict[str, Any]:
    """Trains into the run folder `out`, evaluates, and returns the summary.

    `options` are the fields of `TrainOptions`, `LocalOptions` and the method's own options. With
    `resume`, those left out are the run's.
    """
    with trained(Dataset(Path(data)), Path(out), resume, options) as (run, evaluator):
        summary = summarize(run, evaluator)
        run.write_summary(summary)
        return summary


@contextlib.contextmanager
def trained(
    dataset: Dataset, path: Path, resume: bool, options: dict[str, Any]
) -> Iterator[tuple[Run, Evaluator]]:
    """Runs the rounds that are left. In the block the run is still locked, and its runtime open."""
    if options.get("public_data"):
        options = {**options, "public_data": Path(options["public_data"]).resolve()}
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
        feed, method = set_up(dataset, job, run)
        evaluator = evaluator_for(feed, method.predictor_spec())
        driver = Driver(method, feed, evaluator, job.train)
        if run:
            run.amend({"options": job.flat(), "dataset": link_to(dataset, path)})
        else:
            run = _create_run(path, feed, job, method, evaluator, driver)
            stack.enter_context(run.lock())
        announce(job, method)
        driver.finish(run)
        yield run, evaluator


def evaluate(run: str | PathLike[str], **options: Any) -> dict[str, Any]:
    """Evaluates a run's last checkpoint. `options` are the fields of `EvaluateOptions`."""
    (settings,) = deal_options(options, EvaluateOptions)
    found = Run(Path(run))
    with found.lock(), devices.open_runtime(settings):
        feed = Feed(found.dataset(), settings.cache_megabytes, encoder=stored_encoder(found))
        asked = {}
        if settings.target_accuracy is not None:
            history = found.last_checkpoint().history
            asked["target"] = cost_of_reaching(history, settings.target_accuracy)
        if settings.diagnostics:
            asked["diagnostics"] = diagnose(found, feed.dataset)
        summary = {**summarize(found, evaluator_for(feed, found.manifest["predictor"])), **asked}
        found.write_summary(summary)
        return summary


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


def _create_run(
    path: Path, feed: Feed, job: Job, method: Method, evaluator: Evaluator, driver: Driver
) -> Run:
    dataset, frozen, protocols = feed.dataset, feed.encoder.frozen, evaluator.protocols()
    if not protocols:
        raise InputError(f"{dataset.path} has no rows to test on. Partition it into fewer clients.")
    if job.train.test_by_round and "global_test" not in protocols:
        raise InputError(f"{job.train.method} has no global_test. Leave out --test_by_round.")
    manifest = {
        "options": job.flat(),
        "dataset": link_to(dataset, path),
        "protocol": method.protocol if method.protocol in protocols else protocols[0],
        "predictor": method.predictor_spec(),
        "models": {name: dataclasses.asdict(own) for name, own in method.setting.specs.items()},
        # So that exporting needs no dataset.
        **{key: dataset.manifest[key] for key in ("label", "classes", "decimal_commas")},
        "features": feed.encoder.features,
        "encoder": frozen and dataclasses.asdict(frozen.spec),
        "server_examples": sum(dataset.pools[name]["examples"] for name in SERVER_POOLS),
        "public_data_sha256": _public_checksum(job),
        "environment": devices.describe(method.setting.training.strategy),
    }
    state, fixed = method.initialize(), method.fixed_parameters()
    fixed = {**fixed, "encoder": frozen.parameters} if frozen else fixed
    row = driver.first_row(state)
    return Run.create(
        path, manifest, start=method.setting.starts, fixed=fixed, state=state, row=row
    )
