"""The model that every method starts from, on one dataset and seed."""

import dataclasses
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
from pipelines.clients.store import Feed
from pipelines.evaluation.protocols import SharedEvaluator
from pipelines.loading.models import load_model, own_model, with_weights_of
from pipelines.options.training import TrainOptions
from pipelines.runs.run import Run
from pipelines.runs.trained_model import TrainedModel, trained_model
from pipelines.training.devices import Devices
from tff_algos.aggregators.factory import Aggregation
from tff_algos.server.pretraining import pretrain

_log = logging.getLogger("fedweave")


class InitialModel(NamedTuple):
    spec: ModelSpec
    weights: Weights


def model_of(init: str) -> str:
    """The name of the architecture that `--init` holds."""
    return init if is_file(init) else _earlier(init).spec["model"]["name"]


def make_initial_models(
    names: list[str], feed: Feed, options: TrainOptions, devices: Devices
) -> dict[str, InitialModel]:
    if options.init and options.model not in names:
        raise InputError(
            f"--init is for --model, and {options.model} is none of this run's: {', '.join(names)}."
        )
    # All are built before any is pretrained, so that a mistake shows at once.
    given = {name: options.init if name == options.model else None for name in names}
    built = {name: _build(name, init, feed, options) for name, init in given.items()}
    if options.model in built:
        Aggregation(options).check_statistics(built[options.model][1].weight_spec.statistics)
    strategy, starts = devices.assign(network.weight_spec for _, network in built.values()), {}
    for name, (spec, network) in built.items():
        weights = (
            network.get_weights()
            if given[name] or name.startswith(AS_IS)
            else _pretrained(name, network, feed, options, strategy)
        )
        starts[name] = InitialModel(spec, weights)
    return starts


def _build(
    name: str, init: str | None, feed: Feed, options: TrainOptions
) -> tuple[ModelSpec, Network]:
    spec = feed.encoder.spec_of(name, len(feed.dataset.classes))
    if not init:
        spec, model = load_model(spec, options)
        return spec, Network(model)
    if is_file(init):
        source, known = own_model(Name.parse(init), dataclasses.replace(spec, name=init), options)
    else:
        earlier = _earlier(init)
        _compare_data(earlier.run, feed)
        earlier.predictor.network.set_weights(earlier.parameters.model)
        source, known = earlier.predictor.network.model, ModelSpec.from_json(earlier.spec["model"])
    config = (known if known.name == name else load_model(spec, options)[0]).config
    spec = dataclasses.replace(spec, config=config, pixels=known.pixels)
    return spec, Network(with_weights_of(source, spec, options.seed, init))


def _earlier(path: str) -> TrainedModel:
    run = Run(Path(path))
    if type(build_predictor(run.manifest["predictor"])) not in (SingleModel, dict):
        raise InputError(
            f"--init needs a run with one model, and {path} is of "
            f"{run.manifest['options']['method']}. Pass one such as fedavg's, or a .keras file."
        )
    return trained_model(run)


def _compare_data(run: Run, feed: Feed) -> None:
    def meanings(features: list[dict[str, Any]]) -> list[Any]:
        return [(one["input"], one.get("vocabulary"), one.get("flag_missing")) for one in features]

    classes = run.manifest["classes"]
    if meanings(run.manifest["features"]) != meanings(feed.dataset.features):
        _log.warning("%s was trained on other columns or categories than these.", run.path)
    if classes != feed.dataset.classes and len(classes) == len(feed.dataset.classes):
        _log.info("%s has other classes, but as many, so its head is kept.", run.path)


def _pretrained(
    name: str,
    network: Network,
    feed: Feed,
    options: TrainOptions,
    strategy: tf.distribute.Strategy | None,
) -> Weights:
    """The stage of pretraining that scores best on the server's validation rows."""
    rows, validation = (feed.dataset.pools[name] for name in ("pretrain", "validation"))
    parsed = Name.parse(name)
    if not rows["examples"] or not options.pretrain_steps:
        _log.info("%s starts %s.", name, "untrained" if parsed.kind == "built_in" else "as it is")
        return network.get_weights()
    _log.info("Pretraining %s on the server's %s examples.", name, f"{rows['examples']:,}")
    evaluator = SharedEvaluator(feed, SingleModel(network, adapt=False))
    parts = [feed.rows(part, cache=True) for part in validation["parts"]]
    fixed = {"label_mix": np.full(network.classes, 1 / network.classes, np.float32)}
    x, y = feed.read(*rows["parts"])
    best, best_score = network.get_weights(), -1.0
    for weights in pretrain(
        network,
        x,
        y,
        steps=options.pretrain_steps,
        seed=options.seed,
        strategy=strategy,
        rate=parsed.adam_rate,
    ):
        score = (
            evaluator.pooled(Parameters(weights, fixed), parts)[options.metric] if parts else None
        )
        if (score or 0) >= best_score:  # of equals, the later
            best, best_score = weights, score or 0
    return best
