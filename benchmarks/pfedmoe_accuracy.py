"""pFedMoE beside its baselines: percent accuracy of each client on its own test share.

    python benchmarks/pfedmoe_accuracy.py STAGE... --mnist M.npz --fashion F.npz --heart H.csv \\
        --out runs
"""

from pathlib import Path
from typing import Any

from study import SEEDS, each, header, mean, megabytes, row, run_stages

COLUMNS = "data", "method", "accuracy (each seed)", "worst tenth", "MB", "shared weight"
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


def split(given: Any, file: Path, examples: int, seed: int) -> Path:
    """Each client trains on `examples`, on average, and is tested on as many again."""
    rows = round(CLIENTS * examples * 2 / 0.9)  # a tenth of its training rows validate
    return given.study.data(
        given.study.subset(file, rows, seed),
        scheme="dirichlet:0.5",
        clients=CLIENTS,
        test_share=0.5,
        server_share=0.0,
        unseen_clients=0,
        validation_clients=0,
        seed=seed,
    )


def rows(given: Any, title: str, data: list[Path], methods: dict[str, Any], **shared: Any) -> None:
    for name, options in methods.items():
        found = [
            given.study.run(own, seed=seed, **TRAINING | shared | options)
            for seed, own in zip(SEEDS, data, strict=True)
        ]
        weights = [one["shared_weight"] for one in found if "shared_weight" in one]
        row(
            title,
            name,
            each(one["accuracy"] for one in found),
            mean(one["worst_tenth"] for one in found),
            megabytes(found),
            f"{sum(weights) / len(weights):.2f}" if weights else "",
        )


def scarce(given: Any) -> None:
    header(*COLUMNS)
    rows(given, "MNIST", [split(given, given.mnist, 100, seed) for seed in SEEDS], MAIN)
    data = [split(given, given.fashion, 100, seed) for seed in SEEDS]
    rows(given, "Fashion-MNIST", data, MAIN | OTHERS)


def plentiful(given: Any) -> None:
    header(*COLUMNS)
    data = [split(given, given.fashion, 1000, seed) for seed in SEEDS]
    rows(given, "Fashion-MNIST", data, MAIN, rounds=20)
    columns = {"label": "disease", "client_column": "hospital"}
    rows(given, "heart", [given.study.data(given.heart, seed=n, **columns) for n in SEEDS], MAIN)


if __name__ == "__main__":
    run_stages(__doc__, [scarce, plentiful], "mnist", "fashion", "heart")
