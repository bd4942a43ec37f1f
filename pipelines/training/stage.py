"""Trains a run on a federation: creates or resumes its folder, and runs the remaining rounds."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_models.base import live
from keras_models.base.errors import InputError
from keras_models.base.options import option_value
from keras_models.tasks.registry import task_class
from pipelines.data.dataset import SERVER_POOLS, Dataset
from pipelines.evaluation.protocols import Evaluator, named_predictor
from pipelines.evaluation.summary import summarize
from pipelines.loading.server_data import ServerData
from pipelines.options.training import FREE_ON_RESUME
from pipelines.privacy import preprocessing
from pipelines.privacy.budget import fit_to_budget, warn_of_uncovered_rows
from pipelines.privacy.evaluation import PrivateEvaluator
from pipelines.privacy.view import Known
from pipelines.runs import provenance
from pipelines.runs.carried import CarriedDataset
from pipelines.runs.checkpoint import Checkpoint
from pipelines.runs.run import Run, link_to
from pipelines.training import carrying, devices, setup, text_lengths
from pipelines.training.averaging import latest
from pipelines.training.config import RunConfig, parse_training_options
from pipelines.training.driver import Driver
from pipelines.training.federation import Federation
from tff_algos import runtime
from tff_algos.templates.method import Method
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave.training")


def train_and_evaluate(
    federation: Federation, path: Path, resume: bool, options: dict[str, Any]
) -> dict[str, Any]:
    """Trains the run at `path` to its end, and writes and returns its summary."""
    with trained(federation, path, resume, options) as (run, evaluator):
        summary = federation.completed(summarize(run, evaluator))
        run.write_summary(summary)
        return summary


@contextlib.contextmanager
def trained(
    federation: Federation, path: Path, resume: bool, options: dict[str, Any]
) -> Iterator[tuple[Run, Evaluator]]:
    """Trains the run at `path` to its end, and yields it with its evaluator. Inside the `with`
    block the run is still locked, and its clients can still be reached."""
    run = existing_run(path, resume)
    with contextlib.ExitStack() as stack:
        # A new run replaces an empty folder, whose lock keeps other processes out until then.
        stack.enter_context(run.lock() if run else folders.locked(path))
        config = _configure(federation, run, options)
        checkpoint = _checkpoint_to_resume(run, config) if run else None

        stack.enter_context(federation.connected(config.train, path))
        server, method = (
            setup.stored_method(config, run) if run else setup.new_method(config, federation)
        )
        clients = federation.clients(server, config.flat(), method)
        stack.enter_context(runtime.serving(clients, None))  # Ray's workers have no run to open yet
        predictor = run.manifest["predictor"] if run else _predictor_spec(config, method)
        evaluator = Evaluator(server, named_predictor(predictor))
        if config.train.private:
            evaluator = PrivateEvaluator(evaluator, path)
        driver = Driver(federation, method, evaluator, config.train, server.encoder.weights)

        if run:
            run.amend({"options": config.flat(), "dataset": link_to(config.dataset, path)})
        else:
            manifest = _manifest(path, config, server, method, evaluator)
            run = _create_run(path, manifest | federation.manifest_entries, config, server, driver)
            stack.enter_context(run.lock())
        stack.enter_context(setup.serving(clients, run, config.train.cache_megabytes))

        checkpoint = checkpoint or run.checkpoint(0)
        _announce(run, config, method, federation)
        if ledger := run.ledger():
            warn_of_uncovered_rows(config.dataset)
            fit_to_budget(run, ledger, checkpoint.round)
        driver.finish(run, checkpoint)
        setup.store_method_arrays(run, method)
        yield run, evaluator


def existing_run(path: Path, resume: bool) -> Run | None:
    """Returns the run to resume, or None if a new run may be written at `path`."""
    if resume and (path / folders.MANIFEST).exists() and (path / "checkpoints").exists():
        return Run(path)
    if folders.kind_of(path) == "run":
        folders.require_empty(path, "Pass --resume to continue it, or choose another --out.")
    folders.require_new_folder(path)
    return None


def _configure(federation: Federation, run: Run | None, options: dict[str, Any]) -> RunConfig:
    # Paths are stored whole, so that the run can be resumed from any folder. The file that
    # `--init` may name is different: it is read only once, and its name is the model's.
    paths = [name for name in ("public_data", "server_data") if options.get(name)]
    if options.get("init") and Path(options["init"]).is_dir():
        paths.append("init")
    options = options | {name: Path(options[name]).resolve() for name in paths}
    dataset = federation.dataset
    if run:
        _require_same_data(run, dataset)
        return RunConfig.of(run.view_of(dataset), options_of(run, options), Known.of(run))
    provenance.require_unseen(dataset, options)
    if options.get("init") and not parse_training_options(options).train.private:
        dataset = carrying.continued(dataset, str(options["init"]))
    options = setup.inherited_options(options, dataset)
    config = RunConfig.of(dataset, options)  # so that a mistake in them costs no budget
    if not config.train.private:
        return config
    if config.train.protects_people and options.get("batch_size"):
        raise InputError(
            "--privacy_unit person samples each step's people, so --sampling_rate replaces "
            "--batch_size. Leave that out."
        )
    with federation.holders(config.flat()) as holders:
        known = preprocessing.learn(dataset, config.train, config.flat(), holders)
    return RunConfig.of(dataset, options, known).with_budget(dataset, known)


def _predictor_spec(config: RunConfig, method: Method) -> dict[str, Any]:
    """Describes a new run's predictor. With `--adapt`, it takes a fitted adaptation too."""
    adapts = config.local.adapt and task_class(config.population.task).has_classes
    return method.describe_model().predictor | ({"adaptation": True} if adapts else {})


