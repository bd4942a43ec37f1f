"""Warns users about their GPUs, since TensorFlow's own log is silenced."""

import functools
import logging

import tensorflow as tf

# The compute capabilities in TensorFlow 2.22's cuda_config.h. Kernels also serve later ones of the
# same major version.
_BUILT_FOR = ((6, 0), (7, 0), (8, 0), (8, 9), (9, 0))


@functools.cache  # once for each process
def warn_of_gpus() -> None:
    for warning in gpu_warnings():
        logging.getLogger("fedweave").warning("%s", warning)


def gpu_warnings() -> list[str]:
    """Returns warnings about the visible GPUs. It does not start them, which may take long."""
    gpus = [*map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))]
    if not gpus:
        return []
    warnings = [
        "On a GPU, TF32 matrix products and non-deterministic kernels change the last bits, so a "
        "repeated or resumed run may give slightly different weights."
    ]
    for major, minor in sorted({gpu["compute_capability"] for gpu in gpus}):
        if not any(major == built[0] and minor >= built[1] for built in _BUILT_FOR):
            warnings.append(
                f"TensorFlow has no kernels for a GPU of compute capability {major}.{minor}, and "
                "compiles them now. That can take 30 minutes or longer. Set "
                "CUDA_CACHE_MAXSIZE=4294967296 so that the driver keeps them for later runs."
            )
    return warnings
