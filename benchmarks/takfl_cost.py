"""A round's time and the peak memory of TAKFL beside FedDF, for 2, 3 and 6 prototypes.

Each is a whole `fedweave train`, with default settings and two clients a prototype in a round.

    python benchmarks/takfl_cost.py DATA
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTHS = {2: (16, 200), 3: (16, 66, 200), 6: (16, 32, 66, 100, 150, 200)}

print("| prototypes | method | seconds a round | peak MB |\n|---|---|---|---|")
for count, widths in WIDTHS.items():
    for method in ("feddf", "takfl"):
        with tempfile.TemporaryDirectory() as run:
            flags = (
                f"--method {method} --rounds 5 --pretrain_steps 0 --clients_per_round {2 * count}"
            )
            prototypes = ",".join(f"mlp-{width}" for width in widths)
            command = [
                Path(sys.executable).with_name("fedweave"),
                "train",
                sys.argv[1],
                "--out",
                run,
            ]
            process = subprocess.Popen(
                [*command, *flags.split(), "--prototypes", prototypes],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
            seconds = json.loads(Path(run, "summary.json").read_text())["seconds_per_round"]
        print(f"| {count} | {method} | {seconds:.2f} | {peak:.0f} |", flush=True)
