"""Chooses the models of a predictor that write a text, once, before its first token."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf

from keras_models.core.network import Network
from keras_models.experts import routing
from keras_models.personalized.baselines import LogitMix
from keras_models.personalized.mixture import PersonalMixture
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.routed import RoutedExperts
from keras_models.predictors.single import Ensemble

Result = TypeVar("Result")


class Writer(NamedTuple):
    """The models that write one text."""

    logits: Callable[[tf.Tensor], tf.Tensor]  # has no loop or branch, which would break the cache
    networks: Sequence[Network]  # all that `logits` runs
    outputs: dict[str, tf.Tensor]  # of a routed predictor: the `experts`, and their `shares`


def with_writer(
    predictor: Predictor,
    parameters: Parameters,
    context: tf.Tensor,
    write: Callable[[Writer], Result],
) -> Result:
    """Calls `write` with the writer. A routed predictor picks it by the windows in `context`."""
    if isinstance(predictor, RoutedExperts):
        return _routed(predictor, parameters, context, write)
    return write(_unrouted(predictor, parameters))


def _unrouted(predictor: Predictor, parameters: Parameters) -> Writer:
    network, model = predictor.network, parameters.model
    if isinstance(predictor, Ensemble):
        members = [
            routing.take_experts(model.stacked, member) for member in range(model.shares.shape[0])
        ]

        def average(x: tf.Tensor) -> tf.Tensor:
            logits = tf.stack([network(weights, x).logits for weights in members])
            return network.task.average(logits, model.shares)

        return Writer(average, [network], {})
    shared = [predictor.shared] if isinstance(predictor, LogitMix | PersonalMixture) else []
    return Writer(lambda x: predictor.each_row(parameters, x)["logits"], [network, *shared], {})


def _routed(
    predictor: RoutedExperts,
    parameters: Parameters,
    context: tf.Tensor,
    write: Callable[[Writer], Result],
) -> Result:
    """Mixes the context's experts by their mean shares, or without `mix` takes the best one."""
    gate_logits, bank = predictor.gate_logits(parameters, context), predictor.bank
    offered, _ = predictor.select(parameters, gate_logits)
    shares = tf.reduce_mean(tf.nn.softmax(tf.gather(gate_logits, offered, axis=1)), axis=0)
    count = predictor.top_k if predictor.mix else 1
    shares, places = tf.math.top_k(shares, count)
    experts, shares = tf.gather(offered, places), shares / tf.reduce_sum(shares)

    def with_architectures(*known: int) -> Result:
        """Branches on each expert's architecture before the first token, and not for each."""
        if len(known) < count:
            return bank.switch(experts[len(known)], lambda index: with_architectures(*known, index))
        networks = [bank.networks[index] for index in known]
        weights = [
            bank.weights(parameters.model, experts[n], index) for n, index in enumerate(known)
        ]

        def mixed(x: tf.Tensor) -> tf.Tensor:
            return tf.add_n([shares[n] * networks[n](weights[n], x).logits for n in range(count)])

        return write(Writer(mixed, networks, {"experts": experts, "shares": shares}))

    return with_architectures()
