"""Estimates a client's profile from its unlabelled rows, and predicts with it.

Expectation-maximisation alternates between the rows' class probabilities and the client's own
label mix (Saerens et al. 2002) and class means, each shrunk to the population's.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.adaptation.statistics import ClientVariation

_STEPS = 6
_STEPS_TO_STATED_MIX = 40
_HALF_TRUST_ROWS = 20  # a profile applies by half if a row has this many others beside it
_SLACK_ROWS = 4.0  # by how many rows a class may miss a stated mix for each unit of its bias


class Strengths(NamedTuple):
    """Says how much of each correction to apply. The defaults change no prediction."""

    temperature: float = 1.0  # divides the model's logits
    label_mix: float = 0.0  # 1 uses the client's estimated mix, and 0 the population's
    class_means: float = 0.0  # weighs a row's distances to the client's own class means
    model: float = 1.0  # weighs the model's calibrated logits beside those distances
    final_temperature: float = 1.0  # divides the adapted logits


class Adaptation(NamedTuple):
    """Holds everything that `--adapt` fits after training."""

    variation: ClientVariation
    strengths: Strengths

    @classmethod
    def without_statistics(
        cls, classes: int, feature_width: int, strengths: Strengths
    ) -> "Adaptation":
        """Returns an adaptation that knows nothing of the clients, so it has no class means."""
        as_arrays = Strengths._make(np.array(strengths, np.float32))
        return cls(ClientVariation.unknown(classes, feature_width), as_arrays)


class Profile(NamedTuple):
    """Holds what is known of one client. With it, each row can be predicted alone."""

    label_mix: tf.Tensor  # [classes]
    trust: tf.Tensor  # from 0 to 1: how far the class means and their strengths apply
    class_means: tf.Tensor  # [classes, components]


class Rows(NamedTuple):
    """Holds the model's outputs for some rows."""

    logits: tf.Tensor  # [rows, classes], for a client with the population's label mix
    coordinates: tf.Tensor  # [rows, components]
    population_mix: tf.Tensor  # [classes]


def neutral_profile(adaptation: Adaptation, label_mix: tf.Tensor) -> Profile:
    """Returns the profile of a client of which only the label mix is known."""
    means = tf.convert_to_tensor(adaptation.variation.class_means)
    return Profile(tf.convert_to_tensor(label_mix), tf.zeros([]), means)


def adapted_logits(strengths: Strengths, rows: Rows, profile: Profile) -> tf.Tensor:
    """Corrects the rows' logits for the client with that profile."""
    return _evidence(strengths, rows, profile) / _blend(strengths.final_temperature, profile)


def estimate_profile(adaptation: Adaptation, rows: Rows) -> Profile:
    """Estimates a client's profile from its rows. A single row gives the neutral profile."""
    (variation, strengths), population = adaptation, rows.population_mix
    count = _count(rows)

    def improve(step: tf.Tensor, profile: Profile) -> tuple[tf.Tensor, Profile]:
        shares = tf.nn.softmax(_evidence(strengths, rows, profile))
        # A row should not vote on its own prior, so the votes add up to one row fewer.
        votes = tf.reduce_sum(shares, axis=0) * (1 - 1 / tf.maximum(count, 1))
        votes += variation.concentration * population
        applies = (strengths.label_mix > 0) & (count > 1)
        mix = tf.where(applies, votes / tf.reduce_sum(votes), population)
        return step + 1, _with_class_means(variation, rows, shares, mix)

    steps = tf.where(strengths.label_mix + strengths.class_means > 0, _STEPS, 0)
    start = neutral_profile(adaptation, population)
    return tf.while_loop(lambda step, _: step < steps, improve, (0, start))[1]


def logits_for_stated_mix(adaptation: Adaptation, rows: Rows, label_mix: tf.Tensor) -> tf.Tensor:
    """Adapts to a client that knows its label mix. Each class also gets a bias that brings the
    predictions near that mix, since a client's style can push them towards some classes."""
    (variation, strengths), wanted = adaptation, _count(rows) * label_mix

    def improve(step: tf.Tensor, profile: Profile, bias: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shares = tf.nn.softmax(_evidence(strengths, rows, profile) + bias)
        missing = wanted - tf.reduce_sum(shares, axis=0) - _SLACK_ROWS * bias
        curvature = 2 * tf.reduce_sum(shares * (1 - shares), axis=0) + _SLACK_ROWS
        bias += tf.clip_by_value(missing / curvature, -1.0, 1.0)  # a damped Newton step
        return step + 1, _with_class_means(variation, rows, shares, label_mix), bias

    start = (0, neutral_profile(adaptation, label_mix), tf.zeros_like(label_mix))
    _, profile, bias = tf.while_loop(lambda step, *_: step < _STEPS_TO_STATED_MIX, improve, start)
    return (_evidence(strengths, rows, profile) + bias) / _blend(
        strengths.final_temperature, profile
    )


def _with_class_means(
    variation: ClientVariation, rows: Rows, shares: tf.Tensor, label_mix: tf.Tensor
) -> Profile:
    """Makes a profile from the rows' `shares` in each class, with the posterior class means."""
    sizes, variance = tf.reduce_sum(shares, axis=0)[:, None], variation.shift_variance
    shifts = tf.matmul(shares, rows.coordinates, transpose_a=True) - sizes * variation.class_means
    means = variation.class_means + shifts * variance / (1 + sizes * variance)
    others = tf.nn.relu(_count(rows) - 1)
    return Profile(label_mix, others / (others + _HALF_TRUST_ROWS), means)


def _evidence(strengths: Strengths, rows: Rows, profile: Profile) -> tf.Tensor:
    """Returns the adapted logits before the final temperature."""
    means, weight = profile.class_means, _blend(strengths.model, profile)
    nearness = tf.matmul(rows.coordinates, means, transpose_b=True) - tf.reduce_sum(means**2, 1) / 2
    # The model's logits hold the population's mix, which must count once whatever their weight.
    prior = (1 - weight) * tf.math.log(rows.population_mix)
    prior += tf.math.log(profile.label_mix / rows.population_mix)
    calibrated = rows.logits / strengths.temperature
    return weight * calibrated + prior + profile.trust * strengths.class_means * nearness


def _blend(strength: float, profile: Profile) -> tf.Tensor:
    """Moves a factor from 1 to its full value as far as the profile is trusted."""
    return 1 + profile.trust * (strength - 1)


def _count(rows: Rows) -> tf.Tensor:
    return tf.cast(tf.shape(rows.logits)[0], tf.float32)
