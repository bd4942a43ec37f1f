"""Checks that the GPU check can't pass on a machine where it has checked nothing."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_check.py"


def test_the_gpu_check_fails_and_says_why_without_a_gpu():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, SCRIPT], env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("TensorFlow sees no GPU. `fedweave doctor` says why.\n")
