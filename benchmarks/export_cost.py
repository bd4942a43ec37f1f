"""What an export's `zero_shot` costs with more experts, and with `--adapt`.

python benchmarks/export_cost.py experts --data DATASET_OF_IMAGES --out runs/experts_cost
python benchmarks/export_cost.py adapt --study runs/uci_har/study
"""

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from analyses import exported, repeats
from harness import header, row, run_stage, take_turns

import pipelines
from pipelines.data.dataset import Dataset


def experts(data: Path, out: Path) -> None:
    """Times exports of 5 and of 20 cnn experts, with K = 2, on the same unseen clients."""
    options = {"method": "ddome", "model": "cnn", "top_k": 2, "adapt": True, "pretrain_steps": 100}
    dataset, models = Dataset(data), {}
    for count in (5, 20):
        pipelines.train(data, out / str(count), resume=True, experts=count, rounds=2, **options)
        models[count] = exported(out / str(count))
    clients = [dataset.read(number).inputs["inputs"] for number in dataset.numbers("unseen")]

    def on_next_client(model: Any, rows: int) -> Callable[[], Any]:
        images = itertools.cycle(clients)
        return lambda: model.signatures["zero_shot"](inputs=next(images)[:rows])

    header("rows", "M = 5, median ms", "M = 20", "ratio")
    for rows in (1, 32, 256):
        calls = {count: on_next_client(model, rows) for count, model in models.items()}
        few, many = take_turns(calls, 5 * len(clients)).values()
        row(rows, f"{1000 * few:.1f}", f"{1000 * many:.1f}", f"{many / few:.2f}")


def adapt(study: Path) -> None:
    """Times the first repeat's exports of a comparison made by studies/zero_shot.toml."""
    dataset, models = next(repeats(study, "fedavg", "adapted"))
    inputs = dataset.read(*dataset.numbers("unseen")).inputs
    header("rows", "plain, CPU ms", "`--adapt`, CPU ms")
    for count in (1000, 10_000):
        rows = {name: tf.constant(x[np.arange(count) % len(x)]) for name, x in inputs.items()}
        calls = (functools.partial(model.signatures["zero_shot"], **rows) for model in models)
        medians = take_turns(dict(enumerate(calls)), 15, time.process_time)
        row(count, *(f"{1000 * seconds:.1f}" for seconds in medians.values()))


if __name__ == "__main__":
    run_stage(__doc__, experts, adapt)
