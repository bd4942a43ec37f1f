"""FedBN's personal model: one model, some of whose layers stay at the client."""

from collections.abc import Sequence

import tensorflow as tf

from keras_models.base.errors import check_choice
from keras_models.core.keras_compat import all_layers, own_weights
from keras_models.core.network import Network
from keras_models.core.structures import Weights
from keras_models.core.topology import head_of
from keras_models.personalized.parts import Parts, PersonalModel
from keras_models.tasks.base import Prediction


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
    """The part `private` holds the weights of the `layers` that `find_layers` found."""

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
