"""LSS as a `Method`, for the training driver."""

from typing import ClassVar

from keras_models.core.network import Network
from keras_models.core.structures import Weights
from tff_algos.client.context import ClientContext
from tff_algos.core.types import ClientResult
from tff_algos.methods.lss.client import in_blocks, superior_soup
from tff_algos.methods.lss.options import LssOptions
from tff_algos.options.local import SILO_DEFAULTS
from tff_algos.rounds.round import Blocks
from tff_algos.templates.averaging import AveragingMethod


class Lss(AveragingMethod[LssOptions]):
    options_class = LssOptions
    protocol = "global_test"
    defaults = SILO_DEFAULTS
    presets: ClassVar = {
        "paper": {"learning_rate": 0.0005, "affinity": 3, "diversity": 3, "lambda_scale": "none"}
    }

    def client_update(
        self, network: Network, weights: Weights, context: ClientContext
    ) -> ClientResult:
        return superior_soup(network, weights, context, self.options)

    def blocks(self, network: Network) -> Blocks:
        return in_blocks(network, self.options)
