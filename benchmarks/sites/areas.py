"""Compares the areas that sites compute from blurred histograms with scikit-learn's.

    python benchmarks/sites/areas.py DATA

Each real client is a site. A pooled logistic regression on the numbers scores a random fifth of the
rows, 100 times. As at real sites, a client with one to four rows of a class is left out.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv
from sklearn import metrics
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from keras_models.base.screening import are_few
from keras_models.tasks import ranking

# The file, its client column, its label column, the positive rows, and how many clients are used.
TABLES = [
    ("heart_disease.csv", "hospital", "disease", lambda y: y == y.max(), 4),
    ("london_schools.csv.gz", "school", "exam_score", lambda y: y > np.quantile(y, 0.7), 20),
    ("thermal_comfort.csv.gz", "building", "thermal_preference", lambda y: y == "warmer", 5),
    ("myo_emg.csv.gz", "subject", "gesture", lambda y: y == y.min(), 10),
]


def errors(y: np.ndarray, p: np.ndarray, clients: np.ndarray) -> list[float]:
    """Returns the errors of the AUC and of the average precision, and the rows that were pooled."""
    sites = [(y[clients == name], p[clients == name]) for name in np.unique(clients)]
    sites = [site for site in sites if not are_few(np.bincount(site[0])).any()]
    own = [ranking.blurred(*site, np.arange(len(site[0]))) for site in sites]
    total = sum(own)
    gains = (ranking.correction(total, part, *site) for part, site in zip(own, sites, strict=True))
    auc, _, precision = ranking.areas(total) + sum(gains)
    y, p = map(np.concatenate, zip(*sites, strict=True))
    exact = metrics.roc_auc_score(y, p), metrics.average_precision_score(y, p)
    return [abs(auc - exact[0]), abs(precision - exact[1]), len(y)]


if __name__ == "__main__":
    for file, client, label, is_positive, count in TABLES:
        table = csv.read_csv(Path(sys.argv[1], file))
        names, sizes = np.unique(table[client], return_counts=True)
        table = table.filter(np.isin(table[client], names[np.argsort(-sizes)[:count]]))
        clients, y = table[client].to_numpy(), is_positive(table[label].to_numpy()).astype(int)
        columns = table.drop_columns([client, label]).columns
        x, found = np.array([c for c in columns if c.type != pa.string()], float).T, []
        for seed in range(100):
            test = np.random.default_rng(seed).random(len(y)) < 0.2
            model = make_pipeline(
                SimpleImputer(keep_empty_features=True),
                StandardScaler(),
                LogisticRegression(max_iter=500),
            )
            p = model.fit(x[~test], y[~test]).predict_proba(x[test])[:, 1].astype(np.float32)
            found.append([*errors(y[test], p, clients[test]), test.sum()])
        *by_area, rows, tested = np.transpose(found)
        cells = [f"{np.median(e):.4f}, {e.max():.4f}, {np.mean(e <= 0.005):.0%}" for e in by_area]
        print(f"{file}: {count} sites, {rows.mean():.0f} of {tested.mean():.0f} rows;", end=" ")
        print("median, largest, within 0.005: AUC {}; average precision {}".format(*cells))
