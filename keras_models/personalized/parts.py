"""A personal model consists of named parts. The server holds the shared ones, a client the rest."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network
from keras_models.core.structures import Weights, flatten, specs_of, unflatten
from keras_models.predictors.base import Parameters, Prediction, Predictor, RunModel, with_fixed

Parts = dict[str, Weights]


class PersonalModel(Predictor):
    """The personal model of one architecture. `start` holds its parts' initial weights.

    A subclass is built as `(private, shared, seed, **settings)`, from a client's architecture and
    from `--model`. List it in `baselines.FORMS`, where evaluation and export find it by `form`.
    """

    form: ClassVar[str]
    shared: Network  # of the part `shared`
    sharing: tuple[str, ...] = ()  # the parts that the server holds
    untraced = ("start",)

    def __init__(self, private: Network, start: Parts) -> None:
        super().__init__(private, adapt=False)
        self.whole_networks = [private]  # the networks that its parts come from
        self.start = dict(sorted(start.items()))
        self.parameter_spec = Parameters(specs_of(self.start), {})

    @abc.abstractmethod
    def predict(self, parts: Parts, x: tf.Tensor) -> Prediction:
        """Predicts each row alone. The result may add each row's `shared_weight`."""

    def constrained(self, shared: Parts) -> Parts:
        """Applies Keras's weight constraints to the server's parts, after each round."""
        return {
            name: self.shared.constrained(part) if name == "shared" else part
            for name, part in shared.items()
        }

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        return self.predict(parameters.model, x)


class PersonalModels(Predictor):
    """Predicts with each client's own model.

    A client's state is its architecture's index and its private parts as one flat vector, so that
    all states have one type. Frozen weights stay with the server's model.
    `architectures` gives that index for each training client's number.
    """

    has_shared_model, has_client_models = False, True
    untraced = ("server_model", "starts", "_architectures")

    def __init__(
        self, members: Sequence[PersonalModel], architectures: Mapping[int, int] | None = None
    ) -> None:
        super().__init__(members[0].network, adapt=False)
        self.members, self.sharing = members, members[0].sharing
        self._architectures = architectures or {}
        self.state_spec = {
            "architecture": tf.TensorSpec([], tf.int32),
            "weights": tf.TensorSpec([None]),
        }
        self.server_model = {
            "frozen": tuple(
                {name: part.frozen for name, part in self._private(member.start).items()}
                for member in members
            ),
            "shared": {name: members[0].start[name] for name in self.sharing},
        }
        self.server_spec = specs_of(self.server_model)
        self.parameter_spec = Parameters(self.server_spec, {})
        self.starts = tuple(self.pack(member.start).numpy() for member in members)

    @property
    def stored_spec(self) -> Parameters:
        return with_fixed(self.parameter_spec, starts=self.starts)

    def complete(self, stored: Parameters) -> Parameters:
        return stored._replace(fixed={})  # a client needs only the start of its own architecture

    def client_state(self, stored: Parameters, number: int, id: str, saved: Any) -> Any:
        index = self._architectures[number]
        return saved or client_state(index, stored.fixed["starts"][index])

    def for_client(self, parameters: Parameters, state: Any) -> Parameters:
        return with_fixed(parameters, client=state)

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        state = parameters.fixed["client"]
        return self.switch(lambda model, parts: model.predict(parts, x), parameters.model, state)

    def client_model(self, parameters: Parameters, state: Any) -> RunModel:
        index = int(state["architecture"])
        parts = self.parts(index, parameters.model, state["weights"])
        return RunModel(self.members[index], Parameters(parts, {}))

    def pack(self, parts: Parts) -> tf.Tensor:
        """Flattens the private parts into the `weights` of a client's state."""
        return flatten({name: part[:2] for name, part in self._private(parts).items()})

    def parts(self, index: int, server_model: Any, flat: Any) -> Parts:
        """Joins the server's parts with those that `pack` flattened for architecture `index`."""
        like = {name: part[:2] for name, part in self._private(self.members[index].start).items()}
        trained, frozen = unflatten(flat, like), server_model["frozen"][index]
        private = {name: Weights._make((*trained[name], tuple(frozen[name]))) for name in trained}
        return {**server_model["shared"], **private}

    def switch(self, function: Any, server_model: Any, state: Any) -> Any:
        """Calls `function(model, parts)` in a graph, for the architecture that `state` names."""

        def branch(index: int) -> Any:
            return function(self.members[index], self.parts(index, server_model, state["weights"]))

        branches = [functools.partial(branch, index) for index in range(len(self.members))]
        return tf.switch_case(state["architecture"], branches)

    def _private(self, parts: Parts) -> Parts:
        return {name: part for name, part in parts.items() if name not in self.sharing}


def client_state(architecture: int, weights: Any) -> dict[str, Any]:
    """Returns the state of a client with that architecture and those packed weights."""
    return {"architecture": np.int32(architecture), "weights": weights}


def projection(source: int, target: int, seed: int) -> Weights:
    """Returns a random linear map between two widths that keeps lengths on average."""
    matrix = np.random.default_rng([seed, source, target]).normal(size=(source, target))
    return Weights(((matrix / np.sqrt(max(source, target))).astype(np.float32),), (), ())


def project(parts: Parts, features: tf.Tensor) -> tf.Tensor:
    """Applies the part `projection`, which a model has only where two widths differ."""
    return features @ parts["projection"].trainable[0] if "projection" in parts else features
