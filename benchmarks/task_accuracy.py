"""Regression and multi-label with default settings, beside scikit-learn on the same rows.

    python benchmarks/task_accuracy.py schools genes --schools S.csv --yeast Y.csv --out runs

The linear models get the server's pretraining rows too, and their penalty is chosen on the
validation clients.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.multiclass import OneVsRestClassifier
from study import SEEDS, each, header, row, run_stages

from pipelines.data.dataset import Dataset

Rows = tuple[np.ndarray, np.ndarray]
Score = Callable[[BaseEstimator, Rows], float]
PENALTIES = (0.1, 1, 10, 30, 100, 300, 1000, 3000)


def schools(given: argparse.Namespace) -> None:
    found: dict[tuple[str, str], list[float]] = {}
    for seed in SEEDS:
        path = given.study.data(
            given.schools, label="exam_score", task="regression", client_column="school", seed=seed
        )
        dataset = Dataset(path)
        fedavg, alone, pfedmoe = (
            given.study.run(path, method=method, seed=seed)["protocols"]
            for method in ("fedavg", "standalone", "pfedmoe")
        )
        ridge = _pooled(dataset, Ridge, lambda model, rows: -_rmse(model, rows))
        training = dataset.numbers("anchor", "train")
        tests = [_rows(dataset, [n], "test") for n in training]
        # The penalty that is best on the test rows flatters this baseline.
        apart = min(
            statistics.mean(
                _rmse(Ridge(penalty).fit(*_rows(dataset, [n])), rows)
                for n, rows in zip(training, tests, strict=True)
            )
            for penalty in (10, 30, 100)
        )
        figures = {
            ("unseen_clients", "always the mean"): fedavg["unseen_clients"]["trivial"]["rmse"],
            ("unseen_clients", "pooled ridge"): _over(dataset, "unseen", ridge, _rmse),
            ("unseen_clients", "FedAvg"): fedavg["unseen_clients"]["rmse"],
            ("own_test", "ridge, each school alone"): apart,
            ("own_test", "Standalone"): alone["own_test"]["rmse"],
            ("own_test", "pFedMoE"): pfedmoe["own_test"]["rmse"],
            ("own_test", "FedAvg"): fedavg["own_test"]["rmse"],
        }
        for key, figure in figures.items():
            found.setdefault(key, []).append(figure)
    header("protocol", "model", "RMSE (each seed)")
    for key, own in found.items():
        row(*key, f"{statistics.mean(own):.2f} ({', '.join(f'{one:.2f}' for one in own)})")


def genes(given: argparse.Namespace) -> None:
    def logistic(penalty: float) -> BaseEstimator:
        return OneVsRestClassifier(LogisticRegression(C=1 / penalty, max_iter=500))

    found: dict[str, list[tuple[float, float]]] = {}
    for seed in SEEDS:
        path = given.study.data(given.yeast, label="label_*", seed=seed)
        dataset = Dataset(path)
        pooled = _pooled(dataset, logistic, _auc)
        tests = _rows(dataset, dataset.numbers("anchor", "train"), "test")
        figures = _over(dataset, "unseen", pooled, _auc), _auc(pooled, tests)
        found.setdefault("pooled logistic regression", []).append(figures)
        for model in ("mlp", "linear"):
            own = given.study.run(path, method="fedavg", model=model, seed=seed)["protocols"]
            figures = own["unseen_clients"]["auc"], own["global_test"]["auc"]
            found.setdefault(f"FedAvg, `{model}`", []).append(figures)
    header("model", "macro AUC on unseen_clients (each seed)", "on global_test")
    for name, own in found.items():
        row(name, *map(each, zip(*own, strict=True)))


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
    inputs, y, _ = dataset.read(*parts, share=share)
    columns = [(inputs[f["input"]] - f["mean"]) / (f["scale"] or 1) for f in dataset.features]
    return np.stack(columns, axis=1), y


def _rmse(model: BaseEstimator, rows: Rows) -> float:
    return float(root_mean_squared_error(rows[1], model.predict(rows[0])))


def _auc(model: BaseEstimator, rows: Rows) -> float:
    x, y = rows
    both = y.min(axis=0) < y.max(axis=0)
    return float(roc_auc_score(y[:, both], model.decision_function(x)[:, both]))


if __name__ == "__main__":
    run_stages(__doc__, [schools, genes], "schools", "yeast")
