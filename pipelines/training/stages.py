"""`train` and `evaluate`."""

import contextlib
import dataclasses
import logging
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.architectures import MODEL_NAMES, ModelSpec
from keras_models.inference import build_predictor
from keras_models.network import Network
from keras_models.options import InputError, choose, deal_options
from pipelines.data.dataset import Dataset
from pipelines.training import devices
from pipelines.training.driver import Driver
from pipelines.training.evaluator import Evaluator
from pipelines.training.feed import Feed
from pipelines.training.options import FREE_ON_RESUME, RuntimeOptions, TrainOptions
from pipelines.training.registry import METHODS, load_method
from pipelines.training.run import Run, link_to
from pipelines.training.start import starting_weights
from pipelines.training.summary import summarize
from tff_algos.method import Method, Population, Setting
from tff_algos.options import LocalOptions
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
    with contextlib.ExitStack() as stack:
        run = _existing_run(path, resume)
        if run:
            stack.enter_context(run.lock())
            options = {**run.manifest["options"], **options}
            _require_same(run, {"method": options["method"]})
        job = _Job.of(dataset, options)
        if run:
            _require_resumable(run, dataset, job)
        stack.enter_context(devices.open_runtime(job.train))
        feed, method = _prepare(dataset, job, run)
        evaluator = Evaluator(feed, build_predictor(method.predictor_spec()))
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
        return summarize(found, Evaluator(feed, build_predictor(found.manifest["predictor"])))


@dataclasses.dataclass(frozen=True)
class _Job:
    """Options that are checked against each other and the data, with every default filled in."""

    method_class: type[Method]
    population: Population
    train: TrainOptions
    local: LocalOptions
    own: Any

    @classmethod
    def of(cls, dataset: Dataset, options: dict[str, Any]) -> "_Job":
        if not options.get("method"):
            raise InputError(f"Choose a method with --method: {', '.join(METHODS)}.")
        method_class = load_method(options["method"])
        train, local, own = deal_options(
            options, TrainOptions, LocalOptions, method_class.options_class
        )
        choose("model", train.model, MODEL_NAMES)
        if train.metric == "auc" and len(dataset.classes) != 2:
            raise InputError(
                f"--metric auc needs two classes, not {len(dataset.classes)}. Try macro_f1."
            )
        population = _population(dataset)
        return cls(
            method_class, population, train, local, method_class.settle(own, population, local)
        )

    def flat(self) -> dict[str, Any]:
        return {**vars(self.train), **vars(self.local), **vars(self.own)}


def _population(dataset: Dataset) -> Population:
    counts, anchors = dataset.label_counts(), dataset.numbers("anchor")
    held = [np.array(dataset.clients[anchor]["label_counts"])[counts > 0] for anchor in anchors]
    return Population(
        anchors=anchors,
        ordinary=dataset.numbers("train"),
        label_mix=((counts + 1) / (counts + 1).sum()).astype(np.float32),
        anchors_hold_every_label=bool(anchors and np.all(held)),
        server_has_data=dataset.pools["pretrain"]["examples"] > 0,
    )


def _existing_run(path: Path, resume: bool) -> Run | None:
    is_run = folders.kind_of(path) == "run"
    if is_run and resume:
        return Run(path)
    if is_run:
        folders.require_vacant(path, "Pass --resume to continue it, or choose another --out.")
    folders.require_vacant(path)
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


def _require_resumable(run: Run, dataset: Dataset, job: _Job) -> None:
    if dataset.manifest["fingerprint"] != run.manifest["dataset"]["fingerprint"]:
        raise InputError(
            f"Can't resume {run.path}: it was trained on other data, "
            f"{run.manifest['dataset']['path']}. Pass that dataset, or choose another --out."
        )
    _require_same(run, job.flat())
    if (done := run.last_checkpoint().round) > job.train.rounds:
        raise InputError(
            f"{run.path} has done {done} rounds already. Pass --rounds {done} or more."
        )


def _prepare(dataset: Dataset, job: _Job, run: Run | None) -> tuple[Feed, Method]:
    strategy = devices.choose_strategy(job.train.strategy, job.train.runtime)
    feed = Feed(dataset, job.train.cache_megabytes)
    model = ModelSpec(job.train.model, feed.encoder.shape, len(dataset.classes))
    weight_spec = Network(model.build()).weight_spec
    own = ", ".join(f"{name}={value}" for name, value in vars(job.own).items())
    used = " and ".join(devices.describe(strategy)["devices"])
    _log.info("Training %s%s on %s.", job.train.method, f" ({own})" if own else "", used)
    start = (
        arrays.load(run.start_file, weight_spec)
        if run
        else starting_weights(feed, model, job.train, strategy)
    )
    setting = Setting(
        population=job.population,
        model=model,
        start=start,
        server_inputs=lambda: feed.read(*dataset.pools["pretrain"]["parts"])[0],
        local=job.local,
        clients_per_round=job.train.clients_per_round,
        seed=job.train.seed,
        strategy=strategy,
    )
    return feed, job.method_class(setting, job.own)


def _create_run(
    path: Path, dataset: Dataset, job: _Job, method: Method, evaluator: Evaluator, driver: Driver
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
        **{key: dataset.manifest[key] for key in ("label", "classes", "features")},
        "server_examples": sum(
            dataset.pools[name]["examples"] for name in ("pretrain", "validation", "public")
        ),
        "environment": devices.describe(method.setting.strategy),
    }
    state, fixed = method.initialize(), method.fixed_parameters()
    row = driver.first_row(state)
    return Run.create(path, manifest, start=method.setting.start, fixed=fixed, state=state, row=row)
