"""pFedMoE beside its baselines: percent accuracy of each client on its own test share.

    python benchmarks/pfedmoe_accuracy.py STAGE... --mnist M.npz --fashion F.npz --heart H.csv \\
        --out runs
"""

from pathlib import Path
from typing import Any

from study import SEEDS, each, header, mean, megabytes, row, run_stages

CLIENTS = 20
TRAINING = {"model": "mlp-64-64", "rounds": 40, "validate_every": 40, "checkpoint_every": 40}
MAIN = {"Standalone": {"method": "standalone"}, "pFedMoE": {"method": "pfedmoe"}}
OTHERS = {
    "pFedMoE, `--gate_start 0.5`": {"method": "pfedmoe", "gate_start": 0.5},
    "pFedMoE, never averaged": {"method": "pfedmoe", "sharing": "none"},
    "FedAPEN": {"method": "fedapen"},
    "FedProto": {"method": "fedproto"},
    "FedKD": {"method": "fedkd"},
    "FedAvg, then fine-tuning": {"method": "finetune"},
}


def split(given: Any, file: Path, examples: int, seed: int, server: int = 0) -> Path:
    """Each client trains on `examples`, on average, and is tested on as many again."""
    rows = round(CLIENTS * examples * 2 / 0.9) + server  # a tenth of its training rows validate
    return given.study.data(
        given.study.subset(file, rows, seed),
        scheme="dirichlet:0.5",
        clients=CLIENTS,
        test_share=0.5,
        server_share=server / rows,
        unseen_clients=0,
        validation_clients=0,
        seed=seed,
    )


def table(given: Any, datasets: list[Path], methods: dict[str, Any], **shared: Any) -> None:
    header("method", "accuracy (each seed)", "worst tenth", "MB", "weight on the shared expert")
    for name, options in methods.items():
        found = [
            given.study.run(data, seed=seed, **TRAINING | shared | options)
            for seed, data in zip(SEEDS, datasets, strict=True)
        ]
        weights = [one["shared_weight"] for one in found if "shared_weight" in one]
        row(
            name,
            each(one["accuracy"] for one in found),
            mean(one["worst_tenth"] for one in found),
            megabytes(found),
            f"{sum(weights) / len(weights):.2f}" if weights else "",
        )


def scarce(given: Any) -> None:
    for file in (given.mnist, given.fashion):
        table(given, [split(given, file, 100, seed) for seed in SEEDS], MAIN)


def baselines(given: Any) -> None:
    for file in (given.mnist, given.fashion):
        table(given, [split(given, file, 100, seed) for seed in SEEDS], OTHERS)


def plentiful(given: Any) -> None:
    table(given, [split(given, given.fashion, 1000, seed) for seed in SEEDS], MAIN, rounds=20)


def heart(given: Any) -> None:
    columns = {"label": "disease", "client_column": "hospital"}
    table(given, [given.study.data(given.heart, seed=seed, **columns) for seed in SEEDS], MAIN)


if __name__ == "__main__":
    run_stages(__doc__, [scarce, baselines, plentiful, heart], "mnist", "fashion", "heart")
