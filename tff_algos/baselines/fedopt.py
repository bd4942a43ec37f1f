"""FedOpt: Reddi et al. 2021, "Adaptive Federated Optimization", arXiv:2003.00295."""

import dataclasses
from typing import Literal

import tensorflow_federated as tff

from keras_models.base.options import Options, option
from tff_algos.baselines.fedavg import FedAvg
from tff_algos.client.loop import Optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class FedOptOptions(Options):
    server_optimizer: Literal["momentum", "adam", "yogi"] = option(
        "adam", "The server's optimizer. It treats the mean update as a negative gradient."
    )
    server_learning_rate: float | None = option(
        None, "Its learning rate. By default 1 for momentum, and 0.003 for adam and yogi.", least=0
    )
    server_momentum: float = option(0.9, "Its momentum, or β₁ for adam and yogi.", least=0, below=1)
    adaptivity: float = option(
        0.001, "τ, which adam and yogi add to their denominator.", least=1e-12
    )


class FedOpt(FedAvg[FedOptOptions]):
    options_class = FedOptOptions

    def server_optimizer(self) -> Optimizer:
        options, optimizers = self.options, tff.learning.optimizers
        kind, rate = options.server_optimizer, options.server_learning_rate
        if rate is None:
            rate = 1.0 if kind == "momentum" else 0.003
        if kind == "momentum":
            return optimizers.build_sgdm(rate, options.server_momentum or None)
        build = optimizers.build_adam if kind == "adam" else optimizers.build_yogi
        return build(rate, options.server_momentum, 0.99, options.adaptivity)