def _manifest(
    path: Path, config: RunConfig, server: ServerData, method: Method, evaluator: Evaluator
) -> dict[str, Any]:
    """Returns a new run's manifest. Raises if the dataset lacks rows that the options need."""
    dataset, frozen, protocols = server.dataset, server.encoder.frozen, evaluator.protocols()
    if not protocols:
        raise InputError(f"{dataset.path} has no rows to test on. Partition it into fewer clients.")
    if config.train.test_by_round and "global_test" not in protocols:
        raise InputError(f"{config.train.method} has no global_test. Leave out --test_by_round.")
    if config.train.patience and not evaluator.validation_rows:
        source = "--server_data FILE" if config.train.private else "--validation_share 0.1"
        raise InputError(
            f"--patience needs validation rows, and {config.train.method} has none in "
            f"{dataset.path}. Partition with {source}."
        )
    return {
        "options": config.flat(),
        "dataset": link_to(dataset, path),
        "protocol": method.protocol if method.protocol in protocols else protocols[0],
        "predictor": _predictor_spec(config, method),
        "models": {name: dataclasses.asdict(spec) for name, spec in method.setting.specs.items()},
        "plan": method.setting.plan,
        "choice": None,  # how `train` chose the options, if no method was named
        # These are copied so that exporting needs no dataset.
        **{key: dataset.manifest[key] for key in ("label", "classes", "decimal_commas", "task")},
        "features": server.encoder.features,
        **({"carried": dataset.carried} if isinstance(dataset, CarriedDataset) else {}),
        "left_out": dataset.manifest["left_out"],
        **provenance.learnt_from(config.dataset, config.flat()),
        "encoder": frozen and dataclasses.asdict(frozen.spec),
        "server_examples": sum(dataset.pools[name]["examples"] for name in SERVER_POOLS),
        "server_rows_from_clients": dataset.manifest["server_rows_from_clients"],
        "public_data_sha256": _public_checksum(config),
        "environment": devices.describe(method.setting.training.strategy),
    }


