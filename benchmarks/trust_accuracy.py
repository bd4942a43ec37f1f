"""What faulty clients and differential privacy cost in accuracy, on Fashion-MNIST.

    python benchmarks/trust_accuracy.py faults attacks --fashion fashion_mnist.npz --out DIR
    python benchmarks/trust_accuracy.py tune private methods --fashion fashion_mnist.npz --out DIR

Every model starts untrained, so that all it knows comes from the rounds.
"""

from typing import Any

from study import SEEDS, TUNING_SEED, each, header, mean, row, run_stages

BASE = {"model": "mlp-64", "pretrain_steps": 0, "validate_every": 1000, "checkpoint_every": 1000}
FAULTY = {**BASE, "method": "fedavg", "clients_per_round": 20, "rounds": 150}
PRIVATE = {**BASE, "method": "fedavg", "clients_per_round": 200, "rounds": 100}
CHOSEN = {"learning_rate": 0.3, "update_clip": 0.5}  # by `tune`
RULES: dict[str, dict[str, Any]] = {
    "mean": {},
    "`--update_clip 0.2`": {"update_clip": 0.2},
    "`--aggregation trimmed_mean`": {"aggregation": "trimmed_mean"},
    "`--aggregation median`": {"aggregation": "median"},
}


def tested(given: Any, **options: Any) -> str:
    def run(seed: int) -> float:
        file = given.study.subset(given.fashion, 20_000, seed)
        data = given.study.data(file, clients=100, seed=seed)
        found = given.study.run(data, **FAULTY, **options, seed=seed)
        return found["accuracy_by_protocol"]["global_test"]

    return each(map(run, SEEDS))


def faults(given: Any) -> None:
    header("clients", "accuracy")
    row("all answer", tested(given))
    row("`--client_dropout 0.3`", tested(given, client_dropout=0.3))
    row("`--stragglers 0.3`", tested(given, stragglers=0.3))


def attacks(given: Any) -> None:
    header("rule", "no corrupt client", "`--corrupt_clients 0.1`")
    for name, rule in RULES.items():
        cells = [tested(given, **rule)]
        try:
            cells.append(tested(given, **rule, corrupt_clients=0.1))
        except ValueError as error:
            cells.append(str(error).partition(":")[0])
        row(name, *cells)


def crowd(given: Any, seed: int, **options: Any) -> Any:
    held_out = {"unseen_clients": 0, "validation_clients": 20}
    return given.study.data(given.fashion, clients=3000, **held_out, **options, seed=seed)


def tune(given: Any) -> None:
    header("learning rate", "clip", "validation accuracy at ε = 4")
    for rate, clip in ((0.05, 0.5), (0.05, 0.1), (0.3, 0.2), (0.3, 0.5)):
        options = {"epsilon": 4, "learning_rate": rate, "update_clip": clip, "seed": TUNING_SEED}
        found = given.study.run(crowd(given, TUNING_SEED), **PRIVATE, **options)
        row(rate, clip, mean([found["validation"]["accuracy"]]))


def private(given: Any) -> None:
    header("ε", "noise multiplier", "accuracy")
    for epsilon in (None, 8, 4, 1):
        options = {**PRIVATE, **CHOSEN, "epsilon": epsilon}
        runs = [given.study.run(crowd(given, seed), **options, seed=seed) for seed in SEEDS]
        noise = runs[0]["privacy"]["noise_multiplier"] if epsilon else 0
        row(epsilon or "none", noise, each(r["accuracy_by_protocol"]["global_test"] for r in runs))


def methods(given: Any) -> None:
    """With five domains, where routing can pay, and with anchors enough to outweigh the noise."""
    data = crowd(given, 0, domains=5, anchors=1000)
    header("method", "own_test at ε = 8")
    for own in ({}, {"method": "ddome", "experts": 5, "gate_learning_rate": 0.3}):
        found = given.study.run(data, **PRIVATE | CHOSEN | own, epsilon=8)
        row(found["method"], mean([found["accuracy_by_protocol"]["own_test"]]))


if __name__ == "__main__":
    run_stages(__doc__, [faults, attacks, tune, private, methods], "fashion")
