"""`train` without flags on survival, signals, forecasts and masks, each beside its baseline.

    python benchmarks/tasks.py survival|signals|forecasts|masks|cost --data FOLDER --out FOLDER

Each stage prints its table. `survival` also leaves the rows and the predictions, which
cox_reference.py then compares with scikit-survival.
"""

import csv
import gzip
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from harness import FEDWEAVE, header, mean_percent, measure, partitioned, row, run_stage

import pipelines
from pipelines.data.dataset import Dataset

PARTITIONS = 5
SURVIVAL = {"task": "survival", "label": "time,event", "client_column": "region", "drop": "site"}
SERIES = {"label": "kwh", "client_column": "household", "time_column": "hour", "horizon": 24}
INPUTS: dict[str, tuple[str, dict[str, Any]]] = {  # the file, and the options of `partition`
    "survival": ("tcga_brca_survival.csv.gz", SURVIVAL),
    "signals": ("myo_emg_raw.npz", {"client_column": "client"}),
    "forecasts": ("swiss_households.csv.gz", {"task": "forecast", **SERIES}),
    "masks": ("nuclei_segmentation_64.npz", {"client_column": "client"}),
}
POOLED = [("sgd", 0.05), ("sgd", 0.15), ("adam", 0.003)]


def survival(data: Path, out: Path) -> None:
    """Has twice the usual partitions, since each tests only about 30 events."""
    for seed in range(2 * PARTITIONS):
        dataset = _dataset("survival", data, out, seed)
        scores = _trained(dataset, run := out / f"survival{seed}")["protocols"]["global_test"]
        clients, arrays = dataset.numbers("anchor", "train"), dict[str, Any]()
        parts = {share: dataset.read(*clients, share=share) for share in ("main", "validation")}
        parts["server"] = dataset.read(*dataset.pools["pretrain"]["parts"])
        parts["test"] = dataset.read(*clients, share="test")
        for share, (inputs, targets, *_) in parts.items():
            arrays |= {f"x_{share}": np.column_stack([*inputs.values()]), f"y_{share}": targets}
        table = {f["column"]: parts["test"].inputs[f["input"]] for f in dataset.features}
        risk, *curve = pipelines.predict(pipelines.export(run, f"{run}.model"), table).values()
        arrays |= {"risk": risk, "curves": np.column_stack(curve[: len(dataset.classes)])}
        arrays |= {name: scores[name] for name in ("concordance", "integrated_brier")}
        np.savez(f"{run}.npz", times=np.array(dataset.classes, float), **arrays)


def signals(data: Path, out: Path) -> None:
    """Tests raw windows and their features on the same people."""
    accuracies = []
    for seed in range(PARTITIONS):
        table = {"client_column": "subject", "label": "gesture", "seed": seed}
        features = Dataset(partitioned(data / "myo_emg.csv.gz", out / f"table{seed}.data", **table))
        people = [str(int(features.clients[n]["id"][1:])) for n in features.numbers("unseen")]
        raw = _dataset("signals", data, out, seed, unseen_ids=people)
        runs = _trained(raw, out / f"signals{seed}"), _trained(features, out / f"table{seed}")
        accuracies.append([summary["accuracy"] for summary in runs])
    header("raw windows", "features", "difference")
    row(
        *map(mean_percent, np.transpose(accuracies)),
        _interval(100 * np.subtract(*np.transpose(accuracies))),
    )


def forecasts(data: Path, out: Path) -> None:
    runs = [
        _trained(_dataset("forecasts", data, out, seed), out / f"forecasts{seed}")
        for seed in range(PARTITIONS)
    ]
    header("error", "no flags", "last day", "last value", "percent less than the last day's")
    for metric in ("rmse", "mae"):
        ours, season = (np.array([run[p + metric] for run in runs]) for p in ("", "seasonal_"))
        last = statistics.fmean(run["trivial"][metric] for run in runs)
        means = (f"{mean:.3f}" for mean in (ours.mean(), season.mean(), last))
        row(metric, *means, _interval(100 * (1 - ours / season)))


