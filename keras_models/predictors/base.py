"""The interface of a predictor. Evaluation and export both call it, so their predictions agree."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_models.core.network import Network, in_batches
from keras_models.core.structures import Weights
from keras_models.tasks.base import MetricState, Prediction

TOGETHER = "together"  # see `Predictor.forward`


class Parameters(NamedTuple):
    model: Any  # the weights that rounds change
    fixed: dict[str, Any]  # the rest, such as the population's `label_mix` or a `common` expert


class Forward(NamedTuple):
    """Holds a predictor's results before they become a prediction, for `Adapted` to correct."""

    logits: tf.Tensor  # [rows, classes]
    features: tf.Tensor  # [rows, width]: of the last hidden layer
    outputs: Prediction  # those that do not follow from the logits, such as `expert`
    route: dict[str, tf.Tensor]  # the `experts` and `scores` that were chosen for the client


class RunModel(NamedTuple):
    """A model of a run that is scored and exported by itself."""

    predictor: "Predictor"
    parameters: Parameters
    clients: Sequence[int] | None = None  # the training clients that use it, or None for all


class Predictor:
    """Predicts with the models of a run. It holds no weights: each call takes the `Parameters`.

    A new kind of predictor sets `parameter_spec`, implements `each_row`, and is listed in
    `keras_models.predictor_registry.KINDS`. It may also override:

    - `zero_shot`, if a client's rows are predicted better together.
    - `state_spec`, `client_state` and `for_client`, if clients' models differ.
    - `forward`, to support `--adapt`.

    Args:
        network: The model whose task and inputs the predictor has.
        adapt: Whether training added each client's log label mix to the logits. The model has
            then learnt no label mix, so the predictor adds the population's.
    """

    parameter_spec: Parameters
    state_spec: Any = ()  # a dict with the specs of what one client adds to the parameters
    optional_fixed: Mapping[str, Any] = {}  # structures that a finished run may add to `fixed`
    has_shared_model = True  # whether it can predict for a client that never trained
    has_client_models = False  # whether each client's own model can be exported
    runs_in_blocks = True  # whether many small clients may be scored in one step
    experts = top_k = 0  # of a routed predictor
    ignores_other_rows = False  # whether `zero_shot` is known to equal `each_row`

    def __init__(self, network: Network, adapt: bool) -> None:
        self.network, self.task, self.rows_spec = network, network.task, network.rows_spec
        self.rows_at_once = network.task.rows_at_once
        self.adapt = adapt and network.task.has_classes

    def each_row(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        """Predicts each row alone, so that no row affects another's prediction."""
        raise NotImplementedError

    def zero_shot(self, parameters: Parameters, x: tf.Tensor) -> Prediction:
        """Predicts the rows together, as those of one client without labels."""
        return self.each_row(parameters, x)

    def zero_shot_in_batches(
        self, parameters: Parameters, x: tf.Tensor
    ) -> Callable[[tf.Tensor], Prediction]:
        """Returns a function that predicts any batch of the client whose rows are `x`.

        It replaces `zero_shot` where all of a client's predictions would not fit in memory.
        """
        return functools.partial(self.each_row, parameters)

    def forward(self, parameters: Parameters, x: tf.Tensor, experts: Any = None) -> Forward:
        """Runs the model, and returns its features too.

        A routed model uses the `experts` in a tensor. For None it chooses experts for each row, and
        for `TOGETHER` it chooses them once for all rows.
        """
        raise NotImplementedError(f"{type(self).__name__} can't be adapted.")

    def measure(self, y: tf.Tensor, prediction: Prediction) -> MetricState:
        """Compares a prediction of this predictor with the targets."""
        return self.task.measure(y, prediction)

    def check_clients(self, ids: Sequence[str]) -> None:
        """Raises `InputError` if the predictor names a client that is not among `ids`."""

    def client_state(self, stored: Parameters, number: int, id: str, saved: Any) -> Any:
        """Returns the state that `for_client` takes for one client.

        Args:
            stored: The run's parameters, in the structure of `stored_spec`.
            number: The client's number in the dataset.
            id: The client's name.
            saved: What the client kept from training, or a handle for it. None if it kept nothing.
        """
        return ()

    def for_client(self, parameters: Parameters, state: Any) -> Parameters:
        """Returns the parameters with which the client that has this `state` predicts."""
        return parameters

    def client_model(self, parameters: Parameters, state: Any) -> RunModel:
        """Returns one client's model for export, with NumPy arrays as its parameters."""
        return RunModel(self, tf.nest.map_structure(np.asarray, self.for_client(parameters, state)))

    @property
    def stored_spec(self) -> Parameters:
        """The spec of the parameters that a run's checkpoint and fixed weights hold."""
        return self.parameter_spec

    def complete(self, stored: Parameters) -> Parameters:
        """Turns parameters in the structure of `stored_spec` into that of `parameter_spec`."""
        return stored

    def models(self, stored: Parameters) -> dict[str | None, RunModel]:
        """Returns the run's models by name. A run with one model has it under None."""
        return {None: RunModel(self, self.complete(stored))}

    @property
    def unadapted(self) -> "Predictor":
        """The predictor that `Adapted` wraps, or this one if it is not wrapped."""
        return self

    def population_logits(self, parameters: Parameters, logits: tf.Tensor) -> tf.Tensor:
        """Turns the model's logits into those for a client with the population's label mix."""
        return logits + tf.math.log(parameters.fixed["label_mix"]) if self.adapt else logits

    def _predict(self, parameters: Parameters, logits: tf.Tensor) -> Prediction:
        return self.task.predict(self.population_logits(parameters, logits))

    def _logits_and_features(self, weights: Weights, x: tf.Tensor) -> tf.Tensor:
        """Runs the network once, and returns both side by side, [rows, classes + width]."""

        def both(rows: tf.Tensor) -> tf.Tensor:
            output = self.network(weights, rows)
            return tf.concat([output.logits, output.features], axis=1)

        return in_batches(both, x, self.network.classes + self.network.width, self.network.batch)

    def _split(self, both: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(both, [self.network.classes, self.network.width], axis=-1)


def with_fixed(parameters: Parameters, **fixed: Any) -> Parameters:
    """Returns the parameters with these fixed ones added or replaced."""
    return parameters._replace(fixed={**parameters.fixed, **fixed})
