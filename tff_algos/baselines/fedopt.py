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
        "adam", "It takes the mean update for a negative gradient."
    )
    server_learning_rate: float | None = option(
        None, "By default 1 for momentum, and 0.003 for adam and yogi.", least=0
    )
    server_momentum: float = option(0.9, "The momentum, or β₁.", least=0, below=1)
    adaptivity: float = option(0.001, "τ, added to the root in adam and yogi.", least=1e-12)

    def build(self) -> Optimizer:
        optimizers, rate = tff.learning.optimizers, self.server_learning_rate
        if self.server_optimizer == "momentum":
            return optimizers.build_sgdm(
                1.0 if rate is None else rate, self.server_momentum or None
            )
        build = optimizers.build_adam if self.server_optimizer == "adam" else optimizers.build_yogi
        return build(0.003 if rate is None else rate, self.server_momentum, 0.99, self.adaptivity)


class FedOpt(FedAvg[FedOptOptions]):
    options_class = FedOptOptions

    def server_optimizer(self) -> Optimizer:
        return self.options.build()
