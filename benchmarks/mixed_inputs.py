"""Shows that a model of text and a number beats a model of either alone.

    python benchmarks/mixed_inputs.py AG_NEWS.csv --out runs

The texts are AG News's. The number and the label are made up: a row is `up` if its number, plus 1
for half of the topics and minus 1 for the others, is above 0.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import pipelines

INPUTS = {
    "text": {"text": "text", "drop": "number"},
    "number": {"drop": "text"},
    "both": {"text": "text"},
}


def write_table(news: Path, path: Path) -> None:
    with news.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    raised = sorted({row["label"] for row in rows})[:2]
    numbers = np.random.default_rng(0).normal(0, 1.5, len(rows)).round(3)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "number", "label"])
        for row, number in zip(rows, numbers, strict=True):
            is_up = number + (1 if row["label"] in raised else -1) > 0
            writer.writerow([f"{row['title']} {row['text']}", number, "up" if is_up else "down"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("news", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    write_table(given.news, table := given.out / "table.csv")
    for name, options in INPUTS.items():
        data = pipelines.partition(table, given.out / name, clients=20, scheme="iid", **options)
        run = given.out / f"{name}-run"
        summary = pipelines.train(data, run, method="fedavg", rounds=40, max_tokens=48)
        print(f"{name}: {summary['accuracy']:.1%} on {summary['protocol']}", flush=True)


if __name__ == "__main__":
    main()
