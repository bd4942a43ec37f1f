"""The random numbers of differential privacy, which come from a cryptographic generator.

That is OpenSSL's, which the operating system seeds. No seed decides a draw, and earlier draws
don't predict later ones, as they do with the generators of NumPy and TensorFlow.
"""

import math
import ssl
from collections.abc import Sequence

import numpy as np

# A single floating-point draw leaves gaps that tell to which number it was added. A sum of four
# does not (Holohan and Braghin 2021, arXiv:2107.10138). Opacus's secure mode does the same.
_DRAWS = 4
_AT_ONCE = 2**14


def words(count: int) -> np.ndarray:
    """Returns that many random uint64."""
    return np.frombuffer(ssl.RAND_bytes(8 * int(count)), np.uint64)


def uniform(count: int) -> np.ndarray:
    """Returns that many float64, spread evenly between 0 and 1, and never equal to either."""
    return ((words(count) >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def gaussian(deviation: float, shape: int | Sequence[int] = ()) -> np.ndarray:
    """Returns float64 Gaussian noise with a mean of 0 and that standard `deviation`."""
    from scipy.special import ndtri  # here, so that a run without privacy does not wait for it

    noise = np.empty(shape)
    flat = noise.reshape(-1)
    for start in range(0, flat.size, _AT_ONCE):
        part = flat[start : start + _AT_ONCE]
        part[:] = ndtri(uniform(_DRAWS * part.size)).reshape(_DRAWS, -1).sum(axis=0)
    noise *= deviation / math.sqrt(_DRAWS)
    return noise
