"""How often the reported 95% intervals cover chance, on tables whose labels are coin flips.

python benchmarks/no_signal.py [TABLES]
"""

import csv
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from harness import header, row

import pipelines

READING = {"label": "y", "client_column": "site", "server_share": 0}
# Enough to learn the training rows by heart, so that any leak shows.
TRAINING = {"model": "mlp-64", "rounds": 10, "local_epochs": 10, "learning_rate": 0.2}
PEOPLE = 240


def write(path: Path, people: np.ndarray, seed: int, *, with_ids: bool) -> Path:
    """Writes a row for each of `people`. With ids, a person's rows differ in one column."""
    random = np.random.default_rng(seed)
    cells, labels = (
        random.normal(size=(2 * PEOPLE, 20)).round(2),
        random.integers(2, size=2 * PEOPLE),
    )
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["site", *(f"x{n}" for n in range(20)), "y", *["patient_id", "bp"] * with_ids]
        )
        for person in people:
            visit = [f"P{person}", round(random.normal(), 2)] * with_ids
            writer.writerow(["abcd"[person % 4], *cells[person], labels[person], *visit])
    return path


def repeated_people(folder: Path, seed: int) -> tuple[Path, dict[str, Any]]:
    people = np.repeat(
        np.arange(PEOPLE // 3), np.random.default_rng(seed).integers(2, 10, PEOPLE // 3)
    )
    return write(folder / "in.csv", people, seed, with_ids=True), {}


def copies(folder: Path, seed: int) -> tuple[Path, dict[str, Any]]:
    people = np.random.default_rng(seed).integers(PEOPLE, size=2 * PEOPLE)
    return write(folder / "in.csv", people, seed, with_ids=False), {}


def appended_month(folder: Path, seed: int) -> tuple[Path, dict[str, Any]]:
    before = write(folder / "before.csv", np.arange(PEOPLE), seed, with_ids=False)
    data = pipelines.partition(before, folder / "before", **READING)
    pipelines.train(data, folder / "run", method="fedavg", **TRAINING)
    people = np.random.default_rng(seed).permutation(PEOPLE + 40)
    return write(folder / "in.csv", people, seed, with_ids=False), {"init": folder / "run"}


logging.getLogger("fedweave").setLevel(logging.ERROR)
tables = int(sys.argv[1]) if sys.argv[1:] else 20
header(
    "tables",
    "mean accuracy",
    "verdict",
    "own_test",
    "global_test",
    "each client",
    "said to beat a constant",
)
for kind in (repeated_people, copies, appended_month):
    results = []
    for seed in range(tables):
        with tempfile.TemporaryDirectory() as name:
            file, options = kind(folder := Path(name), seed)
            data = pipelines.partition(file, folder / "data", **READING)
            study = pipelines.compare(
                data, folder / "out", methods="fedavg", seeds=3, **TRAINING, **options
            )
        verdict, (own,), (pooled,) = (
            study["verdict"],
            *(p["methods"] for p in study["protocols"].values()),
        )
        by_client = [scores["intervals"]["accuracy"] for scores in own["clients"].values()]
        covers = [
            low <= 0.5 <= high
            for low, high in (e["interval"] for e in (verdict["score"], own, pooled))
        ]
        clients = np.mean([low <= 0.5 <= high for low, high in filter(None, by_client)])
        results.append([own["mean"], *covers, clients, verdict["constant"]["clear"]])
    row(kind.__name__.replace("_", " "), *(f"{share:.0%}" for share in np.mean(results, axis=0)))
