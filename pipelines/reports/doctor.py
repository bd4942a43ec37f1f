"""`doctor`: what is installed, which devices TensorFlow finds, and why a GPU is not in use."""

import ctypes
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from pipelines.reports.documents import say, table

INSTALL_TFF = (
    "pip install --no-deps --ignore-requires-python tensorflow-federated==0.87.0 "
    "tensorflow-privacy==0.9.0"
)
_PACKAGES = ["fedweave", "tensorflow", "keras", "tensorflow-federated", "ml-metadata"]
_PACKAGES += ["apache-beam", "dask", "ray"]


def doctor() -> dict[str, Any]:
    """Checks the installation.

    Returns:
        The packages' `versions`, the number of `cores`, the `gpus` in use and any `gpu_warnings`.
        If no GPU is in use, `gpu_problem` says why.
    """
    import tensorflow as tf

    from keras_models.core.gpus import gpu_warnings

    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    gpus = [device.get("device_name", "GPU") for device in details]
    return {
        "versions": {"python": platform.python_version(), **{n: _version(n) for n in _PACKAGES}},
        "cores": len(os.sched_getaffinity(0)),
        "gpus": gpus,
        "gpu_warnings": gpu_warnings(),
        "gpu_problem": None if gpus else why_no_gpu(tf.test.is_built_with_cuda()),
    }


def why_no_gpu(built_with_cuda: bool) -> str:
    if not built_with_cuda:
        return "This TensorFlow was built without CUDA. Install tensorflow, not tensorflow-cpu."
    if (shown := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is {shown!r}, which hides every GPU. Unset it."
    if not (driver := _open("libcuda.so.1")):
        if _has_nvidia_card():
            return "There is an NVIDIA card, but no driver. Install it; in Docker pass --gpus all."
        return "This machine shows no NVIDIA GPU."
    if status := driver.cuInit(0):
        return f"NVIDIA's driver does not start (CUDA error {status}). See what nvidia-smi says."
    if not _version("nvidia-cudnn-cu12"):
        return "TensorFlow needs CUDA 12 and cuDNN 9. Install fedweave with its extra [cuda]."
    return "The driver and CUDA are installed. Set TF_CPP_MIN_LOG_LEVEL=0 to see what fails."


def show_doctor(diagnosis: dict[str, Any]) -> None:
    rows = ((name, version or "not installed") for name, version in diagnosis["versions"].items())
    table(["package", "version"], rows)
    say(f"{diagnosis['cores']} CPU cores.")
    if diagnosis["gpus"]:
        say(f"GPUs in use: {', '.join(diagnosis['gpus'])}.", *diagnosis["gpu_warnings"])
    else:
        say(f"No GPU is in use. {diagnosis['gpu_problem']}")
    if not diagnosis["versions"]["tensorflow-federated"]:
        say(f"Training needs: {INSTALL_TFF}")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _open(library: str) -> Any:
    try:
        return ctypes.CDLL(library)
    except OSError:
        return None


def _has_nvidia_card() -> bool:
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    return any(file.read_text().strip() == "0x10de" for file in vendors)
