"""Checks that a run can be resumed with this data and these options."""

import logging
from pathlib import Path
from typing import Any

from keras_models.base.errors import InputError
from pipelines.options.training import FREE_ON_RESUME
from pipelines.runs.checkpoint import Checkpoint
from pipelines.runs.run import Run, link_to
from pipelines.training.config import RunConfig
from tfx_artifacts.store import folders

_log = logging.getLogger("fedweave")


def options_of(run: Run, passed: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that were passed, and the run's stored value for each other one."""
    stored = run.manifest["options"]
    _require_same(run, stored, {"method": passed.get("method", stored["method"])})
    options = stored | passed
    if "runtime" in passed:  # another runtime has no use for the stored address
        options["ray_address"] = passed.get("ray_address")
    if stored["init"] and Path(stored["init"]).resolve() == options["init"]:
        options["init"] = stored["init"]  # the same folder, however it is spelt
    return options


def checkpoint_to_resume(run: Run, config: RunConfig) -> Checkpoint:
    """Returns the checkpoint to resume from. Raises if the data or the options have changed."""
    link = run.manifest["dataset"]
    if config.dataset.manifest["fingerprint"] != link["fingerprint"]:
        raise InputError(
            f"Can't resume {run.path}: it was trained on other data, {link['path']}. Pass that "
            "dataset, or choose another --out."
        )
    stored, asked = run.manifest["options"], config.flat()
    if stored["epsilon"] and asked["epsilon"] and asked["epsilon"] > stored["epsilon"]:
        del asked["epsilon"]  # the noise stays, so a larger budget only allows more rounds
    _require_same(run, stored, asked)
    if public_checksum(config) != run.manifest["public_data_sha256"]:
        raise InputError(
            f"Can't resume {run.path}: {config.train.public_data} has changed. Restore it."
        )
    run.ledger()  # a private run's must be whole
    checkpoint = run.checkpoint_to_resume()
    if (done := checkpoint.round) > config.train.rounds:
        raise InputError(
            f"{run.path} has done {done} rounds already. Pass --rounds {done} or more."
        )
    return checkpoint


def take_over(run: Run, config: RunConfig, environment: dict[str, Any]) -> None:
    """Stores the resumed run's options and dataset. Warns if this is another kind of machine."""
    run.amend({"options": config.flat(), "dataset": link_to(config.dataset, run.path)})
    if changes := _differences(run.manifest["environment"], environment):
        _log.warning("The last bits may differ from an uninterrupted run's: %s.", changes)


def public_checksum(config: RunConfig) -> str | None:
    return folders.sha256_of(Path(config.train.public_data)) if config.train.public_data else None


def _require_same(run: Run, stored: dict[str, Any], asked: dict[str, Any]) -> None:
    fixed = {name: value for name, value in asked.items() if name not in FREE_ON_RESUME}
    if changes := _differences(stored, fixed):
        raise InputError(f"Can't resume {run.path}: {changes}. Match it, or choose another --out.")


def _differences(there: dict[str, Any], here: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return list(value) if isinstance(value, tuple) else value

    return "; ".join(
        f"{name} is {there[name]} there and {value} here"
        for name, value in here.items()
        if plain(there.get(name, value)) != value
    )
