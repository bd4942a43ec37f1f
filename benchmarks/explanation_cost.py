"""The time and memory of `fedweave predict --explain`, and how far sampled values are from exact.

    python benchmarks/explanation_cost.py DATA

DATA holds heart_disease.csv and uci_har.csv.gz. Each model is FedAvg's default. A larger input
repeats its table's rows. The error is a row's summed absolute error over its summed absolute
contributions, against 4,096 orders, which are exact for up to 15 columns.
"""

import csv
import gzip
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

Table = list[list[str]]
# The file, its client and label, how many other columns to keep, and each input's rows and orders.
CASES = [
    ("heart_disease.csv", "hospital", "disease", 10, {100: 32, 100_000: 32}),
    ("heart_disease.csv", "hospital", "disease", 13, {100: 32, 100_000: 32}),
    ("uci_har.csv.gz", "subject", "activity", 500, {100: 32, 100_000: 2}),
]
ROWS_TO_COMPARE = 10


def fedweave(*words: object) -> str:
    """Runs a command, and returns its seconds and its peak memory."""
    command = [Path(sys.executable).with_name("fedweave"), *map(str, words)]
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def read(path: Path, client: str, label: str, columns: int) -> Table:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        rows = [*csv.DictReader(file)]
    names = [client, label, *[name for name in rows[0] if name not in (client, label)][:columns]]
    order = np.random.default_rng(0).permutation(len(rows))
    return [names, *([rows[index][name] for name in names] for index in order)]


def write(path: Path, table: Table, rows: int) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([table[0], *itertools.islice(itertools.cycle(table[1:]), rows)])
    return path


def contributions(model: Path, rows: Path, orders: int) -> np.ndarray:
    out = rows.with_name("out.csv")
    fedweave("predict", model, rows, "--out", out, "--explain", "--explain_orders", orders)
    with out.open(newline="") as file:
        cells = [
            [row[n] for n in row if n.startswith("contribution_")] for row in csv.DictReader(file)
        ]
    return np.array(cells, float)


def measure(table: Table, sizes: dict[int, int], folder: Path) -> None:
    client, label, *columns = table[0]
    data, run, model, rows = (folder / name for name in ("data", "run", "model", "rows.csv"))
    write(rows, table, len(table) - 1)
    fedweave("partition", rows, "--out", data, "--label", label, "--client_column", client)
    fedweave("train", data, "--out", run, "--method", "fedavg", "--rounds", 20)
    fedweave("export", run, "--out", model)
    for size, orders in sizes.items():
        predict = ("predict", model, write(rows, table, size), "--out", folder / "out.csv")
        print(f"{len(columns)} columns, {size:,} rows: {fedweave(*predict)}.")
        explained = fedweave(*predict, "--explain", "--explain_orders", orders)
        print(f"Explained, with {orders} orders: {explained}.")
    best = contributions(model, write(rows, table, ROWS_TO_COMPARE), 4096)
    for orders in (2, 8, 32, 128):
        errors = np.abs(contributions(model, rows, orders) - best).sum(1) / np.abs(best).sum(1)
        print(f"{orders} orders: a mean error of {errors.mean():.1%}, at most {errors.max():.1%}.")


for name, *chosen, sizes in CASES:
    with tempfile.TemporaryDirectory() as scratch:
        measure(read(Path(sys.argv[1], name), *chosen), sizes, Path(scratch))
