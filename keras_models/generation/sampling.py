"""Writes a text inside one graph: chooses the models once, and then samples token by token."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf

from keras_models.architectures.transformers import has_cache, using_cache
from keras_models.core.network import Network, without_batching
from keras_models.core.random import derive_seed
from keras_models.experts import routing
from keras_models.personalized.baselines import LogitMix
from keras_models.personalized.mixture import PersonalMixture
from keras_models.predictors.base import Parameters, Predictor
from keras_models.predictors.routed import RoutedExperts
from keras_models.predictors.single import Ensemble

Result = TypeVar("Result")
TOP_TOKENS = 40  # only the likeliest are drawn: a long tail of bad ones adds up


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
    network, model = predictor.network, parameters.model
    if isinstance(predictor, Ensemble):
        members = [
            routing.take_experts(model.stacked, member) for member in range(model.shares.shape[0])
        ]

        def average(x: tf.Tensor) -> tf.Tensor:
            logits = tf.stack([network(weights, x).logits for weights in members])
            return network.task.average(logits, model.shares)

        return write(Writer(average, [network], {}))
    shared = [predictor.shared] if isinstance(predictor, LogitMix | PersonalMixture) else []
    networks = [network, *shared]
    return write(Writer(lambda x: predictor.each_row(parameters, x)["logits"], networks, {}))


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


class _Progress(NamedTuple):
    ids: tf.Tensor  # the prompt's, and those written so far
    start: tf.Tensor  # where in them the model's window begins
    cache: list[tf.Tensor]


def sample(
    writer: Writer,
    prompt: tf.Tensor,
    *,
    length: int,
    end: int,
    tokens: tf.Tensor,
    temperature: tf.Tensor,
    seed: tf.Tensor,
) -> tf.Tensor:
    """Returns up to `tokens` ids that continue `prompt`. It stops at the token `end`.

    When the window of `length` tokens is full, the model keeps its later half and reads it again.
    """
    prompt_size = tf.size(prompt) + 1  # `end` also opens a text
    cached = all(has_cache(network.model) for network in writer.networks)

    def read(window: tf.Tensor, cache: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the logits of the token after `window`, and the cache that now covers it."""
        if cached:
            with using_cache(cache) as extended:
                logits = writer.logits(window[None, tf.shape(cache[0])[1] if cache else 0 :])
            return logits[0, -1], extended
        # A user's own model has no cache, so it reads the whole window for each token.
        padded = tf.pad(window, [[0, length - tf.size(window)]], constant_values=end)
        return writer.logits(tf.reshape(padded, [1, length]))[0, tf.size(window) - 1], []

    def step(ids: tf.Tensor, start: tf.Tensor, cache: list[tf.Tensor]) -> _Progress:
        full = tf.size(ids) - start > length
        start = tf.where(full, tf.size(ids) - length // 2, start)
        kept = [entry[:, : tf.where(full, 0, length)] for entry in cache]
        with without_batching():
            logits, cache = read(ids[start:], kept)
        step_seed = derive_seed(tf.stack([tf.cast(seed, tf.int64), 0]), tf.size(ids))
        return _Progress(tf.concat([ids, _draw(logits, temperature, step_seed)], 0), start, cache)

    first = step(tf.concat([[end], prompt], 0), tf.maximum(prompt_size - length, 0), [])
    growing = [tf.TensorShape([None, None, entry.shape[2]]) for entry in first.cache]
    ids, *_ = tf.while_loop(
        lambda ids, *_: (tf.size(ids) < prompt_size + tokens) & tf.not_equal(ids[-1], end),
        step,
        first,
        shape_invariants=_Progress(tf.TensorShape([None]), tf.TensorShape([]), growing),
    )
    written = ids[prompt_size : prompt_size + tokens]
    return written[tf.not_equal(written, end)]


def _draw(logits: tf.Tensor, temperature: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Draws one id, [1], by adding Gumbel noise. A temperature of 0 gives the likeliest."""
    best, ids = tf.math.top_k(logits, min(TOP_TOKENS, logits.shape[0]))
    noise = -tf.math.log(-tf.math.log(tf.random.stateless_uniform(best.shape, seed, 1e-20)))
    return tf.gather(ids, tf.argmax(best + temperature * noise))[None]
