"""DDOME and FedAvg with default settings, without and with --adapt, on unseen clients.

Each seed has its own partition and start. Finished runs in --out are not trained again.

    python benchmarks/accuracy.py fashion_mnist.npz --out runs
"""

import argparse
import itertools
import statistics
from pathlib import Path

import pipelines

SPLIT = {"scheme": "labels:4", "clients": 100, "unseen_clients": 20}


def cell(shares: list[float]) -> str:
    each = ", ".join(f"{100 * share:.1f}" for share in shares)
    return f"{100 * statistics.mean(shares):.1f} ({each})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("npz", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--domains", type=int, nargs="+", default=[5, 0], help="0 is without")
    arguments = parser.parse_args()

    print(
        "| domains | method | start | accuracy (each seed) | GB down | GB up |\n" + "|---" * 6 + "|"
    )
    for domains, method, adapt in itertools.product(
        arguments.domains, ("fedavg", "ddome"), (False, True)
    ):
        summaries = []
        for seed in range(arguments.seeds):
            data = arguments.out / f"data-{domains}-{seed}"
            if not data.exists():
                pipelines.partition(
                    arguments.npz, data, domains=domains or None, seed=seed, **SPLIT
                )
            run = arguments.out / f"{method}{'-adapt' * adapt}-{domains}-{seed}"
            options = {"method": method, "adapt": adapt, "rounds": arguments.rounds, "seed": seed}
            summaries.append(pipelines.train(data, run, resume=True, **options))
        start, down, up = (
            statistics.mean(summary[key] for summary in summaries)
            for key in ("initial_accuracy", "bytes_down", "bytes_up")
        )
        print(
            f"| {domains} | {method}{' --adapt' * adapt} | {100 * start:.1f} | "
            f"{cell([summary['accuracy'] for summary in summaries])} | "
            f"{down / 1e9:.1f} | {up / 1e9:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
