"""The model that every method starts from, on one dataset and seed."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models import surgery
from keras_models.architectures import ModelSpec, is_file
from keras_models.inference import Parameters, SingleModel
from keras_models.network import Network, Weights
from keras_models.options import InputError
from pipelines.training.evaluator import SharedEvaluator
from pipelines.training.feed import Feed
from pipelines.training.options import TrainOptions
from pipelines.training.run import Run
from pipelines.training.trained import TrainedModel, trained_model
from tff_algos.pretraining import pretrain
from tfx_artifacts import keras_files

_log = logging.getLogger("fedweave")


class Start(NamedTuple):
    spec: ModelSpec
    weights: Weights


def model_of(init: str) -> str:
    """The name of the architecture that `--init` holds."""
    return init if is_file(init) else _earlier(init).spec["model"]["name"]


def make_starts(
    names: list[str], feed: Feed, options: TrainOptions, strategy: tf.distribute.Strategy | None
) -> dict[str, Start]:
    if options.init and options.model not in names:
        raise InputError(
            f"--init is for --model, and {options.model} is none of this run's: {', '.join(names)}."
        )
    # All are built before any is pretrained, so that a mistake shows at once.
    given = {name: options.init if name == options.model else None for name in names}
    built = {name: _build(name, init, feed, options) for name, init in given.items()}
    starts = {}
    for name, (spec, network) in built.items():
        weights = (
            network.get_weights()
            if given[name]
            else _pretrained(name, network, feed, options, strategy)
        )
        starts[name] = Start(spec, weights)
    return starts


def _build(
    name: str, init: str | None, feed: Feed, options: TrainOptions
) -> tuple[ModelSpec, Network]:
    spec = ModelSpec(name, feed.encoder.shape, len(feed.dataset.classes))
    source, known = _load(init, feed, options) if init else (None, None)
    if known and known.name == name:
        spec = dataclasses.replace(spec, config=known.config)
    elif is_file(name):
        spec = dataclasses.replace(spec, config=keras_files.read_config(Path(name)))
    if is_file(name) and not init:
        source, known = _load(name, feed, options)
    if source is None or known is None:
        return spec, Network(spec.build(options.seed))

    spec = dataclasses.replace(spec, pixels=known.pixels)
    model, keeps_head = spec.build(options.seed), surgery.is_classifier(source, spec.classes)
    source = surgery.giving(source, spec.classes, options.seed)
    surgery.copy_weights(source, model, init or name)
    if not keeps_head:
        _log.info("%s does not give %d classes, so it gets a new head.", init or name, spec.classes)
    return spec, Network(model)


def _load(path: str, feed: Feed, options: TrainOptions) -> tuple[Any, ModelSpec]:
    """A trained Keras model, and what is known of it."""
    if not is_file(path):
        earlier = _earlier(path)
        _compare_data(earlier.run, feed)
        earlier.predictor.network.set_weights(earlier.parameters.model)
        return earlier.predictor.network.model, ModelSpec.from_json(earlier.spec["model"])
    model, pixels = keras_files.load(Path(path)), options.pixels
    if feed.dataset.features[0]["type"] != "image":
        pixels = "centred"
    elif not pixels:
        pixels = surgery.usual_pixels(model)
        _log.info("%s gets pixels from %s (--pixels).", path, surgery.PIXEL_RANGES[pixels])
    return model, ModelSpec(path, (), 0, pixels, keras_files.read_config(Path(path)))


def _earlier(path: str) -> TrainedModel:
    run = Run(Path(path))
    if run.manifest["predictor"]["kind"] not in ("single", "prototypes"):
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
    if not rows["examples"] or not options.pretrain_steps:
        _log.info("%s starts %s.", name, "as it is" if is_file(name) else "untrained")
        return network.get_weights()
    _log.info("Pretraining %s on the server's %s examples.", name, f"{rows['examples']:,}")
    evaluator = SharedEvaluator(feed, SingleModel(network, adapt=False))
    parts = [feed.rows(part, cache=True) for part in validation["parts"]]
    fixed = {"label_mix": np.full(network.classes, 1 / network.classes, np.float32)}
    x, y = feed.read(*rows["parts"])
    best, best_score = network.get_weights(), -1.0
    for weights in pretrain(
        network, x, y, steps=options.pretrain_steps, seed=options.seed, strategy=strategy
    ):
        score = (
            evaluator.pooled(Parameters(weights, fixed), parts)[options.metric] if parts else None
        )
        if (score or 0) >= best_score:  # of equals, the later
            best, best_score = weights, score or 0
    return best
