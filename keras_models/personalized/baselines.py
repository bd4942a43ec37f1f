"""The personal models of pFedMoE's baselines."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.structures import Weights
from keras_models.personalized.mixture import PersonalMixture
from keras_models.personalized.parts import Parts, PersonalModel, project, projection
from keras_models.predictors.base import Prediction


class Alone(PersonalModel):
    """The private model predicts, and nothing is shared."""

    form = "alone"

    def __init__(self, private: Network, shared: Network, seed: int) -> None:
        self.shared = shared
        super().__init__(
            private, {"private": private.get_weights(), **self.other_parts(private, seed)}
        )

    def other_parts(self, private: Network, seed: int) -> Parts:
        """Returns the initial weights of every part but the private model."""
        return {}

    def predict(self, parts: Parts, x: tf.Tensor) -> Prediction:
        return self.network.task.predict(self.network.infer(parts["private"], x))

    def _projection(self, source: int, target: int, seed: int) -> Parts:
        return {"projection": projection(source, target, seed)} if source != target else {}


class BesideShared(Alone):
    """The private model predicts, and learns from a shared one."""

    form, sharing = "beside_shared", ("shared",)

    def other_parts(self, private: Network, seed: int) -> Parts:
        between = self._projection(self.shared.width, private.width, seed)
        return {"shared": self.shared.get_weights(), **between}


class LogitMix(Alone):
    """Mixes logits as `w · private + (1 − w) · shared`, where w is the part `balance`."""

    form, sharing = "logit_mix", ("shared",)

    def other_parts(self, private: Network, seed: int) -> Parts:
        half = Weights((), (np.array(0.5, np.float32),), ())
        return {"shared": self.shared.get_weights(), "balance": half}

    def logits(self, parts: Parts, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self.network.infer(parts["private"], x), self.shared.infer(parts["shared"], x)

    def predict(self, parts: Parts, x: tf.Tensor) -> Prediction:
        (balance,), (private, shared) = parts["balance"].statistics, self.logits(parts, x)
        return {
            **self.network.task.predict(balance * private + (1 - balance) * shared),
            "shared_weight": tf.fill(tf.shape(x)[:1], 1 - balance),
        }


class NearestMean(Alone):
    """Predicts the class whose shared mean is nearest, among those that the client has had."""

    form, sharing = "nearest_mean", ("means",)

    def other_parts(self, private: Network, seed: int) -> Parts:
        means = np.zeros([private.classes, self.shared.width], np.float32)
        return {
            "means": Weights((), (means, means[:, 0]), ()),  # and which of them are known
            "held": Weights((), (means[:, 0],), ()),
            **self._projection(private.width, self.shared.width, seed),
        }

    def represent(self, parts: Parts, x: tf.Tensor) -> tf.Tensor:
        return project(parts, self.network.infer(parts["private"], x, "features"))

    def predict(self, parts: Parts, x: tf.Tensor) -> Prediction:
        (means, known), (held,) = parts["means"].statistics, parts["held"].statistics
        usable = tf.multiply(known, held) > 0

        def nearest() -> Prediction:
            # The negative squared distance, up to a term that is the same for every class.
            nearness = 2 * tf.matmul(self.represent(parts, x), means, transpose_b=True)
            nearness -= tf.reduce_sum(tf.square(means), axis=1)
            return {"probabilities": tf.nn.softmax(tf.where(usable, nearness, -np.inf))}

        # A client that has not trained yet has only its head.
        return tf.cond(tf.reduce_any(usable), nearest, lambda: Alone.predict(self, parts, x))


FORMS: dict[str, Callable[..., PersonalModel]] = {
    form.form: form for form in (Alone, BesideShared, LogitMix, NearestMean, PersonalMixture)
}
