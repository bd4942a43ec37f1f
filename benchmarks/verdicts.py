"""Checks what `fedweave compare` concludes, on real data.

    python benchmarks/verdicts.py hospitals --data FOLDER --out runs
    python benchmarks/verdicts.py twins --data FOLDER --out runs
    python benchmarks/verdicts.py default --data FOLDER --out runs [--datasets uci_har]

FOLDER holds the files that `CASES` names. Finished runs in --out are not repeated, so a time is
right only for a new --out.
"""

import argparse
import itertools
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import csv
from scipy import stats
from sklearn import impute, linear_model, metrics, model_selection, pipeline, preprocessing

import pipelines
from keras_models.tasks.metrics import METRICS
from pipelines.reports.text.figures import span
from pipelines.reports.text.verdict import answers, recommended_row

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "heart": ("heart_disease.csv", {"label": "disease", "client_column": "hospital"}),
    "uci_har": ("uci_har.csv.gz", {"label": "activity", "client_column": "subject"}),
    "london_schools": (
        "london_schools.csv.gz",
        {"label": "exam_score", "client_column": "school", "task": "regression"},
    ),
    "fashion_domains": ("fashion_mnist.npz", {"scheme": "labels:4", "domains": 5}),
}
_SPLITS, _TEST_SHARE, _TWINS = 20, 0.2, 8


def dataset(name: str, given: argparse.Namespace) -> Path:
    file, options = CASES[name]
    path = given.out / name / "data"
    return path if path.exists() else pipelines.partition(given.data / file, path, **options)


def scikit_learn_gains(file: Path) -> np.ndarray:
    """Returns each split's AUC of one logistic regression on all hospitals, less that of each
    hospital's own. It shares no code with fedweave."""
    table = csv.read_csv(file)
    hospital, y = (table[name].to_numpy() for name in ("hospital", "disease"))
    x = np.column_stack([one.to_numpy() for one in table.drop(["hospital", "disease"]).columns])

    def fitted(rows: np.ndarray) -> Any:
        return pipeline.make_pipeline(
            impute.SimpleImputer(add_indicator=True, keep_empty_features=True),
            preprocessing.StandardScaler(),
            linear_model.LogisticRegressionCV(Cs=5, cv=3, scoring="neg_log_loss", max_iter=1000),
        ).fit(x[rows], y[rows])

    def gain(seed: int) -> float:
        splits = [
            model_selection.train_test_split(
                rows, test_size=_TEST_SHARE, stratify=y[rows], random_state=seed
            )
            for rows in (np.flatnonzero(hospital == name) for name in np.unique(hospital))
        ]
        together = fitted(np.concatenate([train for train, _ in splits]))
        scores = [
            [
                metrics.roc_auc_score(y[test], one.predict_proba(x[test])[:, 1])
                for one in (together, fitted(train))
            ]
            for train, test in splits
            if np.bincount(y[test]).min() >= 5
        ]
        return float(np.subtract(*np.mean(scores, axis=0)))

    return np.array([*map(gain, range(_SPLITS))])


def hospitals(given: argparse.Namespace) -> None:
    gains = 100 * scikit_learn_gains(given.data / CASES["heart"][0])
    for name, overlap in (("plain", 0), ("corrected", _TEST_SHARE / (1 - _TEST_SHARE))):
        error = gains.std(ddof=1) * np.sqrt(1 / _SPLITS + overlap)
        low, high = stats.t.interval(0.95, _SPLITS - 1, gains.mean(), error)
        print(f"scikit-learn, {name} interval: {gains.mean():.1f} points ({low:.1f} to {high:.1f})")
    _study("heart", given, metric="auc")


def twins(given: argparse.Namespace) -> None:
    """Compares each pair of eight variants that differ only in their seed."""
    for name in given.datasets or ["heart"]:
        variants = {f"seed {n}": {"method": "fedavg", "seed": 10 * n} for n in range(_TWINS)}
        found = pipelines.compare(
            dataset(name, given),
            given.out / name / "twins",
            variants=variants,
            rounds=20,
            workers=given.workers,
        )
        for protocol, own in found["protocols"].items():
            clear = [one["clear"] for one in own["differences"]]
            print(f"{name}, {protocol}: {sum(clear)} of {len(clear)} pairs are called different")


def default(given: argparse.Namespace) -> None:
    for name in given.datasets or itertools.islice(CASES, 1, None):
        _study(name, given)


def _study(name: str, given: argparse.Namespace, **options: Any) -> None:
    data, started = dataset(name, given), (time.perf_counter(), time.process_time())
    found = pipelines.compare(data, given.out / name / "study", workers=given.workers, **options)
    wall, cpu = time.perf_counter() - started[0], time.process_time() - started[1]
    print(f"{name}: {wall:.0f} s, {cpu:.0f} s of CPU", *answers(found), sep="\n  ")
    best, shown = (
        found["protocols"][found["verdict"]["protocol"]]["methods"][0],
        METRICS[found["metric"]],
    )
    row = recommended_row(found)
    inside = row and best["interval"][0] <= row["mean"] <= best["interval"][1]
    print(
        f"  The best on test data is {best['name']}: {shown.format(best['mean'])} "
        f"({span(best['interval'], shown)}). The recommended is "
        f"{'inside' if inside else 'OUTSIDE'}.",
        flush=True,
    )


if __name__ == "__main__":
    stages = {stage.__name__: stage for stage in (hospitals, twins, default)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=stages)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--datasets", type=lambda names: names.split(","))
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.ERROR, format="%(message)s", force=True)
    logging.getLogger("fedweave").setLevel(logging.INFO)
    stages[arguments.stage](arguments)
