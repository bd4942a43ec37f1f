"""A Cox model on the pooled rows that `tasks.py survival` left in a folder, and its metrics.

    python benchmarks/cox_reference.py FOLDER

It needs scikit-survival, and shares no code with fedweave. Validation rows choose the penalty.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.preprocessing import StandardScaler
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored, integrated_brier_score
from sksurv.util import Surv

PENALTIES = (0.1, 1, 3, 10, 30, 100)


def outcomes(targets: np.ndarray) -> np.ndarray:
    return Surv.from_arrays(targets[:, 1] == 1, targets[:, 0])


def compare(file: Path) -> dict[str, float]:
    stored = np.load(file)
    x, y = (np.vstack([stored[f"{part}_main"], stored[f"{part}_server"]]) for part in "xy")
    scaled = StandardScaler().fit(x).transform
    models = [CoxPHSurvivalAnalysis(alpha).fit(scaled(x), outcomes(y)) for alpha in PENALTIES]
    validation = scaled(stored["x_validation"]), outcomes(stored["y_validation"])
    cox = max(models, key=lambda model: model.score(*validation))

    x, test = scaled(stored["x_test"]), outcomes(stored["y_test"])
    reached = stored["times"] < test["time"].max()
    times = stored["times"][reached]
    curves = np.array([curve(times) for curve in cox.predict_survival_function(x)])
    concordance = concordance_index_censored(test["event"], test["time"], stored["risk"])[0]
    brier = integrated_brier_score(test, test, stored["curves"][:, reached], times)
    return {
        "concordance": concordance,
        "Cox's concordance": cox.score(x, test),
        "difference": concordance - cox.score(x, test),
        "integrated Brier": brier,
        "Cox's integrated Brier": integrated_brier_score(test, test, curves, times),
        "error of the reported concordance": abs(stored["concordance"] - concordance),
        "error of the reported Brier": abs(stored["integrated_brier"] - brier),
    }


if __name__ == "__main__":
    results = [compare(file) for file in sorted(Path(sys.argv[1]).glob("survival*.npz"))]
    for name in results[0]:
        values = [result[name] for result in results]
        half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
        print(f"{name}: {np.mean(values):.4g} ± {half_width:.2g}, at most {max(values):.2g}")
