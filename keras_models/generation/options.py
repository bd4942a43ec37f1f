"""The options of `generate`. This module imports no TensorFlow."""

import dataclasses

from keras_models.base.options import Options, option

MAX_WRITTEN_TOKENS = 4096  # bounds the work that one row can ask of a server


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions(Options):
    tokens: int = option(
        200, "Largest number of tokens to write.", least=1, below=MAX_WRITTEN_TOKENS + 1
    )
    temperature: float = option(
        0.8, "Sampling temperature. 0 always takes the likeliest token.", least=0, below=100
    )
    seed: int = option(0, "Seed for sampling the tokens.", least=0, below=2**31)
