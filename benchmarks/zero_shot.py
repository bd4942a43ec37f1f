"""`train` without flags on new clients, beside tuned FedOpt and scikit-learn on the pooled rows.

    python benchmarks/zero_shot.py pooled|fedopt|automatic --data FOLDER --out FOLDER
    python benchmarks/zero_shot.py table --out FOLDER

Each stage writes a small result for each partition, and skips those that it finds. Several
processes may share the work. To run only some datasets, name them in the variable ONLY, as a,b.
"""

import json
import os
import shutil
import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import FEDWEAVE, header, measure, partitioned, row, run_stage
from sklearn import ensemble, linear_model, neural_network
from sklearn.exceptions import ConvergenceWarning

import pipelines
from pipelines.data.dataset import Dataset

Rows = tuple[np.ndarray, np.ndarray]
Result = dict[str, Any]
PARTITIONS = 5
HOSPITALS = ("cleveland", "hungary", "switzerland", "va_long_beach")
KINDS_OF_BUILDING = "building_inferred,cooling_type,climate,country"
DATASETS: dict[str, dict[str, Any]] = {  # the options of `partition`
    "uci_har.csv.gz": {"client_column": "subject", "label": "activity"},
    "daily_sports.csv.gz": {"client_column": "subject", "label": "activity", "unseen_clients": 2},
    "myo_emg.csv.gz": {"client_column": "subject", "label": "gesture"},
    "mnist_by_writer.npz": {"client_column": "client"},
    "phone_watch.csv.gz": {
        "client_column": "client",
        "label": "activity",
        "group_column": "subject",
        "drop": "device,placement",
    },
    "thermal_comfort.csv.gz": {
        "client_column": "building",
        "label": "thermal_preference",
        "drop": KINDS_OF_BUILDING,
    },
    "gas_drift.csv.gz": {
        "client_column": "batch",
        "label": "gas",
        "drop": "concentration",
        "unseen_clients": 2,
    },
    "london_schools.csv.gz": {
        "client_column": "school",
        "label": "exam_score",
        "task": "regression",
    },
    "heart_disease.csv": {"client_column": "hospital", "label": "disease"},
}


def pooled(data: Path, out: Path) -> None:
    """Fits scikit-learn's models to the training clients' and the server's rows together."""
    _for_each_partition(data, out, "pooled", _pooled)


def fedopt(data: Path, out: Path) -> None:
    """Tunes FedOpt's optimizer, the clients' rate and the last round on validation data."""
    _for_each_partition(data, out, "fedopt", _fedopt)


def automatic(data: Path, out: Path) -> None:
    """Runs `fedweave train` without flags, and scores single rows as `serving_default` would."""
    _for_each_partition(data, out, "automatic", _automatic)


def table(out: Path) -> None:
    """Prints the means over the partitions. "Pooled" is the model whose mean is best."""
    header("clients", "pooled", "FedOpt", "no flags", "gain", "single rows", "routed", "seconds")
    for name in map(_name, DATASETS):
        results = {
            stage: [json.loads(file.read_text()) for file in sorted(out.glob(f"{name}/*/{stage}"))]
            for stage in ("pooled", "fedopt", "automatic")
        }
        if len({*map(len, results.values())}) == 1 and results["pooled"]:
            row(name, *_cells(results))


def _cells(results: dict[str, list[Result]]) -> list[str]:
    from scipy import stats

    ours, is_error = results["automatic"], results["automatic"][0]["metric"] == "rmse"
    scale, digits = (1, 2) if is_error else (100, 1)

    def scores(stage: str, key: str) -> np.ndarray:
        return scale * np.array([result[key] for result in results[stage]])

    def mean(stage: str, key: str = "score") -> str:
        return f"{scores(stage, key).mean():.{digits}f}"

    best = (min if is_error else max)(
        results["pooled"][0], key=lambda model: scores("pooled", model).mean()
    )
    gains = scores("automatic", "score") - scores("pooled", best)
    half_width = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    return [
        f"{mean('pooled', best)} ({best})",
        mean("fedopt"),
        mean("automatic"),
        f"{gains.mean():+.{digits}f} ± {half_width:.{digits}f}",
        mean("automatic", "single_rows"),
        f"{sum(result['experts'] > 1 for result in ours)} of {len(ours)}",
        f"{max(result['seconds'] for result in ours):.0f}",
    ]


def _for_each_partition(
    data: Path, out: Path, stage: str, score: Callable[[Dataset, Path], Result]
) -> None:
    for file, options in DATASETS.items():
        if _name(file) not in os.environ.get("ONLY", _name(file)).split(","):
            continue
        for number, changes in enumerate(_splits(file)):
            folder = out / _name(file) / str(number)
            work = folder / f"{stage}.work"
            if (folder / stage).exists() or work.exists():  # another process has this one
                continue
            work.mkdir(parents=True)
            try:
                dataset = Dataset(partitioned(data / file, folder / "data", **options, **changes))
                (folder / stage).write_text(json.dumps(result := score(dataset, work)))
            finally:
                shutil.rmtree(work)
            print(_name(file), number, result, flush=True)


def _name(file: str) -> str:
    return file.partition(".")[0]


def _splits(file: str) -> list[dict[str, Any]]:
    if file == "heart_disease.csv":
        return [{"seed": seed, "unseen_ids": [name]} for seed, name in enumerate(HOSPITALS)]
    return [{"seed": seed} for seed in range(PARTITIONS)]


