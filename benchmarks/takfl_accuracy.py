"""TAKFL and its baselines: three prototypes at Dirichlet 0.3, with data shares of 1:3:6.

`tune` tries nine settings for each method, on a partition of its own, and scores them on
validation clients. `test` runs the best on three other partitions. Finished runs are kept, and
several processes may share --out.

    python benchmarks/takfl_accuracy.py tune fashion_mnist.npz --out runs
    python benchmarks/takfl_accuracy.py test fashion_mnist.npz --out runs --foreign mnist.npz
"""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

import numpy as np

import pipelines

SPLIT = {
    "scheme": "dirichlet:0.3",
    "clients": 124,
    "client_shares": "100:20:4",
    "data_shares": "1:3:6",
    "unseen_clients": 0,
    "validation_clients": 20,
}
PROTOTYPES = ["small=mlp-16:1:0.1", "medium=mlp-64-32:1:0.2", "large=mlp-128-64:1:0.5"]
SHARED = {
    "prototypes": PROTOTYPES,
    "rounds": 15,
    "validate_every": 15,
    "checkpoint_every": 15,
    "workers": 1,
}
TUNING_SEED = 100
DISTILLATION = [
    {"distill_learning_rate": rate, "distill_epochs": epochs}
    for epochs in (2, 6)
    for rate in (0.0003, 0.001, 0.003)
]
AVERAGING = [
    {"learning_rate": rate, "local_epochs": epochs}
    for epochs in (5, 2)
    for rate in (0.05, 0.1, 0.2)
]
DISTILLATION += [
    {"distill_learning_rate": 0.01, "distill_epochs": 6},
    *(
        {"distill_learning_rate": rate, "distill_epochs": 6, "learning_rate": 0.1}
        for rate in (0.001, 0.003)
    ),
]
AVERAGING += [
    {"learning_rate": 0.05, "local_epochs": 5, "server_momentum": 0.5},
    {"learning_rate": 0.1, "local_epochs": 5, "server_momentum": 0.5},
    {"learning_rate": 0.14, "local_epochs": 5},
]
METHODS: dict[str, tuple[dict[str, Any], list[Any]]] = {
    "fedavg": ({"method": "takfl", "distill_epochs": 0}, AVERAGING),
    "feddf": ({"method": "feddf"}, DISTILLATION),
    "fedet": ({"method": "fedet"}, DISTILLATION),
    "takfl": ({"method": "takfl"}, DISTILLATION),
}


def train(arguments: Any, name: str, seed: int, options: dict[str, Any]) -> dict[str, Any]:
    data, run = arguments.out / f"data-{seed}", arguments.out / f"{name}-{seed}"
    if (run / "summary.json").exists():
        return json.loads((run / "summary.json").read_text())
    if not data.exists():
        pipelines.partition(arguments.npz, data, seed=seed, **SPLIT)
    return pipelines.train(data, run, resume=True, seed=seed, **SHARED, **options)


def tuned(arguments: Any, method: str) -> tuple[dict[str, Any], dict[str, float]]:
    options, grid = METHODS[method]
    trials = {"-".join(map(str, trial.values())): {**options, **trial} for trial in grid}
    scores = {}
    for name, trial in trials.items():
        summary = train(arguments, f"{method}-{name}", TUNING_SEED, {**trial, "pretrain_steps": 0})
        scores[name] = summary["validation"]["accuracy"]
    return trials[max(scores, key=scores.__getitem__)], scores


def mean_lambdas(run: Path) -> list[float]:
    with (run / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))[1:]
    return [np.mean([float(row[key]) for row in rows]) for key in rows[0] if "lambda" in key]


def test(arguments: Any) -> None:
    conditions = {
        "untrained": {"pretrain_steps": 0},
        "pretrained": {},
        "foreign": {"pretrain_steps": 0, "public_data": arguments.foreign},
    }
    print("| start | method | small | medium | large | mean (each seed) |\n" + "|---" * 6 + "|")
    for condition in arguments.conditions:
        for method in arguments.methods:
            summaries = []
            for seed in range(3):
                options = {
                    **tuned(arguments, method.removesuffix("-lambda"))[0],
                    **conditions[condition],
                }
                if method == "feddf-lambda":  # needs TAKFL's run of the same seed
                    options["lambdas"] = mean_lambdas(arguments.out / f"takfl-{condition}-{seed}")
                summaries.append(train(arguments, f"{method}-{condition}", seed, options))
            sizes = 100 * np.mean(
                [[*one["accuracy_by_prototype"].values()] for one in summaries], 0
            )
            each = ", ".join(f"{100 * one['accuracy']:.1f}" for one in summaries)
            cells = [
                condition,
                method,
                *(f"{one:.1f}" for one in sizes),
                f"{sizes.mean():.1f} ({each})",
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stage", choices=["tune", "test"])
    parser.add_argument("npz", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--foreign", type=Path, help="public data of another kind")
    parser.add_argument("--methods", nargs="+", default=[*METHODS, "feddf-lambda"])
    parser.add_argument("--conditions", nargs="+", default=["untrained", "pretrained", "foreign"])
    given = parser.parse_args()
    if given.stage == "test":
        test(given)
    else:
        for name in filter(METHODS.get, given.methods):
            print(
                name,
                {rate: f"{score:.1%}" for rate, score in tuned(given, name)[1].items()},
                flush=True,
            )
