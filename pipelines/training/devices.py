"""Where a run computes: its runtime, its devices, and a record of both."""

import contextlib
import logging
import os
import platform
import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_models.options import InputError
from pipelines.training.options import RuntimeOptions
from tff_algos import runtime

_log = logging.getLogger("fedweave")


def open_runtime(options: RuntimeOptions) -> contextlib.AbstractContextManager[None]:
    if options.runtime == "local":
        return runtime.using(runtime.LocalRuntime(options.workers))
    _log.warning("TFF's worker listens on every network interface, without authentication.")
    return runtime.using(runtime.ReferenceRuntime())


def choose_strategy(name: str, runtime_name: str) -> tf.distribute.Strategy | None:
    """Without two GPUs, `mirrored` splits the CPU into two logical devices."""
    kind = "GPU" if len(tf.config.list_physical_devices("GPU")) > 1 else "CPU"
    if name == "mirrored" and runtime_name == "tff":
        raise InputError("TFF's own runtime has one device. Leave out --strategy or --runtime.")
    if name != "mirrored" and (name == "single" or kind == "CPU" or runtime_name == "tff"):
        return None
    if kind == "CPU":
        with contextlib.suppress(RuntimeError):  # TensorFlow has started: take what it has
            halves = [tf.config.LogicalDeviceConfiguration()] * 2
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0], halves
            )
    devices = [device.name for device in tf.config.list_logical_devices(kind)]
    if len(devices) < 2:
        raise InputError("TensorFlow has started with one device. Run mirrored in a new process.")
    # Unlike NCCL's and the collective ops, this reduction lets clients run side by side.
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def describe(strategy: tf.distribute.Strategy | None) -> dict[str, Any]:
    """What must stay the same for a run to repeat bit for bit."""
    alone = "GPU:0" if tf.config.list_physical_devices("GPU") else "CPU:0"
    devices = strategy.extended.worker_devices if strategy else [alone]
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "devices": [device.rpartition("device:")[2] for device in devices],
        "cpu": cpu.group(1) if cpu else platform.machine(),
        "tensorflow": tf.__version__,
        "onednn": os.environ.get("TF_ENABLE_ONEDNN_OPTS"),
        "threads_per_op": tf.config.threading.get_intra_op_parallelism_threads(),
    }
