"""FedProx: Li et al. 2020, "Federated Optimization in Heterogeneous Networks", arXiv:1812.06127."""

import dataclasses

import tensorflow as tf

from keras_models.network import Network, Weights
from keras_models.options import Options, option
from tff_algos.averaging import AveragingMethod, Worked, supervised_work
from tff_algos.local_training import Groups
from tff_algos.visits import Visit


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedProxOptions(Options):
    mu: float = option(0.01, "The loss adds μ/2 · ‖θ − global‖².", least=0)


def proximal_work(network: Network, weights: Weights, visit: Visit, mu: float) -> Worked:
    def pull(groups: Groups) -> tf.Tensor:
        pairs = zip(groups["model"], weights.trainable, strict=True)
        return mu * tf.add_n([tf.nn.l2_loss(own - shared) for own, shared in pairs])

    return supervised_work(network, weights, visit, penalty=pull)


class FedProx(AveragingMethod):
    options_class = FedProxOptions

    def work(self, network: Network, weights: Weights, visit: Visit) -> Worked:
        return proximal_work(network, weights, visit, self.options.mu)
