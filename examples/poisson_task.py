"""A task for counts, such as visits in a year: Poisson regression. See docs/extending.md."""

import numpy as np
import tensorflow as tf

from keras_models import Metric, Task


class Poisson(Task):
    """Each output is the logarithm of an expected count, relative to the training rows' mean."""

    kind = "poisson"
    metrics = {"deviance": Metric("deviance", higher_is_better=False, unit="")}
    trivial_title = "deviance, always the mean"
    outputs_title = "Counts"

    @classmethod
    def read_targets(cls, labels):
        targets = labels.as_numbers(cls.kind)
        are_counts = (targets.values >= 0) & (targets.values % 1 == 0)
        for row in np.flatnonzero(~are_counts.all(axis=1)).tolist():
            targets.faults.setdefault(row, "a count must be a whole number, 0 or more.")
        return targets

    @classmethod
    def fit(cls, names, values):
        return {**super().fit(names, values), "mean": values.mean(axis=0).tolist()}

    def predict(self, logits):
        return {"prediction": tf.exp(logits) * self.settings["mean"]}

    def guess(self, targets, label_counts):
        return self.predict(tf.zeros_like(targets))

    def default_loss(self, targets, logits):
        return tf.reduce_mean(tf.exp(logits) - targets / self.settings["mean"] * logits, axis=1)

    def measure(self, targets, prediction):
        expected = prediction["prediction"]
        terms = 2 * (tf.math.xlogy(targets, targets / expected) - targets + expected)
        deviance = tf.reduce_sum(tf.cast(tf.reduce_mean(terms, axis=1), tf.float64))
        return {"examples": tf.shape(targets)[0], "deviance": deviance}

    def scores(self, state):
        return {"deviance": state["deviance"] / tf.cast(state["examples"], tf.float64)}
