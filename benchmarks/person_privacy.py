"""Measures `--privacy_unit person` at ε = 4, on three tables that are each cut into four sites.

    python benchmarks/person_privacy.py cut --data data --out cut
    python benchmarks/person_privacy.py accuracy|speed --cut cut
    python benchmarks/opacus_reference.py cut

A row is a person. Every run takes FedAvg's defaults, and `predict` scores its export exactly.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from harness import header, mean_percent, partitioned, row, run_stage
from pyarrow import csv

import pipelines

# Each table's file, its label, the column whose values are dealt to the sites, and unused columns.
TABLES = {
    "uci_har": ("uci_har.csv.gz", "activity", "subject", []),
    "thermal_comfort": (
        "thermal_comfort.csv.gz",
        "thermal_preference",
        "building",
        ["building_inferred", "cooling_type", "climate", "country"],
    ),
    "heart_disease": ("heart_disease.csv", "disease", "hospital", []),
}
SITES, SEEDS, TEST_SHARE, VALIDATION_SHARE = 4, 5, 0.2, 0.15
PRIVATE = {"epsilon": 4, "delta": 1e-5, "privacy_unit": "person"}


def cut(data: Path, out: Path) -> None:
    """Writes each table's rows as sites.csv, validation.csv and test.csv."""
    for name, (file, label, source, unused) in TABLES.items():
        table = csv.read_csv(data / file)
        sites = np.unique(table[source].to_numpy(), return_inverse=True)[1] % SITES
        table = table.drop([source, *unused]).rename_columns({label: "label"})
        draws = np.random.default_rng(0).random(len(table))
        part = np.digitize(draws, [TEST_SHARE, TEST_SHARE + VALIDATION_SHARE])
        (out / name).mkdir(exist_ok=True)
        csv.write_csv(table.filter(part == 0), out / name / "test.csv")
        csv.write_csv(table.filter(part == 1), out / name / "validation.csv")
        table = table.append_column("site", pa.array([f"site{site}" for site in sites]))
        csv.write_csv(table.filter(part == 2), out / name / "sites.csv")


def accuracy(cut: Path) -> None:
    """Prints the accuracy on the test rows, which no site holds."""
    header("table", "without privacy", "ε = 4", "lowest", "highest")
    for name in TABLES:
        plain = _test_accuracy(cut / name)
        private = [_test_accuracy(cut / name, seed=seed, **PRIVATE) for seed in range(SEEDS)]
        row(name, *map(mean_percent, ([plain], private, [min(private)], [max(private)])))


def speed(cut: Path) -> None:
    """Prints a round's milliseconds. By default a private round takes one step, not an epoch."""
    header("table", "plain", "private", "private, a whole epoch")
    for name in TABLES:
        times = []
        for options in ({}, PRIVATE, {**PRIVATE, "steps_per_epoch": 0}):
            with tempfile.TemporaryDirectory() as scratch:
                times.append(_train(cut / name, scratch, rounds=30, **options)["seconds_per_round"])
        row(name, *(f"{1000 * seconds:.0f}" for seconds in times))


def _train(folder: Path, scratch: str, **options: Any) -> dict[str, Any]:
    reading = {"label": "label", "client_column": "site", "group_column": "row"}
    data = partitioned(folder / "sites.csv", folder / "data", server_share=0, **reading)
    return pipelines.train(data, Path(scratch, "run"), method="fedavg", **options)


def _test_accuracy(folder: Path, **options: Any) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        model, predicted = Path(scratch, "model"), Path(scratch, "predicted.csv")
        _train(folder, scratch, **options)
        pipelines.export(Path(scratch, "run"), model)
        pipelines.predict(model, folder / "test.csv", predicted)
        labels = (csv.read_csv(file)["label"] for file in (predicted, folder / "test.csv"))
        return statistics.fmean(a == b for a, b in zip(*labels, strict=True))


if __name__ == "__main__":
    run_stage(__doc__, cut, accuracy, speed)
