"""The GPUs of this process, and how much work each of them takes."""

import functools
import os

import tensorflow as tf

from keras_models.core.tensorflow_compat import memory_limits

WORKERS_PER_GPU = 2  # one prepares a client while the other's runs; each holds its activations
_BYTES_WITHOUT_GPU = 2**30


@functools.cache
def gpus() -> tuple[str, ...]:
    """Names the visible GPUs, without starting them. One that is split counts as its parts."""
    splits = map(tf.config.get_logical_device_configuration, tf.config.get_visible_devices("GPU"))
    count = sum(len(parts) if parts else 1 for parts in splits)
    return tuple(f"GPU:{number}" for number in range(count))


def usual_workers() -> int:
    """Returns how many clients should run at once: two on each GPU, or else one on each core."""
    return WORKERS_PER_GPU * len(gpus()) or len(os.sched_getaffinity(0))


@functools.cache
def bytes_per_worker() -> int:
    """Returns the memory that a worker's clients may take on the smallest GPU."""
    return min(memory_limits("GPU")) // WORKERS_PER_GPU if gpus() else _BYTES_WITHOUT_GPU
