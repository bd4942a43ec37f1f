"""The `join` command, which makes a personal model for a client that took no part in a run."""

import dataclasses
import logging
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from keras_models.base.errors import InputError, check_choice
from keras_models.base.options import parse_options
from keras_models.personalized.parts import client_state
from keras_models.tasks.registry import stored_task
from pipelines.data.dataset import labels_of, raw_inputs
from pipelines.data.unlabelled import read_unlabelled
from pipelines.deployment.export import write_export
from pipelines.loading.encoder import stored_encoder
from pipelines.loading.server_data import encode_table
from pipelines.loading.trained_model import stored_model
from pipelines.options.commands import JoinOptions
from pipelines.options.registry import load_method
from pipelines.options.training import RuntimeOptions, TrainOptions
from pipelines.runs.run import Run
from pipelines.training import devices
from tff_algos.client.context import RoundConfig
from tff_algos.core.examples import make_client
from tff_algos.options.local import LocalOptions
from tff_algos.templates.personal import PersonalMethod
from tfx_artifacts.export import saved_model

_log = logging.getLogger("fedweave")
_NEWCOMER = -1  # no client of a dataset has this number


def join(
    run: str | PathLike[str], input: str | PathLike[str], out: str | PathLike[str], **options: Any
) -> Path:
    """Trains a new client's private parts against a run's shared parts, and exports its model.

    Args:
        run: The folder of a run with personal models. It is not changed.
        input: The new client's labelled file.
        out: The folder in which the export's next version is written.
        **options: The command's other flags, such as `epochs`, `model` and `client`.

    Returns:
        The path of the new version.
    """
    (settings,) = parse_options(options, JoinOptions)
    finished, version = Run(Path(run)), saved_model.next_version(Path(out))
    manifest = finished.manifest
    method = load_method(manifest["options"]["method"])
    if not issubclass(method, PersonalMethod):
        raise InputError(
            f"The clients of {run} share their models, so a new one needs no training. Export the "
            "run, and predict with that."
        )
    names = [spec["name"] for spec in manifest["predictor"]["architectures"]]
    index = names.index(check_choice("model of this run", settings.model or names[-1], names))
    train, local, method_options = parse_options(
        manifest["options"], TrainOptions, LocalOptions, method.options_class
    )
    training = RoundConfig(dataclasses.replace(local, local_epochs=settings.epochs), train.seed)
    with devices.open_runtime(RuntimeOptions()):
        x, y = _read(Path(input), finished, settings)
        stored = stored_model(finished, finished.kept_checkpoint())
        models: Any = stored.predictor
        client = make_client((x, y), _NEWCOMER, models.network)
        _log.info("Training %s on %s examples.", names[index], f"{len(y):,}")
        personalize = method.build_personalization(method_options, models, training)
        start = client_state(index, stored.parameters.fixed["starts"][index])
        (state,) = personalize(stored.parameters.model, [client], [start])["state"]
    if not np.isfinite(state["weights"]).all():
        raise InputError(f"Training on {input} diverged. Try fewer --epochs, or another --model.")
    return write_export(stored.of_client(settings.client or Path(input).stem, state), version)


def _read(path: Path, run: Run, settings: JoinOptions) -> tuple[Any, np.ndarray]:
    manifest = run.manifest
    labelled, encoder = stored_task(manifest).has_labels, stored_encoder(run)
    table, shape = read_unlabelled(
        path, manifest, options=settings, test_split=False, labelled=labelled
    )
    if not labelled:
        return encoder.examples(raw_inputs(table, manifest["features"]), np.zeros(0))
    return encode_table(encoder, manifest["features"], table, shape), labels_of(
        table, manifest["features"]
    )
