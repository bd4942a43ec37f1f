"""Time and peak memory of `fedweave partition`, as a whole command.

python benchmarks/partition_speed.py fashion_mnist.npz --scheme labels:4 --clients 100
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FEDWEAVE = Path(sys.executable).with_name("fedweave")


def measure(title: str, *command: object) -> float:
    """Prints the seconds, and the peak memory of the largest process."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{title} failed")
    print(f"{title}: {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MB at the peak", flush=True)
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure("partition", FEDWEAVE, "partition", "--out", scratch, *sys.argv[1:])
