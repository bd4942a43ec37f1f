"""Opens a run's runtime, chooses its devices, and records both."""

import contextlib
import logging
import os
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from keras_models.base.errors import InputError
from keras_models.core.gpus import warn_of_gpus
from keras_models.core.structures import Weights, size_in_bytes
from pipelines.options.training import RuntimeOptions, TrainOptions
from tff_algos import runtime

Strategy: TypeAlias = tf.distribute.Strategy | None  # None if a client uses only one device
# A guess, not a measurement: below it, exchanging gradients should cost more than it saves.
_MIRRORED_FROM_BYTES = 40_000_000
_log = logging.getLogger("fedweave")


@contextlib.contextmanager
def open_runtime(options: RuntimeOptions) -> Iterator[None]:
    """Runs TFF computations on the runtime that the options name, inside a `with` block."""
    warn_of_gpus()
    try:
        with runtime.using(_new_runtime(options)):
            yield
    except runtime.ClusterError as error:
        raise InputError(str(error)) from None


def _new_runtime(options: RuntimeOptions) -> Any:
    if options.runtime == "ray":
        return runtime.RayRuntime(options.ray_address, options.workers)
    if options.runtime == "local":
        return runtime.LocalRuntime(options.workers)
    return runtime.ReferenceRuntime()


def prepare_devices(options: TrainOptions) -> list[str]:
    """Names the devices that share a run's work, or none if it runs on a single one.

    Call it before any op runs: the CPU can't be split in two later.
    """
    warn_of_gpus()
    several = options.runtime == "local" and len(runtime.gpus()) > 1
    if options.strategy == "single" or (options.strategy == "auto" and not several):
        return []
    if not several:
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        with contextlib.suppress(RuntimeError):  # TensorFlow has started: take what it has
            tf.config.set_logical_device_configuration(cpu, halves)
    devices = tf.config.list_logical_devices("GPU" if several else "CPU")
    if len(devices) < 2:
        raise InputError(
            f"TensorFlow has already started with one device. Run --strategy {options.strategy} "
            "in a new process."
        )
    return [device.name for device in devices]


def choose_strategy(options: TrainOptions, models: Iterable[Weights]) -> Strategy:
    """Chooses the strategy for these models. Without one, each device gets its own clients."""
    if not (names := prepare_devices(options)):
        return None
    size, chosen = max(size_in_bytes(weights) for weights in models), options.strategy
    if chosen == "auto":
        splits_batches = size >= _MIRRORED_FROM_BYTES and not options.protects_people
        chosen = "mirrored" if splits_batches else "spread"
        _log.info("For a model of %.1f MB, the strategy is %s.", size / 1e6, chosen)
    if chosen == "spread":
        runtime.current().spread_over(names)
        return None
    # Unlike NCCL's and the collective ops, this reduction lets clients run side by side.
    return tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())


def describe(strategy: Strategy) -> dict[str, Any]:
    """Returns what must stay the same for a run to repeat bit for bit."""
    spread = runtime.current().devices
    devices = strategy.extended.worker_devices if strategy else spread
    devices = devices or ["GPU:0" if runtime.gpus() else "CPU:0"]
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "devices": [device.rpartition("device:")[2] for device in devices],
        "cpu": cpu.group(1) if cpu else platform.machine(),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "onednn": os.environ.get("TF_ENABLE_ONEDNN_OPTS"),
        "threads_per_op": tf.config.threading.get_intra_op_parallelism_threads(),
    }