def _create_run(
    path: Path, manifest: dict[str, Any], config: RunConfig, server: ServerData, driver: Driver
) -> Run:
    """Scores the initial model, and writes the run with it as round 0."""
    method, frozen = driver.method, server.encoder.frozen
    state, fixed = driver.first_state(), method.describe_model().fixed
    folders.remove_drafts(path.resolve().parent, of=path.resolve().name)
    return Run.create(
        path,
        manifest,
        start=method.setting.starts,
        fixed={**fixed, "encoder": frozen.parameters} if frozen else fixed,
        state=state,
        row=driver.first_row(state),
        account=config.account,
        versioned=method.versioned_rows(latest(state)),
    )


def _announce(run: Run, config: RunConfig, method: Method, federation: Federation) -> None:
    """Logs where the clients train, and which of the method's options are not at their defaults."""
    environment = devices.describe(method.setting.training.strategy)
    if changes := _differences(run.manifest["environment"], environment):
        _log.warning("The last bits may differ from an uninterrupted run's: %s.", changes)
    place = " and ".join(environment["devices"])
    if config.train.runtime == "ray":
        place = f"Ray, at {config.train.ray_address or 'this machine'}"
    changed = "; ".join(
        f"{name}={option_value(value)}"
        for name, value in vars(config.method_options).items()
        if value != getattr(type(config.method_options), name)
    )
    title = f"{config.train.method} ({changed})" if changed else config.train.method
    _log.info("Training %s on %s.", title, ", ".join(federation.dataset.training_sites) or place)
    if note := text_lengths.cut_note(config.dataset, config.train):
        _log.warning("%s", note)
    if config.train.secure_sum and federation.is_simulated:
        _log.info("A simulation does the arithmetic of a secure sum, but masks nothing.")


def options_of(run: Run, passed: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that were passed, and the run's stored value for each other one."""
    stored = run.manifest["options"]
    _require_same(run, stored, {"method": passed.get("method", stored["method"])})
    options = stored | passed
    if "runtime" in passed:  # another runtime has no use for the stored address
        options["ray_address"] = passed.get("ray_address")
    if stored["init"] and Path(stored["init"]).resolve() == options["init"]:
        options["init"] = stored["init"]  # the same folder, however it is spelt
    if live.without_weights(str(options["model"])) == live.without_weights(stored["model"]):
        options["model"] = stored["model"]  # a script builds it again, with other random weights
    return options


def _require_same_data(run: Run, dataset: Dataset) -> None:
    link = run.manifest["dataset"]
    if dataset.manifest["fingerprint"] != link["fingerprint"]:
        raise InputError(
            f"Can't resume {run.path}: it was trained on other data, {link['path']}. Pass that "
            "dataset, or choose another --out."
        )


def _checkpoint_to_resume(run: Run, config: RunConfig) -> Checkpoint:
    """Returns the checkpoint to resume from. Raises if the options have changed."""
    stored, asked = run.manifest["options"], config.flat()
    if stored["epsilon"] and asked["epsilon"] and asked["epsilon"] > stored["epsilon"]:
        del asked["epsilon"]  # the noise stays, so a larger budget only allows more rounds
    _require_same(run, stored, asked)
    if _public_checksum(config) != run.manifest["public_data_sha256"]:
        raise InputError(
            f"Can't resume {run.path}: {config.train.public_data} has changed. Restore it."
        )
    checkpoint = run.checkpoint_to_resume()
    if (done := checkpoint.round) > config.train.rounds:
        raise InputError(
            f"{run.path} has done {done} rounds already. Pass --rounds {done} or more."
        )
    return checkpoint


def _public_checksum(config: RunConfig) -> str | None:
    return folders.sha256_of(Path(config.train.public_data)) if config.train.public_data else None


def _require_same(run: Run, stored: dict[str, Any], asked: dict[str, Any]) -> None:
    fixed = {name: value for name, value in asked.items() if name not in FREE_ON_RESUME}
    if changes := _differences(stored, fixed):
        raise InputError(f"Can't resume {run.path}: {changes}. Match it, or choose another --out.")


def _differences(there: dict[str, Any], here: dict[str, Any]) -> str:
    return "; ".join(
        f"{name} is {there[name]} there and {value} here"
        for name, value in here.items()
        if there.get(name, value) != value
    )
