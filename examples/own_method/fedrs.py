"""A method of your own: FedAvg, but a client damps the logits of the classes that it lacks, so
that it does not unlearn them (FedRS: Li and Zhan, KDD 2021).

    pip install ./examples/own_method
    fedweave compare DATA --out DIR --methods fedavg,fedrs --damping 0.5
"""

import dataclasses

from tff_algos import AveragingMethod, ClientResult, Options, option
import tensorflow as tf


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedRsOptions(Options):  # each field becomes a flag, with its help and its checks
    damping: float = option(0.5, "Multiplies the logits of absent classes. 1 is FedAvg.", least=0)


class FedRs(AveragingMethod):
    options_class = FedRsOptions
    needs = {"has_classes": "it damps the logits of classes"}  # other tasks are refused

    def client_update(self, network, weights, context):
        """Trains the server's `weights` on one client. It is traced once, as a graph."""
        present = tf.reduce_sum(tf.one_hot(context.client["y"], network.classes), axis=0) > 0
        scale = tf.where(present, 1.0, self.options.damping)

        def loss(groups, statistics, batch, seed):
            x, y = batch
            current = weights._replace(trainable=groups["model"], statistics=statistics)
            output = network(current, x, seed)
            return context.loss(y, scale * output.logits) + output.penalty, output.statistics

        trained = context.train(loss, {"model": weights.trainable}, weights.statistics)
        return ClientResult.of(trained, weights)
