"""A method whose server and clients both keep state: FedDyn (Acar et al. 2021).

A client minimises `loss(w) − <g, w> + α/2 · ‖w − global‖²`, where g is the gradient of its loss at
the end of its last round. The server keeps h, the mean of g over all clients.

    pip install ./examples/own_method
    fedweave train DATA --out RUN --method feddyn --alpha 0.1
"""

import dataclasses

from tff_algos import ClientOutput, Mean, Options, RoundMethod, Sum, option
import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedDynOptions(Options):
    alpha: float = option(0.01, "α, the strength of the dynamic regulariser.", least=1e-9)


class FedDyn(RoundMethod):
    options_class = FedDynOptions

    def initial_optimizer(self):
        return [np.zeros_like(weights) for weights in self.network.get_weights().trainable]

    def new_client_state(self, number):
        return {f"g{index}": zeros for index, zeros in enumerate(self.initial_optimizer())}

    def client_step(self, received, client_state, context):
        alpha, start = self.options.alpha, received.trainable
        old = [client_state[f"g{index}"] for index in range(len(start))]

        def penalty(groups):
            terms = zip(groups["model"], start, old, strict=True)
            return tf.add_n([tf.reduce_sum(alpha / 2 * (w - s) ** 2 - g * w) for w, s, g in terms])

        trained = context.train_model(self.network, received, penalty=penalty)
        update = [*map(tf.subtract, trained.weights.groups["model"], start)]
        statistics = [*map(tf.subtract, trained.weights.statistics, received.statistics)]
        state = {f"g{index}": g - alpha * update[index] for index, g in enumerate(old)}
        uploads = {"update": update, "statistics": statistics, "count": 1}
        return ClientOutput(uploads, trained.loss, trained.steps, state)

    def uploads(self):
        return {"update": Mean(by_examples=False), "statistics": Mean(), "count": Sum()}

    def server_step(self, state, totals):
        alpha, update = self.options.alpha, totals["update"]
        share = tf.cast(totals["count"], tf.float32) / self.setting.population.client_count
        h = [old - alpha * share * u for old, u in zip(state.optimizer, update, strict=True)]
        terms = zip(state.model.trainable, update, h, strict=True)
        model = state.model._replace(
            trainable=[weights + u - mean / alpha for weights, u, mean in terms],
            statistics=[*map(tf.add, state.model.statistics, totals["statistics"])],
        )
        return state._replace(model=model, optimizer=h)
