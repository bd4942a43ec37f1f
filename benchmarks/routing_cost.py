"""What `zero_shot` costs in an export of cnn experts as their number M grows, at K = 2.

    python benchmarks/routing_cost.py DATA

DATA is a dataset of images. The exports take turns on the rows of the same unseen clients.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import pipelines
from pipelines.data.dataset import Dataset
from tfx_artifacts.export.saved_model import Export

TRAINING = {"method": "ddome", "model": "cnn", "top_k": 2, "adapt": True, "pretrain_steps": 100}

dataset, signatures = Dataset(Path(sys.argv[1])), {}
for experts in (5, 20):
    with tempfile.TemporaryDirectory() as scratch:
        run, model = Path(scratch, "run"), Path(scratch, "model")
        pipelines.train(dataset.path, run, experts=experts, rounds=2, **TRAINING)
        signatures[experts] = Export(pipelines.export(run, model)).load().signatures

clients = [dataset.read(number).inputs["inputs"] for number in dataset.numbers("unseen")]
print("| rows | M = 5, median ms | M = 20 | ratio |\n|---|---|---|---|")
for rows in (1, 32, 256):
    times = {experts: [] for experts in signatures}
    for images in clients * 5:
        for experts, own in signatures.items():
            started = time.perf_counter()
            own["zero_shot"](inputs=images[:rows])
            times[experts].append(1000 * (time.perf_counter() - started))
    few, many = map(statistics.median, times.values())
    print(f"| {rows} | {few:.1f} | {many:.1f} | {many / few:.2f} |")
