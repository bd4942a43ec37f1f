"""The personal models of pFedMoE's baselines, and the list of all forms of personal model."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_models.base.errors import check_choice
from keras_models.core.keras_compat import all_layers, own_weights
from keras_models.core.network import Network
from keras_models.core.random import derive_seed
from keras_models.core.structures import Tensors, Weights
from keras_models.core.topology import head_of
from keras_models.personalized.mixture import PersonalMixture, head_kernel
from keras_models.personalized.parts import Parts, PersonalModel, project, projection
from keras_models.tasks.base import Prediction

_NOISE_WIDTH, _GENERATOR_WIDTH = 32, 256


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
        return self.task.predict(self.network.infer(parts["private"], x))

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
            **self.task.predict(balance * private + (1 - balance) * shared),
            "shared_weight": tf.fill(tf.shape(x)[:1], 1 - balance),
        }


class NearestMean(Alone):
    """Predicts the class whose shared mean is nearest, of the classes that the client has."""

    form, sharing = "nearest_mean", ("means",)

    def other_parts(self, private: Network, seed: int) -> Parts:
        means = np.zeros([private.classes, self.shared.width], np.float32)
        return {
            "means": Weights((), (means, means[:, 0]), ()),  # the means, and which are known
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


class GatedLogits(Alone):
    """Mixes logits as `g · shared + (1 − g) · private`. The part `gate` computes g for each row
    from the shared model's features."""

    form, sharing = "gated_logits", ("shared",)

    @property
    def base(self) -> int:
        """Counts the trainable weights that come before the model's last dense layers."""
        layers = all_layers(self.shared.model)
        kinds = [type(layer).__name__ for layer in layers if layer.trainable and own_weights(layer)]
        dense = len([*itertools.takewhile("Dense".__eq__, reversed(kinds))])
        return len(self.start["shared"].trainable) - self.shared.tensors_in_last(max(dense, 1))

    def other_parts(self, private: Network, seed: int) -> Parts:
        gate = (np.zeros([self.shared.width, 1], np.float32), np.zeros([1], np.float32))
        return {"shared": self.shared.get_weights(), "gate": Weights(gate, (), ())}

    def gate_inputs(self, parts: Parts, x: tf.Tensor) -> Tensors:
        features, shared = (
            self.shared.infer(parts["shared"], x, part) for part in ("features", "logits")
        )
        return features, shared, self.network.infer(parts["private"], x)

    @staticmethod
    def mix(gate: Tensors, features: tf.Tensor, shared: tf.Tensor, private: tf.Tensor) -> Tensors:
        """Returns the mixed logits, and g."""
        weight = tf.sigmoid(features @ gate[0] + gate[1])
        return weight * shared + (1 - weight) * private, weight[:, 0]

    def predict(self, parts: Parts, x: tf.Tensor) -> Prediction:
        logits, weight = self.mix(parts["gate"].trainable, *self.gate_inputs(parts, x))
        return {**self.task.predict(logits), "shared_weight": weight}


class SharedHead(PersonalModel):
    """A private extractor feeds the shared head, through a projection. The server also holds a
    `generator` of the head's inputs, which only training uses."""

    form, sharing = "shared_head", ("generator", "shared")

    def __init__(self, private: Network, shared: Network, seed: int) -> None:
        (self.extractor, private_head), self.shared = private.split(), shared.split()[1]
        # The projection starts so that the shared head's kernel acts as the private head's did.
        ours, theirs = head_kernel(private_head), head_kernel(self.shared)
        between = np.eye(private.width, shared.width, dtype=np.float32)
        between += (ours - between @ theirs) @ np.linalg.pinv(theirs)
        first = projection(_NOISE_WIDTH + shared.classes, _GENERATOR_WIDTH, seed).trainable
        second = projection(_GENERATOR_WIDTH, shared.width, seed).trainable
        start = {
            "private": self.extractor.get_weights(),
            "projection": Weights((between,), (), ()),
            "shared": self.shared.get_weights(),
            "generator": Weights((*first, *second), (), ()),
        }
        super().__init__(private, start)

    def predict(self, parts: Parts, x: tf.Tensor) -> Prediction:
        features = project(parts, self.extractor.infer(parts["private"], x, "features"))
        return self.task.predict(self.shared.infer(parts["shared"], features))


