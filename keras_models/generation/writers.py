"""Chooses the models of a predictor that write a text, once, before its first token."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_models.core.network import Network
from keras_models.experts import routing
from keras_models.personalized.baselines import LogitMix
from keras_models.personalized.mixture import PersonalMixture
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.routed import RoutedExperts
from keras_models.predictors.single import Ensemble


class Writer(NamedTuple):
    """`logits` maps ids to logits without a loop or a branch, which the cache could not follow."""

    logits: Callable[[tf.Tensor], tf.Tensor]
    networks: Sequence[Network]  # all that `logits` runs
    outputs: dict[str, tf.Tensor]  # of a routed predictor: the `experts`, and their `shares`


def writer_for(predictor: Predictor, parameters: Parameters, context: tf.Tensor) -> Writer:
    """`context` holds windows of the text by which a routed predictor chooses its experts."""
    network, model = predictor.network, parameters.model
    if isinstance(predictor, RoutedExperts):
        return _routed(predictor, parameters, context)
    if isinstance(predictor, Ensemble):
        members = [routing.take_experts(model.stacked, at) for at in range(model.shares.shape[0])]

        def average(x: tf.Tensor) -> tf.Tensor:
            each = tf.stack([network(weights, x).logits for weights in members])
            return network.task.average(each, model.shares)

        return Writer(average, [network], {})
    shared = [predictor.shared] if isinstance(predictor, LogitMix | PersonalMixture) else []
    return Writer(lambda x: predictor.each_row(parameters, x)["logits"], [network, *shared], {})


def _routed(predictor: RoutedExperts, parameters: Parameters, context: tf.Tensor) -> Writer:
    """The context's experts write, each with its mean share. Without `mix`, only the best does."""
    gate_logits = predictor.gate_logits(parameters, context)
    offered, _ = predictor.select(gate_logits)
    shares = tf.reduce_mean(tf.nn.softmax(tf.gather(gate_logits, offered, axis=1)), axis=0)
    count, network = predictor.top_k if predictor.mix else 1, predictor.network
    shares, places = tf.math.top_k(shares, count)
    experts, shares = tf.gather(offered, places), shares / tf.reduce_sum(shares)
    weights = [parameters.model.expert(experts[at]) for at in range(count)]

    def mixed(x: tf.Tensor) -> tf.Tensor:
        return tf.add_n([shares[at] * network(own, x).logits for at, own in enumerate(weights)])

    return Writer(mixed, [network], {"experts": experts, "shares": shares})
