import dataclasses
from typing import Literal

from keras_models.base.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class LssOptions(Options):
    pool_size: int = option(4, "N: models that a client trains, --local_epochs each.", least=1)
    interpolation: Literal["random", "off"] = option(
        "random", "Take each step's loss at a random point within the pool."
    )
    affinity: float = option(0.002, "λ_a, the pull towards the broadcast model. 0 is off.", least=0)
    diversity: float = option(0.002, "λ_d, the push from earlier members. 0 is off.", least=0)
    lambda_scale: Literal["gradient", "none"] = option(
        "gradient", "gradient multiplies both λ by the length of the loss's gradient at the start."
    )