def generate(generator: Tensors, rows: int | tf.Tensor, seed: tf.Tensor) -> Tensors:
    """Draws classes uniformly, and returns them with generated features for each."""
    first, second = generator
    classes = first.shape[0] - _NOISE_WIDTH
    labels = tf.random.stateless_uniform([rows], seed, 0, classes, tf.int32)
    noise = tf.random.stateless_uniform([rows, _NOISE_WIDTH], derive_seed(seed, 1))
    return labels, tf.nn.relu(tf.concat([noise, tf.one_hot(labels, classes)], 1) @ first) @ second


def find_layers(network: Network, names: Sequence[str]) -> list[int]:
    """Returns the positions of the named layers among the layers that have weights.

    A name is a layer's name, its class, its number from 1, or `head`. Positions are stored, and not
    names, because Keras's automatic names differ from build to build.
    """
    layers = [layer for layer in all_layers(network.model) if own_weights(layer)]
    known = {"head": [head_of(network.model)], "BatchNormalization": []}
    known |= {str(number): [layer] for number, layer in enumerate(layers, 1)}
    for layer in all_layers(network.model)[1:]:
        for name in (type(layer).__name__, layer.name) if layer.weights else ():
            known.setdefault(name, []).append(layer)
    named = (layer for name in names for layer in known[check_choice("layer", name, known)])
    inside = {id(inner) for layer in named for inner in all_layers(layer)}
    return [place for place, layer in enumerate(layers) if id(layer) in inside]


class LocalLayers(PersonalModel):
    """FedBN's model. Its `layers`, as `find_layers` gives them, stay at the client."""

    form, sharing = "local_layers", ("shared",)

    def __init__(self, private: Network, shared: Network, seed: int, layers: Sequence[int]) -> None:
        weighted = [*filter(None, map(own_weights, all_layers(private.model)))]
        kept = {id(variable) for place in layers for variable in weighted[place]}
        lists = (private.model.trainable_weights, private.model.non_trainable_weights)
        is_kept = private.sort_weights(
            *([id(weight) in kept for weight in group] for group in lists)
        )
        self.is_kept = is_kept._replace(frozen=(False,) * len(is_kept.frozen))
        super().__init__(private, self.split(private.get_weights()))

    def split(self, weights: Weights) -> Parts:
        """Divides a whole model's weights into the private and the shared part."""

        def part(wanted: bool) -> Weights:
            return Weights._make(
                tuple(weight for weight, kept in zip(*pair, strict=True) if kept == wanted)
                for pair in zip(weights, self.is_kept, strict=True)
            )

        return {"private": part(True), "shared": part(False)}

    def join(self, parts: Parts) -> Weights:
        """Reverses `split`."""
        private, shared = (iter(tf.nest.flatten(parts[name])) for name in ("private", "shared"))
        return tf.nest.map_structure(lambda kept: next(private if kept else shared), self.is_kept)

    def predict(self, parts: Parts, x: tf.Tensor) -> Prediction:
        return self.task.predict(self.network.infer(self.join(parts), x))

    def constrained(self, shared: Parts) -> Parts:
        whole = self.network.constrained(self.join({**self.start, **shared}))
        return {"shared": self.split(whole)["shared"]}


_BASELINES = (Alone, BesideShared, LogitMix, NearestMean, GatedLogits, SharedHead, LocalLayers)
FORMS: dict[str, Callable[..., PersonalModel]] = {
    form.form: form for form in (*_BASELINES, PersonalMixture)
}
