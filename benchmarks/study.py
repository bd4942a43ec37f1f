"""What the accuracy benchmarks share: runs that are kept and never repeated, and table cells."""

import argparse
import csv
import hashlib
import json
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import pipelines
from pipelines.experiments.intervals import estimate

SEEDS = (0, 1, 2)
TUNING_SEED = 100  # and above: their partitions choose settings, and give no final figure
TUNING_SEEDS = tuple(TUNING_SEED + seed for seed in SEEDS)


class Study:
    def __init__(self, out: Path) -> None:
        self.out = out
        out.mkdir(parents=True, exist_ok=True)

    def subset(self, file: Path, rows: int, seed: int) -> Path:
        """Random training images and the test split. For tuning, other training images instead."""
        path = self.out / f"{file.stem}-{rows}-{seed}.npz"
        if not path.exists():
            arrays = dict(np.load(file))
            order = np.random.default_rng(seed).permutation(len(arrays["y_train"]))
            for key in "xy":
                shuffled = arrays[f"{key}_train"][order]
                arrays[f"{key}_train"] = shuffled[:rows]
                if seed >= TUNING_SEED:
                    arrays[f"{key}_test"] = shuffled[rows : rows + 2000]
            np.savez(path, **arrays)
        return path

    def data(self, file: Path, **options: Any) -> Path:
        path = self._place("data", file.name, options)
        return path if path.exists() else pipelines.partition(file, path, **options)

    def run(self, data: Path, **options: Any) -> dict[str, Any]:
        """The summary, with the run's `path`, its `history` and its `cpu_seconds`."""
        path = self._place(options["method"], data.name, options)
        if not (timed := path.with_suffix(".seconds")).exists():
            started = time.process_time()
            self.train(data, path, options)
            timed.write_text(str(time.process_time() - started))
        with (path / "metrics.csv").open() as file:
            history = list(csv.DictReader(file))
        own = {"path": path, "history": history, "cpu_seconds": float(timed.read_text())}
        return json.loads((path / "summary.json").read_text()) | own

    def train(self, data: Path, path: Path, options: dict[str, Any]) -> None:
        pipelines.train(data, path, resume=True, **options)

    def _place(self, kind: str, source: str, options: dict[str, Any]) -> Path:
        text = json.dumps([source, options], sort_keys=True, default=str)
        return self.out / f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def halved(study: Study, file: Path, *, test_split: bool = False) -> Path:
    """The images at half their side, which makes a hundred runs affordable."""
    path = study.out / f"{file.stem}-halved{'-and-test' * test_split}.npz"
    if not path.exists():
        arrays, kept = np.load(file), {}
        for split in ("train", "test")[: 1 + test_split]:
            x, suffix = arrays[f"x_{split}"], f"_{split}" * test_split
            x = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).mean(axis=(2, 4))
            kept[f"x{suffix}"] = x.round().astype(np.uint8).squeeze()
            kept[f"y{suffix}"] = arrays[f"y_{split}"].ravel()
        np.savez(path, **kept)
    return path


def run_stages(description: str | None, stages: list[Callable[[Any], None]], *files: str) -> None:
    """Calls those named on the command line, with the paths of `files` and a `study`."""
    named = {stage.__name__: stage for stage in stages}
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="+", choices=list(named))
    for name in files:
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="where runs are kept")
    given = parser.parse_args()
    given.study = Study(given.out)
    for name in given.stages:
        named[name](given)


def mean(shares: Iterable[float]) -> str:
    return f"{100 * statistics.mean(map(float, shares)):.1f}"


def each(shares: Iterable[float]) -> str:
    """The mean in percent, then each."""
    shares = list(shares)
    return f"{mean(shares)} ({', '.join(mean([share]) for share in shares)})"


def with_interval(shares: list[float], sign: str = "") -> str:
    """Formats the mean in percent, with half the width of its 95% interval."""
    found = estimate([100 * share for share in shares])
    half = f" ± {found['interval'][1] - found['mean']:.1f}" if found["interval"] else ""
    return f"{found['mean']:{sign}.1f}{half}"


def megabytes(summaries: Iterable[dict[str, Any]]) -> str:
    return f"{statistics.mean(s['bytes_down'] + s['bytes_up'] for s in summaries) / 1e6:,.0f}"


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
