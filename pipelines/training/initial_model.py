"""Loads and pretrains the models that a run starts from. All methods get the same ones."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.architectures.names import AS_IS, Name, is_file
from keras_models.architectures.spec import ModelSpec
from keras_models.base.errors import InputError
from keras_models.core.network import Network
from keras_models.core.structures import Weights
from keras_models.predictors.base import Parameters
from keras_models.predictors.registry import build_predictor
from keras_models.predictors.single import SingleModel
from keras_models.tasks.metrics import CLASSIFICATION, METRICS, task_kind
from pipelines.clients.cache import byte_cache
from pipelines.data.dataset import Dataset
from pipelines.evaluation.protocols import SharedEvaluator
from pipelines.loading.models import load_model, own_model, with_weights_of
from pipelines.loading.server_data import ServerData
from pipelines.loading.trained_model import TrainedModel, trained_model
from pipelines.options.training import TrainOptions
from pipelines.runs.run import Run
from pipelines.training.devices import Devices
from tff_algos.aggregators.factory import Aggregation
from tff_algos.core.tracing import key_of
from tff_algos.server.pretraining import pretrain

_pretrained_before = byte_cache(100_000_000)  # the methods of a comparison share their start
_log = logging.getLogger("fedweave")


class InitialModel(NamedTuple):
    spec: ModelSpec
    weights: Weights


def model_of(init: str) -> str:
    """Returns the name of the architecture that `--init` holds."""
    return init if is_file(init) else _earlier(init).spec["model"]["name"]


def task_settings(dataset: Dataset, options: TrainOptions) -> dict[str, Any] | None:
    """Returns the `task` of a `ModelSpec`. Classification with its usual loss needs none."""
    kind = task_kind(dataset.manifest)
    settings = {} if kind == CLASSIFICATION else dataset.manifest["task"]
    return {**settings, "kind": kind, "loss": options.loss} if options.loss else settings or None


def make_initial_models(
    names: list[str], server: ServerData, options: TrainOptions, devices: Devices
) -> dict[str, InitialModel]:
    if options.init and options.model not in names:
        raise InputError(
            f"--init is for --model, and {options.model} is none of this run's: {', '.join(names)}."
        )
    # All are built before any is pretrained, so that a mistake shows at once.
    given = {name: options.init if name == options.model else None for name in names}
    built = {name: _build(name, init, server, options) for name, init in given.items()}
    if options.model in built:
        Aggregation(options).check_statistics(built[options.model][1].weight_spec.statistics)
    strategy, starts = devices.assign(network.weight_spec for _, network in built.values()), {}
    for name, (spec, network) in built.items():
        weights = (
            network.get_weights()
            if given[name] or name.startswith(AS_IS)
            else _pretrained(name, network, server, options, strategy)
        )
        starts[name] = InitialModel(spec, weights)
    return starts


def _build(
    name: str, init: str | None, server: ServerData, options: TrainOptions
) -> tuple[ModelSpec, Network]:
    spec = server.encoder.spec_of(name, len(server.dataset.classes))
    task = {**(task_settings(server.dataset, options) or {}), **(spec.task or {})}
    spec = dataclasses.replace(spec, task=task or None)
    if not init:
        spec, model = load_model(spec, options)
        return spec, Network(model)
    if is_file(init):
        source, known = own_model(Name.parse(init), dataclasses.replace(spec, name=init), options)
    else:
        earlier = _earlier(init)
        _compare_data(earlier.run, server)
        earlier.predictor.network.set_weights(earlier.parameters.model)
        source, known = earlier.predictor.network.model, ModelSpec.from_json(earlier.spec["model"])
    config = (known if known.name == name else load_model(spec, options)[0]).config
    spec = dataclasses.replace(spec, config=config, pixels=known.pixels)
    return spec, Network(with_weights_of(source, spec, options.seed, init))


def _earlier(path: str) -> TrainedModel:
    run = Run(Path(path))
    if type(build_predictor({**run.manifest["predictor"], "adaptation": False})) not in (
        SingleModel,
        dict,
    ):
        raise InputError(
            f"--init needs a run with one model, and {path} is of "
            f"{run.manifest['options']['method']}. Pass one such as fedavg's, or a .keras file."
        )
    return trained_model(run)


def _compare_data(run: Run, server: ServerData) -> None:
    def meanings(features: list[dict[str, Any]]) -> list[Any]:
        return [(one["input"], one.get("vocabulary"), one.get("flag_missing")) for one in features]

    classes = run.manifest["classes"]
    if meanings(run.manifest["features"]) != meanings(server.dataset.features):
        _log.warning("%s was trained on other columns or categories than these.", run.path)
    before, now = run.manifest["task"], server.dataset.manifest["task"]
    if any(before.get(key) != now.get(key) for key in ("mean", "scale")):
        _log.warning("%s had other targets, so its predictions start on another scale.", run.path)
    if classes != server.dataset.classes and len(classes) == len(server.dataset.classes):
        _log.info("%s has other classes, but as many, so its head is kept.", run.path)


def _pretrained(
    name: str,
    network: Network,
    server: ServerData,
    options: TrainOptions,
    strategy: tf.distribute.Strategy | None,
) -> Weights:
    """Pretrains, and returns the weights that score best on the server's validation rows."""
    rows, parsed = server.dataset.pools["pretrain"], Name.parse(name)
    if not rows["examples"] or not options.pretrain_steps:
        _log.info("%s starts %s.", name, "untrained" if parsed.kind == "built_in" else "as it is")
        return network.get_weights()
    _log.info("Pretraining %s on the server's %s examples.", name, f"{rows['examples']:,}")
    pretrain_once = functools.partial(_best_stage, parsed, network, server, options, strategy)
    data = server.dataset.manifest["fingerprint"], np.asarray(server.rows("pretrain")[0])
    settings = options.pretrain_steps, options.seed, options.metric, strategy
    key = key_of((network, network.get_weights(), data, settings))
    return _pretrained_before(key, pretrain_once) if key else pretrain_once()


def _best_stage(
    parsed: Name,
    network: Network,
    server: ServerData,
    options: TrainOptions,
    strategy: tf.distribute.Strategy | None,
) -> Weights:
    evaluator = SharedEvaluator(server, SingleModel(network, adapt=False))
    parts = server.parts("validation")
    fixed = {"label_mix": np.full(network.classes, 1 / network.classes, np.float32)}
    x, y = server.rows("pretrain")
    best, best_score = network.get_weights(), -np.inf
    metric = METRICS[str(options.metric)]
    for weights in pretrain(
        network,
        x,
        y,
        steps=options.pretrain_steps,
        seed=options.seed,
        strategy=strategy,
        rate=parsed.adam_rate,
    ):
        scores = evaluator.at_server(Parameters(weights, fixed), parts) if parts else {}
        score = metric.sign * (scores.get(str(options.metric)) or 0)
        if score >= best_score:  # of equals, the later
            best, best_score = weights, score
    return best
