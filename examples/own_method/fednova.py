"""A method with a round of its own: FedNova (Wang et al. 2020, arXiv:2007.07481).

In FedAvg, a client that takes more steps pulls the model further. Here each client divides its
update by its steps, and the server multiplies the mean by the clients' mean number of steps.

    pip install ./examples/own_method
    fedweave train DATA --out RUN --method fednova
"""

from tff_algos import ClientOutput, Mean, RoundMethod, Sum
import tensorflow as tf


class FedNova(RoundMethod):
    def client_step(self, received, client_state, context):
        trained = context.train_model(self.network, received)
        steps = tf.maximum(tf.cast(trained.steps, tf.float32), 1.0)
        trainable = zip(trained.weights.groups["model"], received.trainable, strict=True)
        statistics = zip(trained.weights.statistics, received.statistics, strict=True)
        examples = tf.cast(context.examples, tf.int64)
        uploads = {
            "step": [(after - before) / steps for after, before in trainable],
            "statistics": [after - before for after, before in statistics],
            "work": (examples * tf.cast(trained.steps, tf.int64), examples),
        }
        return ClientOutput(uploads, trained.loss, trained.steps)

    def uploads(self):
        return {"step": Mean(), "statistics": Mean(), "work": Sum()}

    def server_step(self, state, totals):
        steps, examples = totals["work"]
        mean_steps = tf.cast(steps / examples, tf.float32)
        trainable = zip(state.model.trainable, totals["step"], strict=True)
        statistics = zip(state.model.statistics, totals["statistics"], strict=True)
        model = state.model._replace(
            trainable=[weights + mean_steps * step for weights, step in trainable],
            statistics=[value + change for value, change in statistics],
        )
        return state._replace(model=model)
