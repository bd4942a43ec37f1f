"""TAKFL and its baselines: three prototypes at Dirichlet 0.3, with data shares of 1:3:6.

Each method tries nine settings on a partition of its own, scored on validation clients. Its best
then runs on three other partitions.

    python benchmarks/takfl_accuracy.py tune test --fashion F.npz --cifar100 C.npz --out runs
"""

from typing import Any

import numpy as np
from study import SEEDS, TUNING_SEED, each, header, mean, row, run_stages

SPLIT = {
    "scheme": "dirichlet:0.3",
    "clients": 124,
    "client_shares": "100:20:4",
    "data_shares": "1:3:6",
    "unseen_clients": 0,
    "validation_clients": 20,
}
PROTOTYPES = ["small=mlp-16:1:0.1", "medium=mlp-64-32:1:0.2", "large=mlp-128-64:1:0.5"]
SHARED = {"prototypes": PROTOTYPES, "rounds": 15, "validate_every": 15, "checkpoint_every": 15}
SHARED |= {"distill_scale": "full"}  # as in the papers
UNTRAINED = {"pretrain_steps": 0}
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
    "FedAvg per prototype": ({"method": "takfl", "distill_epochs": 0}, AVERAGING),
    "FedET": ({"method": "fedet"}, DISTILLATION),
    "FedDF": ({"method": "feddf"}, DISTILLATION),
    "TAKFL": ({"method": "takfl"}, DISTILLATION),
}


def run(given: Any, seed: int, options: dict[str, Any]) -> dict[str, Any]:
    data = given.study.data(given.fashion, seed=seed, **SPLIT)
    return given.study.run(data, seed=seed, **SHARED, **options)


def chosen(given: Any, method: str) -> dict[str, Any]:
    options, grid = METHODS[method]

    def validated(settings: dict[str, Any]) -> float:
        return run(given, TUNING_SEED, options | settings | UNTRAINED)["validation"]["accuracy"]

    return max(grid, key=validated)


def tune(given: Any) -> None:
    header("method", "chose")
    for method in METHODS:
        row(method, " ".join(f"`--{n} {value}`" for n, value in chosen(given, method).items()))


def test(given: Any) -> None:
    def runs(method: str, start: dict[str, Any]) -> list[Any]:
        options = METHODS[method][0] | chosen(given, method) | start
        return [run(given, seed, options) for seed in SEEDS]

    def show(start: str, method: str, found: list[Any]) -> None:
        sizes = zip(*(one["accuracy_by_prototype"].values() for one in found), strict=True)
        row(start, method, *map(mean, sizes), each(one["accuracy"] for one in found))

    header("start", "method", "small", "medium", "large", "mean (each seed)")
    for method in METHODS:
        show("untrained", method, runs(method, UNTRAINED))
    feddf = METHODS["FedDF"][0] | chosen(given, "FedDF") | UNTRAINED
    lambdas = zip(SEEDS, map(_mean_lambdas, runs("TAKFL", UNTRAINED)), strict=True)
    weighted = [run(given, seed, feddf | {"lambdas": own}) for seed, own in lambdas]
    show("untrained", "FedDF with TAKFL's mean λ", weighted)
    for method in ("FedAvg per prototype", "FedDF", "TAKFL"):
        show("pretrained", method, runs(method, {}))
    for method in ("FedDF", "TAKFL"):
        show("foreign", method, runs(method, UNTRAINED | {"public_data": given.cifar100}))


def _mean_lambdas(found: dict[str, Any]) -> list[float]:
    rows = found["history"][1:]
    return [np.mean([float(one[key]) for one in rows]) for key in rows[0] if "lambda" in key]


if __name__ == "__main__":
    run_stages(__doc__, [tune, test], "fashion", "cifar100")
