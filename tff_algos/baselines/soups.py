"""Model soups (Wortsman et al. 2022, arXiv:2203.05482) as a client's work: it returns the mean of
independent fine-tunings at different rates."""

import dataclasses
from typing import Any, Literal

import tensorflow as tf

from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.core.structures import Update, Weights, apply_flat_update, flatten
from keras_models.tasks.metrics import METRICS, main_metric
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.options.local import SILO_DEFAULTS
from tff_algos.templates.averaging import AveragingMethod, supervised_update


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoupsOptions(Options):
    ingredients: int = option(
        4, "How many fine-tunings, of --local_epochs each, to average.", least=1
    )
    rate_spread: float = option(
        3.0,
        "Their rates range from --learning_rate divided by this to multiplied by this.",
        least=1,
    )
    soup: Literal["uniform", "greedy"] = option(
        "uniform", "greedy adds a fine-tuning only if the score on held-out rows does not fall."
    )
    holdout_share: float = option(
        0.1, "Share of a client's rows that greedy holds out.", least=0.01, below=1
    )


class Soups(AveragingMethod[SoupsOptions]):
    options_class = SoupsOptions
    defaults = SILO_DEFAULTS

    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        options, count = self.options, self.options.ingredients
        if is_greedy := options.soup == "greedy":
            context, (x, y) = context.hold_out(options.holdout_share)

        def fine_tune(number: tf.Tensor) -> Any:
            exponent = (2 * tf.cast(number, tf.float32) - count + 1) / max(count - 1, 1)  # -1 to 1
            rates = {"model": context.optimizer(options.rate_spread**exponent)}
            done = supervised_update(network, weights, context.fold_in(number), optimizers=rates)
            return flatten(Update.between(weights, done.weights)), done.loss, done.steps

        def score(flat: tf.Tensor) -> tf.Tensor:
            scores = network.score(apply_flat_update(weights, flat), x, y, context.offset)
            value = METRICS[metric := main_metric(network.task.kind)].sign * scores[metric]
            return tf.where(tf.math.is_nan(value), tf.zeros_like(value), value)  # NaN without rows

        updates, losses, steps = tf.map_fn(
            fine_tune, tf.range(count), fn_output_signature=(tf.float32, tf.float32, tf.int32)
        )
        mean = greedy_mean(updates, score) if is_greedy else tf.reduce_mean(updates, 0)
        soup = apply_flat_update(weights, mean)
        return ClientResult(soup, tf.reduce_mean(losses), tf.reduce_sum(steps))


def greedy_mean(vectors: tf.Tensor, score: Any) -> tf.Tensor:
    """Returns the greedy soup: vectors are tried best first, and kept if the mean gets no worse."""
    scores = tf.map_fn(score, vectors, fn_output_signature=tf.float64)
    ranked = tf.gather(vectors, tf.argsort(-scores, stable=True))

    def consider(kept: Any, vector: tf.Tensor) -> Any:
        mean, size, best = kept
        tried = mean + (vector - mean) / (size + 1)
        tried_score = score(tried)
        return tf.cond(tried_score >= best, lambda: (tried, size + 1, tried_score), lambda: kept)

    return tf.foldl(consider, ranked[1:], (ranked[0], tf.ones([]), tf.reduce_max(scores)))[0]