def _automatic(dataset: Dataset, work: Path) -> Result:
    seconds, _ = measure(FEDWEAVE, "train", dataset.path, "--out", work / "run")
    summary = json.loads((work / "run" / "summary.json").read_text())
    metric = summary["metric"]
    return {
        "metric": metric,
        "score": summary[metric],
        "single_rows": _single_rows(work / "run", dataset),
        "experts": summary["plan"]["experts"],
        "adaptation": (summary["adaptation"] or {}).get("chosen"),
        "flags": summary["choice"]["flags"],
        "seconds": round(seconds, 1),
    }


def _single_rows(run: Path, dataset: Dataset) -> float:
    import tensorflow as tf

    model = tf.saved_model.load(pipelines.export(run, run.with_name("model")))
    scores = []
    for number in dataset.numbers("unseen"):
        inputs, y, *_ = dataset.read(number)
        outputs = model.signatures["serving_default"](**tf.nest.map_structure(tf.constant, inputs))
        predicted = outputs["class_id" if dataset.task.has_classes else "prediction"].numpy()
        scores.append(_score(dataset, predicted.ravel(), y.ravel()))
    return statistics.mean(scores)


def _fedopt(dataset: Dataset, work: Path) -> Result:
    """Images get the `cnn`, and fewer settings, since each takes as long as all of a table's."""
    images = dataset.features[0]["type"] == "image"
    grid = {"server_optimizer": ["momentum", "adam"], "learning_rate": [0.0125, 0.05]}
    grid["learning_rate"] = [0.05] if images else grid["learning_rate"]
    options = {"method": "fedopt", "model": "cnn" if images else "mlp", "patience": 5}
    best = pipelines.sweep(dataset.path, work, over=grid, **options)["best"]
    summary = pipelines.evaluate(work / best["run"])
    return {"score": summary[summary["metric"]], **best["settings"]}


def _pooled(dataset: Dataset, _: Path) -> Result:
    """Validation data chooses each kind of model's penalty, or its number of trees."""
    training = dataset.numbers("anchor", "train")
    parts = _rows(dataset, *training), _rows(dataset, *dataset.pools["pretrain"]["parts"])
    x, y = map(np.concatenate, zip(*parts, strict=True))
    validation = [_rows(dataset, number) for number in dataset.numbers("validation")] or [
        _rows(dataset, number, share="validation")
        for number in training
        if dataset.clients[number]["shares"]["validation"]
    ]
    unseen = [_rows(dataset, number) for number in dataset.numbers("unseen")]

    def mean_score(predicted: np.ndarray, clients: list[Rows]) -> float:
        by_client = np.split(predicted, np.cumsum([len(y) for _, y in clients])[:-1])
        pairs = zip(by_client, clients, strict=True)
        return statistics.mean(_score(dataset, values, y) for values, (_, y) in pairs)

    def scores(models: list[Any]) -> Iterator[tuple[float, float]]:
        for model in models:
            model.fit(x, y)
            stages = getattr(model, "staged_predict", lambda x, model=model: [model.predict(x)])
            both = (stages(np.vstack([x for x, _ in clients])) for clients in (validation, unseen))
            for validated, tested in zip(*both, strict=True):
                yield mean_score(validated, validation), mean_score(tested, unseen)

    best = max if dataset.task.has_classes else min
    return {
        name: best([*scores(models)][::-1], key=lambda pair: pair[0])[1]  # the last wins a tie
        for name, models in _sklearn_models(dataset.task.has_classes).items()
    }


def _sklearn_models(classes: bool) -> dict[str, list[Any]]:
    """Lists each kind's settings, with scikit-learn's default last."""
    if classes:
        linear = [linear_model.LogisticRegression(C=c, max_iter=300) for c in (0.01, 0.1, 10, 1)]
        boosting, mlp = ensemble.HistGradientBoostingClassifier, neural_network.MLPClassifier
    else:
        linear = [linear_model.Ridge(alpha) for alpha in (1000, 100, 10, 1)]
        boosting, mlp = ensemble.HistGradientBoostingRegressor, neural_network.MLPRegressor
    return {
        "linear": linear,
        "boosting": [boosting(random_state=0)],
        "mlp": [mlp(alpha=1.0, max_iter=60, random_state=0), mlp(random_state=0)],
    }


def _rows(dataset: Dataset, *parts: int, share: str = "main") -> Rows:
    """Reads rows as standardised numbers, flags for missing ones, and one-hot categories."""
    inputs, y, *_ = dataset.read(*parts, share=share)
    columns = []
    for feature in dataset.features:
        cells = inputs[feature["input"]]
        if feature["type"] == "image":
            columns.append(cells.reshape(len(y), -1) / 255)
        elif feature["type"] == "category":
            columns += [np.char.lower(cells.astype(str)) == v for v in feature["vocabulary"]]
        else:
            columns.append(np.nan_to_num((cells - feature["mean"]) / (feature["scale"] or 1)))
            columns += [np.isnan(cells)] * feature["flag_missing"]
    return np.column_stack(columns).astype(np.float32), y.ravel()


def _score(dataset: Dataset, predicted: np.ndarray, y: np.ndarray) -> float:
    if dataset.task.has_classes:
        return float(np.mean(predicted == y))
    return float(np.sqrt(np.mean((predicted - y) ** 2)))


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    run_stage(__doc__, pooled, fedopt, automatic, table)
