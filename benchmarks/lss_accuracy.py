"""LSS beside its baselines and ablations: percent accuracy on Fashion-MNIST's test split, from an
`mlp` that was pretrained on MNIST.

    python benchmarks/lss_accuracy.py STAGE... --fashion F.npz --mnist M.npz --out runs
"""

from typing import Any

from study import SEEDS, TUNING_SEEDS, each, header, mean, row, run_stages

import pipelines

SILOS = {"clients": 5, "scheme": "dirichlet:0.3"}
FEDAVG = {"method": "fedavg", "local_epochs": 8, "batch_size": 64, "optimizer": "adam"}
FEDAVG |= {"learning_rate": 0.003, "clients_per_round": 50, "validate_every": 1}
LSS = {"method": "lss"}
MAIN = {"FedAvg, τ epochs": FEDAVG, "FedAvg, 4τ epochs": FEDAVG | {"local_epochs": 32}, "LSS": LSS}
OTHERS = {
    "FedProx, τ epochs": FEDAVG | {"method": "fedprox"},
    "SWA": {"method": "swa"},
    "Soups, uniform": {"method": "soups"},
    "Soups, greedy": {"method": "soups", "soup": "greedy"},
    "LSS without interpolation": LSS | {"interpolation": "off"},
    "LSS without affinity": LSS | {"affinity": 0},
    "LSS without diversity": LSS | {"diversity": 0},
}


def run(given: Any, split: dict[str, Any], options: dict[str, Any], seed: int) -> dict[str, Any]:
    study, model = given.study, {key: options[key] for key in options.keys() & {"model"}}
    digits = study.data(given.mnist, scheme="iid", clients=10)
    start = study.run(digits, method="fedavg", rounds=20, **model)["path"]
    held_out = {"unseen_clients": 0, "validation_clients": 0, "server_share": 0}
    data = study.data(study.subset(given.fashion, 3000, seed), seed=seed, **held_out, **split)
    return study.run(data, init=start, rounds=3, test_by_round=True, seed=seed, **options)


def table(given: Any, split: dict[str, Any], methods: dict[str, Any]) -> None:
    header("method", "round 0", "round 1", "round 3 (each seed)", "local steps")
    for name, options in methods.items():
        found = [run(given, split, options, seed) for seed in SEEDS]
        at = [[one["history"][n]["global_test_accuracy"] for one in found] for n in (0, 1, 3)]
        steps = sum(one["local_steps"] for one in found) // len(found)
        row(name, mean(at[0]), mean(at[1]), each(at[2]), f"{steps:,}")


def skew(given: Any) -> None:
    table(given, SILOS, MAIN | OTHERS)


def domains(given: Any) -> None:
    table(given, {"clients": 5, "scheme": "iid", "domains": 5}, MAIN)


def fifty(given: Any) -> None:
    table(given, SILOS | {"clients": 50}, MAIN)


def lambdas(given: Any) -> None:
    """On partitions that give no other figure, scored on 2,000 other training images."""
    values = (0, 0.001, 0.003, 0.01)
    header("model", *(f"λ = {value}" for value in values))
    for model in ("mlp-32", "mlp", "mlp-512-256"):
        options = [LSS | {"model": model, "affinity": v, "diversity": v} for v in values]
        found = [[run(given, SILOS, own, seed) for seed in TUNING_SEEDS] for own in options]
        row(model, *(mean(one["accuracy"] for one in own) for own in found))


def sharpness(given: Any) -> None:
    header("method", "top eigenvalue (each seed)", "barrier (each seed)")
    for name, options in MAIN.items():
        paths = [run(given, SILOS, options, seed)["path"] for seed in SEEDS]
        found = [pipelines.evaluate(path, diagnostics=True)["diagnostics"] for path in paths]
        row(
            name,
            ", ".join(f"{one['top_eigenvalue']['value']:.0f}" for one in found),
            ", ".join(f"{one['line']['barrier']:.2f}" for one in found),
        )


if __name__ == "__main__":
    run_stages(__doc__, [skew, domains, fifty, lambdas, sharpness], "fashion", "mnist")
