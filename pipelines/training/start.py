"""The model that every method starts from, on one dataset and seed."""

import logging

import numpy as np
import tensorflow as tf

from keras_models.architectures import ModelSpec
from keras_models.inference import Parameters, SingleModel
from keras_models.network import Network, Weights
from pipelines.training.evaluator import Evaluator
from pipelines.training.feed import Feed
from pipelines.training.options import TrainOptions
from tff_algos.pretraining import pretrain

_log = logging.getLogger("fedweave")


def starting_weights(
    feed: Feed, model: ModelSpec, options: TrainOptions, strategy: tf.distribute.Strategy | None
) -> Weights:
    """The stage of pretraining that scores best on the server's validation rows."""
    network = Network(model.build(options.seed))
    rows, validation = (feed.dataset.pools[name] for name in ("pretrain", "validation"))
    if not rows["examples"] or not options.pretrain_steps:
        _log.info("%s starts untrained.", model.name)
        return network.get_weights()
    _log.info("Pretraining %s on the server's %s examples.", model.name, f"{rows['examples']:,}")
    evaluator = Evaluator(feed, SingleModel(network, adapt=False))
    parts = [feed.rows(part, cache=True) for part in validation["parts"]]
    fixed = {"label_mix": np.full(model.classes, 1 / model.classes, np.float32)}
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
