"""Checks the four methods, each strategy and an export on the GPUs, against the CPU's results.

    python benchmarks/gpu_check.py [--without_gpu]

`make gpu-check` runs it. A single GPU is split into two logical ones. With --without_gpu, two
logical CPU devices run the compiled step, which shows only that the check itself works.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np

import pipelines

DIGITS = Path(__file__).parents[1] / "examples" / "pipelines" / "digits.npz"
MODEL = "cnn-4-8-16"
METHODS: dict[str, dict[str, Any]] = {
    "ddome": {"experts": 3, "top_k": 2, "anchor_rounds": 0},
    "takfl": {"prototypes": f"{MODEL},mlp-16", "distill_epochs": 1, "lambdas": "1,1"},
    "lss": {"pool_size": 2, "local_epochs": 1, "optimizer": "sgd", "learning_rate": 0.05},
    "pfedmoe": {"architectures": "mlp-16"},
}
# The devices of `mirrored` each have their own batch statistics, and XLA's own random numbers.
WHEN_MIRRORED: dict[str, dict[str, Any]] = {
    "lss": {"interpolation": "off"},
    "pfedmoe": {"shared_weight": 0.5},
}
RUNS = [(method, way) for method in METHODS for way in ("single", "spread", "mirrored")]
TOLERANCE = 0.01  # a wrong shuffle moves an update by 0.07 or more, and rounding by under 0.002
_LOGICAL_GPU_MEGABYTES = 1500


def options_of(method: str, strategy: str) -> dict[str, Any]:
    shared = {"model": MODEL, "clients_per_round": 6, "batch_size": 16, "pretrain_steps": 0}
    special = WHEN_MIRRORED.get(method, {}) if strategy == "mirrored" else {}
    return {"method": method, **shared, **METHODS[method], **special}


def train(folder: Path, name: str, **options: Any) -> np.ndarray:
    """Returns the weights after the run, as one vector."""
    pipelines.train(folder / "data", folder / name, **options)
    with np.load(max((folder / name).glob("checkpoints/*/state.npz"))) as state:
        return np.concatenate([state[key].ravel() for key in state if state[key].dtype.kind == "f"])


def predict(folder: Path, run: str) -> np.ndarray:
    """Exports a run if that has not been done, and returns its probabilities for the digits."""
    if not (model := folder / f"{run}-model").exists():
        pipelines.export(folder / run, model)
    columns = pipelines.predict(model, DIGITS)
    return np.stack([values for values in columns.values() if values.dtype.kind == "f"])


def on_devices(folder: Path, without_gpu: bool) -> tuple[dict[Any, np.ndarray], np.ndarray] | None:
    """Returns None if there is no GPU. A `SystemExit` would reach the parent without its status."""
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)  # it would hide small faults
    cards = tf.config.list_physical_devices("CPU" if without_gpu else "GPU")
    if not cards:
        return None
    if len(cards) == 1:
        half = tf.config.LogicalDeviceConfiguration(None if without_gpu else _LOGICAL_GPU_MEGABYTES)
        tf.config.set_logical_device_configuration(cards[0], [half, half])
    weights = {}
    for method, way in RUNS:
        options = options_of(method, way) | {"strategy": way, "compile": "on", "rounds": 2}
        weights[method, way] = train(folder, f"{method}-{way}", **options)
    return weights, predict(folder, "ddome-single")


def on_cpu(folder: Path) -> tuple[dict[Any, list[np.ndarray]], np.ndarray]:
    """Returns each run's first and last weights, and what the other process's export predicts."""
    weights: dict[Any, list[np.ndarray]] = {}
    for method, way in RUNS:
        options = options_of(method, way)
        if way != "single" and options == options_of(method, "single"):
            weights[method, way] = weights[method, "single"]
        else:
            weights[method, way] = [
                train(folder, f"cpu-{method}-{way}-{n}", rounds=n, **options) for n in (0, 2)
            ]
    return weights, predict(folder, "ddome-single")


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """TensorFlow looks for its devices once in a process."""
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(folder: Path, without_gpu: bool) -> None:
    pipelines.partition(DIGITS, folder / "data", scheme="labels:4", domains=3, clients=12)
    if not (results := in_new_process(on_devices, folder, without_gpu)):
        sys.exit("TensorFlow sees no GPU. `fedweave doctor` says why.")
    found, predicted = results
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    expected, predicted_on_cpu = in_new_process(on_cpu, folder)
    errors = {
        f"{method}, {way}": np.linalg.norm(found[method, way] - last) / np.linalg.norm(last - first)
        for (method, way), (first, last) in expected.items()
    }
    errors["an export's probabilities"] = np.abs(predicted - predicted_on_cpu).max()
    print("| check | distance from the CPU's result | passed |\n|---|---|---|")
    for title, error in errors.items():
        print(f"| {title} | {error:.1e} | {'yes' if error < TOLERANCE else 'NO'} |")
    if not all(error < TOLERANCE for error in errors.values()):
        sys.exit("Some results differ from the CPU's. Train with --compile off, and report this.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--without_gpu", action="store_true")
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), parser.parse_args().without_gpu)