def masks(data: Path, out: Path) -> None:
    """Leaves out each source in turn. Validation data chooses the pooled optimizer and round."""
    header("left out", "its Dice", "pooled", "the others' Dice", "pooled")
    for source in range(6):
        dataset = _dataset("masks", data, out, source, unseen_ids=[str(source)])
        trials = []
        for optimizer, rate in POOLED:
            pooled = {"method": "centralized", "rounds": 40, "steps_per_epoch": 0}
            pooled |= {"optimizer": optimizer, "learning_rate": rate}
            pooled |= {"validate_every": 5, "patience": 8}
            trials.append(_trained(dataset, out / f"pooled{source}-{rate}", **pooled))
        best = max(trials, key=lambda summary: summary["validation"]["dice"])
        runs = _trained(dataset, out / f"masks{source}"), best
        scores = (run["protocols"][p] for p in ("unseen_clients", "own_test") for run in runs)
        row(source, *(f"{score['dice']:.3f}" for score in scores))


def cost(data: Path, out: Path) -> None:
    """Times each command on the file, and on ten times its rows, with ten times the clients."""
    header("task", "size", "partition", "train", "predict")
    for name, (file, options) in INPUTS.items():
        larger = _enlarged(data / file, out, options["client_column"])
        for size, rows in (("1×", data / file), ("10×", larger)):
            dataset, run, model = (out / f"{name}{size}.{end}" for end in ("data", "run", "model"))
            flags = [f"--{flag}={value}" for flag, value in options.items()]
            costs = [measure(FEDWEAVE, "partition", rows, "--out", dataset, *flags)]
            costs.append(measure(FEDWEAVE, "train", dataset, "--out", run, "--method=fedavg"))
            pipelines.export(run, model)
            costs.append(measure(FEDWEAVE, "predict", model, rows, "--out", f"{run}.npz"))
            row(name, size, *(f"{seconds:.0f} s, {memory:,} MB" for seconds, memory in costs))


def _enlarged(file: Path, out: Path, client: str) -> Path:
    """Writes ten copies, with other clients. They differ a little, or they would count as one."""
    path, random = out / f"ten_times_{file.name}", np.random.default_rng(0)
    if file.suffix == ".npz":
        arrays = dict(np.load(file))
        rows = len(arrays["x"])
        arrays = {k: np.concatenate([v] * 10) if len(v) == rows else v for k, v in arrays.items()}
        arrays["x"] ^= random.integers(2, size=arrays["x"].shape, dtype=arrays["x"].dtype)
        arrays[client] = 10 * arrays[client].astype(int) + np.arange(10 * rows) // rows
        np.savez_compressed(path, **arrays)
        return path
    with gzip.open(path, "wt", 1, newline="") as target:
        for copy in range(10):
            with gzip.open(file, "rt") as source:
                reader = csv.DictReader(source)
                writer = csv.DictWriter(target, reader.fieldnames or [])
                if not copy:
                    writer.writeheader()
                for cells in reader:
                    if "age_at_index" in cells:
                        cells["age_at_index"] = float(cells["age_at_index"]) + copy / 10
                    writer.writerow(cells | {client: f"{cells[client]}-{copy}"})
    return path


def _dataset(name: str, data: Path, out: Path, seed: int, **changes: Any) -> Dataset:
    file, options = INPUTS[name]
    folder = out / f"{name}{seed}.data"
    return Dataset(partitioned(data / file, folder, seed=seed, **options, **changes))


def _trained(dataset: Dataset, run: Path, **options: Any) -> dict[str, Any]:
    """Returns the run's summary, and trains it unless an earlier call did."""
    if not (summary := run / "summary.json").exists():
        pipelines.train(dataset.path, run, **options)
    return json.loads(summary.read_text())


def _interval(values: Iterable[float]) -> str:
    from scipy import stats

    sample = [*values]
    half_width = stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample)
    return f"{statistics.fmean(sample):.1f} ± {half_width:.1f}"


if __name__ == "__main__":
    run_stage(__doc__, survival, signals, forecasts, masks, cost)
