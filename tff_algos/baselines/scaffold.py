"""SCAFFOLD: Karimireddy et al. 2020, arXiv:1910.06378, option II.

A local step uses `g − cᵢ + c`. After S steps at rate η, `cᵢ ← cᵢ − c + (global − θ) / (S·η)`.

Real sites upload only the new `cᵢ`, which is the mean gradient, and the server takes both of its
steps from that. Two sums that weigh the same updates differently could be solved for one site's.
"""

import functools
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.base.options import Options
from keras_models.core.structures import Update, flatten, size_in_bytes, unflatten
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ServerState
from tff_algos.options.rounds import Feature
from tff_algos.rounds.round import ClientOutput
from tff_algos.rounds.uploads import Mean, Sum, Upload
from tff_algos.templates.averaging import supervised_update
from tff_algos.templates.method import RoundMethod
from tff_algos.templates.setting import RunRequest


class Scaffold(RoundMethod[Options]):
    """The server's control c is its state's `optimizer`. A client's state is `{"control": cᵢ}`."""

    defaults: ClassVar = {"optimizer": "sgd"}  # also for pretrained models
    features = frozenset({Feature.SECURE_SUM})
    limitation = "its clients also send their controls, which the server must sum as they are"

    @classmethod
    def resolve_options(cls, options: Options, request: RunRequest) -> Options:
        if request.local.optimizer != "sgd" or request.local.momentum:
            raise InputError("scaffold needs plain SGD. Leave out --optimizer and --momentum.")
        return options

    def new_client_state(self, number: int) -> dict[str, Any]:
        return {"control": self._zeros}

    def initial_optimizer(self) -> tf.Tensor:
        return tf.zeros(self._zeros.shape)

    def send(self, state: ServerState) -> Any:
        return state.model, state.optimizer

    def client_step(self, received: Any, client_state: Any, context: ClientContext) -> ClientOutput:
        (weights, control), client_control = received, client_state["control"]
        drift = {"model": unflatten(control - client_control, weights.trainable)}
        trained = supervised_update(
            self.network,
            weights,
            context,
            adjust_gradients=lambda gradients: tf.nest.map_structure(tf.add, gradients, drift),
        )
        update = Update.between(weights, trained.weights)
        step_sum = tf.cast(trained.steps, tf.float32) * context.rate
        change = tf.where(step_sum > 0, -flatten(update.trainable) / step_sum - control, 0.0)
        uploads, state = {"model": update, "control": change}, {"control": client_control + change}
        if self.setting.population.at_sites:
            gradient = update._replace(trainable=unflatten(state["control"], update.trainable))
            uploads = {"gradient": gradient, "work": (step_sum, tf.sign(step_sum))}
        return ClientOutput(uploads, trained.loss, trained.steps, state)

    def uploads(self) -> dict[str, Upload]:
        if self.setting.population.at_sites:
            return {"gradient": Mean(by_examples=False), "work": Sum(is_statistic=True)}
        return {"model": Mean(), "control": Sum()}

    def server_step(self, state: ServerState, totals: dict[str, Any]) -> ServerState:
        if self.setting.population.at_sites:
            totals = _from_gradient(totals["gradient"], totals["work"], state.optimizer)
        control = state.optimizer + totals["control"] / self.setting.population.client_count
        model = self.network.constrained(totals["model"].added_to(state.model))
        return state._replace(model=model, optimizer=control)

    @functools.cached_property
    def _zeros(self) -> np.ndarray:
        return np.zeros(size_in_bytes(self.network.weight_spec.trainable) // 4, np.float32)


def _from_gradient(gradient: Update, work: Any, control: tf.Tensor) -> dict[str, Any]:
    """Returns a simulation's totals, if all clients take part and take equally many steps.

    c stands in for the clients' old controls, so it forgets the noise that sites add.
    """
    step_sums, clients = work
    length = tf.math.divide_no_nan(step_sums, clients)
    update = gradient._replace(trainable=tuple(-length * part for part in gradient.trainable))
    return {"model": update, "control": clients * (flatten(gradient.trainable) - control)}
