"""FedProx: Li et al. 2020, "Federated Optimization in Heterogeneous Networks", arXiv:1812.06127."""

import dataclasses

import tensorflow as tf

from keras_models.base.options import Options, option
from keras_models.core.network import Network
from keras_models.core.structures import Weights
from tff_algos.client.context import ClientContext
from tff_algos.client.loop import Groups
from tff_algos.core.types import ClientResult
from tff_algos.templates.averaging import AveragingMethod, supervised_update


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedProxOptions(Options):
    mu: float = option(
        0.01, "μ, in the term μ/2 · ‖θ − global model‖² that the loss adds.", least=0
    )


def proximal_update(
    network: Network, weights: Weights, context: ClientContext, mu: float
) -> ClientResult:
    def pull(groups: Groups) -> tf.Tensor:
        pairs = zip(groups["model"], weights.trainable, strict=True)
        return mu * tf.add_n([tf.nn.l2_loss(local - shared) for local, shared in pairs])

    return supervised_update(network, weights, context, penalty=pull)


class FedProx(AveragingMethod[FedProxOptions]):
    options_class = FedProxOptions
    trains_in_blocks = True

    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        return proximal_update(network, weights, context, self.options.mu)
