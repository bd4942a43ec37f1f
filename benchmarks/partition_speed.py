"""Time and peak memory of `fedweave partition`, as a whole command.

python benchmarks/partition_speed.py fashion_mnist.npz --scheme labels:4 --clients 100
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

with tempfile.TemporaryDirectory() as scratch:
    command = [
        Path(sys.executable).with_name("fedweave"),
        "partition",
        "--out",
        scratch,
        *sys.argv[1:],
    ]
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - started
megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
print(f"{seconds:.1f} s, {megabytes:.0f} MB at the peak")
