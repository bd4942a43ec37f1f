"""What scikit-learn's linear models reach on the same rows, as an independent reference.

    python benchmarks/sklearn_references.py schools|genes|hospitals --file FILE

The pooled models get the server's pretraining rows too, and choose their penalty on the
validation clients.
"""

import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from harness import header, mean_percent, row, run_stage
from pyarrow import csv
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pipelines
from pipelines.data.dataset import Dataset

Rows = tuple[np.ndarray, np.ndarray]
Score = Callable[[BaseEstimator, Rows], float]
PENALTIES = (0.1, 1, 10, 30, 100, 300, 1000, 3000)
HOSPITAL_SPLITS, TEST_SHARE = 20, 0.2


def schools(file: Path) -> None:
    """Scores one ridge regression for all schools, and one for each school."""
    pooled, alone = [], []
    for dataset in _partitions(file, label="exam_score", task="regression", client_column="school"):
        ridge = _pooled(dataset, Ridge, lambda model, rows: -_rmse(model, rows))
        pooled.append(_over(dataset, "unseen", ridge, _rmse))
        training = dataset.numbers("anchor", "train")
        splits = [(_rows(dataset, [n]), _rows(dataset, [n], "test")) for n in training]
        by_penalty = (
            statistics.mean(_rmse(Ridge(penalty).fit(*train), test) for train, test in splits)
            for penalty in (10, 30, 100)
        )
        alone.append(min(by_penalty))  # choosing on the test rows flatters this baseline
    header("protocol", "model", "RMSE")
    row("unseen_clients", "pooled ridge", f"{statistics.mean(pooled):.2f}")
    row("own_test", "ridge, each school alone", f"{statistics.mean(alone):.2f}")


def genes(file: Path) -> None:
    """Scores one logistic regression for each label, on all clients' rows."""

    def logistic(penalty: float) -> BaseEstimator:
        return OneVsRestClassifier(LogisticRegression(C=1 / penalty, max_iter=500))

    unseen, tested = [], []
    for dataset in _partitions(file, label="label_*"):
        model = _pooled(dataset, logistic, _auc)
        unseen.append(_over(dataset, "unseen", model, _auc))
        tested.append(_auc(model, _rows(dataset, dataset.numbers("anchor", "train"), "test")))
    header("macro AUC on unseen_clients", "on global_test")
    row(mean_percent(unseen), mean_percent(tested))


def hospitals(file: Path) -> None:
    """Prints the AUC that pooling the hospitals' rows gains. It shares no code with fedweave."""
    table = csv.read_csv(file)
    hospital, y = (table[name].to_numpy() for name in ("hospital", "disease"))
    features = table.drop(["hospital", "disease"]).columns
    x = np.column_stack([column.to_numpy() for column in features])

    def fitted(rows: np.ndarray) -> Any:
        return make_pipeline(
            SimpleImputer(add_indicator=True, keep_empty_features=True),
            StandardScaler(),
            LogisticRegressionCV(Cs=5, cv=3, scoring="neg_log_loss", max_iter=1000),
        ).fit(x[rows], y[rows])

    def auc(model: Any, rows: np.ndarray) -> float:
        return roc_auc_score(y[rows], model.predict_proba(x[rows])[:, 1])

    def gain(seed: int) -> float:
        splits = [
            train_test_split(rows, test_size=TEST_SHARE, stratify=y[rows], random_state=seed)
            for rows in (np.flatnonzero(hospital == name) for name in np.unique(hospital))
        ]
        pooled = fitted(np.concatenate([train for train, _ in splits]))
        return statistics.mean(
            auc(pooled, test) - auc(fitted(train), test)
            for train, test in splits
            if np.bincount(y[test]).min() >= 5
        )

    gains = 100 * np.array([*map(gain, range(HOSPITAL_SPLITS))])
    for name, overlap in (("plain", 0), ("corrected", TEST_SHARE / (1 - TEST_SHARE))):
        error = gains.std(ddof=1) * np.sqrt(1 / HOSPITAL_SPLITS + overlap)
        low, high = stats.t.interval(0.95, HOSPITAL_SPLITS - 1, gains.mean(), error)
        print(f"{gains.mean():.1f} points, with a {name} interval of {low:.1f} to {high:.1f}")


def _partitions(file: Path, **options: Any) -> Iterator[Dataset]:
    for seed in range(3):
        with tempfile.TemporaryDirectory() as scratch:
            yield Dataset(pipelines.partition(file, Path(scratch, "data"), seed=seed, **options))


def _pooled(
    dataset: Dataset, make: Callable[[float], BaseEstimator], score: Score
) -> BaseEstimator:
    clients = _rows(dataset, dataset.numbers("anchor", "train"))
    server = _rows(dataset, dataset.pools["pretrain"]["parts"])
    x, y = map(np.concatenate, zip(clients, server, strict=True))
    models = (make(penalty).fit(x, y) for penalty in PENALTIES)
    return max(models, key=lambda model: _over(dataset, "validation", model, score))


def _over(dataset: Dataset, role: str, model: BaseEstimator, score: Score) -> float:
    """Returns the unweighted mean over the clients with this role, as a run's summary does."""
    return statistics.mean(score(model, _rows(dataset, [n])) for n in dataset.numbers(role))


def _rows(dataset: Dataset, parts: Sequence[int], share: str = "main") -> Rows:
    inputs, y, *_ = dataset.read(*parts, share=share)
    columns = [(inputs[f["input"]] - f["mean"]) / (f["scale"] or 1) for f in dataset.features]
    return np.stack(columns, axis=1), y


def _rmse(model: BaseEstimator, rows: Rows) -> float:
    return float(root_mean_squared_error(rows[1], model.predict(rows[0])))


def _auc(model: BaseEstimator, rows: Rows) -> float:
    x, y = rows
    both = y.min(axis=0) < y.max(axis=0)
    return float(roc_auc_score(y[:, both], model.decision_function(x)[:, both]))


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)  # scikit-learn repeats them for every fit
    run_stage(__doc__, schools, genes, hospitals)
