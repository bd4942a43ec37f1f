"""Measures what screening a site's rows and blanking its updates cost, in accuracy and in time.

The sites run in this process. All arms train on the same shares, and score the same test rows.
"""

import contextlib
import csv
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "tests")]
import harness

import pipelines
from keras_models.tasks.classification import Classification
from pipelines.data.dataset import Examples
from pipelines.sites import rare_values
from pipelines.sites.site_rows import SiteRows
from support.plain_updates import plain_updates
from support.sites import Federation

SEEDS = range(3)


def heart(data: Path, out: Path) -> None:
    """Trains FedAvg at the four hospitals of heart_disease.csv."""
    header, *rows = _read(data / "heart_disease.csv")
    column = header.index("hospital")
    names = sorted({row[column] for row in rows})
    sites = {name: [header, *(row for row in rows if row[column] == name)] for name in names}
    _compare("heart_disease", sites, out, label="disease", drop="hospital")


def news(data: Path, out: Path) -> None:
    """Trains FedAvg on ag_news_7600.csv, which is dealt in turn to four sites."""
    header, *rows = _read(data / "ag_news_7600.csv")
    sites = {f"site{number}": [header, *rows[number::4]] for number in range(4)}
    _compare("ag_news", sites, out, label="label", text="title,text")


def speed() -> None:
    """Screens 100,000 rows of 561 normally distributed numbers, in six classes."""
    random, rows = np.random.default_rng(0), np.arange(100_000)
    inputs = {str(name): random.standard_normal(len(rows), np.float32) for name in range(561)}
    examples = Examples(inputs, random.integers(0, 6, len(rows)), rows, rows)
    features = [{"input": name, "type": "number"} for name in inputs]
    started = time.process_time()
    rare_values.screened(examples, features, Classification(6), rare_values.Removed())
    print(f"{time.process_time() - started:.2f} s of CPU time")


def _compare(name: str, sites: dict[str, Any], out: Path, **reading: str) -> None:
    harness.header("data", "defences", "accuracy", "by seed")
    for arm in ("default", "no blanking", "nor screening"):
        scores = []
        for seed in SEEDS:
            folder = out / f"{name}-{arm}-{seed}"
            off = mock.patch.dict(SiteRows.__init__.__kwdefaults__, is_screened=False)
            with (
                contextlib.nullcontext() if arm == "default" else plain_updates(),
                off if arm == "nor screening" else contextlib.nullcontext(),
                Federation(folder, sites, seed=seed, **reading) as federation,
            ):
                summary = pipelines.train(
                    federation.kit, folder / "run", method="fedavg", seed=seed
                )
            scores.append(summary["accuracy"])
        by_seed = ", ".join(harness.mean_percent([score]) for score in scores)
        harness.row(name, arm, harness.mean_percent(scores), by_seed)


def _read(file: Path) -> list[list[str]]:
    with file.open(newline="", encoding="utf-8") as lines:
        return [*csv.reader(lines)]


if __name__ == "__main__":
    harness.run_stage(__doc__, heart, news, speed)
