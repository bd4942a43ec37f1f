"""Times whole commands from launch to exit, in this checkout and in an earlier one.

python benchmarks/speed/commands.py STAGE... --earlier CHECKOUT --out runs

Each checkout runs in its own environment, so run `make install` in both.
The stage `ray` starts a Ray, which listens on every interface: run it as race.py says.
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).parents[2]
PLAIN = ("--method", "fedavg", "--pretrain_steps", 0)


def fedweave(checkout: Path, *words: object) -> np.ndarray:
    """Returns the seconds that it took, by the clock and on the CPU."""

    def now() -> np.ndarray:
        return np.array(
            [time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])]
        )

    command, started = [Path(checkout, ".venv", "bin", "fedweave"), *map(str, words)], now()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return now() - started


def dataset(
    arguments: argparse.Namespace,
    clients: int,
    rows: int,
    shape: tuple[int, ...],
    server_share: float = 0,
) -> Path:
    """Makes up clients of about `rows` rows each. Both checkouts read what the earlier writes."""
    data, random = arguments.out / f"data-{clients}-{rows}", np.random.default_rng(0)
    if not data.exists():
        x = random.integers(256, size=(clients * rows, *shape))
        y = x.reshape(len(x), -1)[:, :4].argmax(axis=1)
        np.savez(file := data.with_suffix(".npz"), x=x.astype("f4" if x.ndim == 2 else "u1"), y=y)
        scheme = "--scheme", "iid", "--clients", clients, "--server_share", server_share
        held_out = "--unseen_clients", 2, "--validation_clients", 2
        fedweave(arguments.earlier, "partition", file, "--out", data, *scheme, *held_out)
    return data


def new_folder(arguments: argparse.Namespace) -> Path:
    return Path(tempfile.mkdtemp(dir=arguments.out)) / "out"


def seconds_per_round(arguments: argparse.Namespace, data: Path, *words: object) -> float:
    fedweave(HERE, "train", data, "--out", out := new_folder(arguments), *PLAIN, *words)
    return json.loads((out / "summary.json").read_text())["seconds_per_round"]


def side_by_side(arguments: argparse.Namespace, title: str, *words: object) -> None:
    then, now = (
        fedweave(root, *words, "--out", new_folder(arguments)) for root in (arguments.earlier, HERE)
    )
    for at, clock in enumerate(("wall", "CPU")):
        print(f"{title}, {clock}: {then[at]:.1f} s, now {now[at]:.1f} s: {then[at] / now[at]:.1f}×")


def tiny(arguments: argparse.Namespace) -> None:
    words = *PLAIN, "--rounds", 150, "--clients_per_round", 200
    side_by_side(arguments, "200 tiny clients", "train", dataset(arguments, 200, 50, (16,)), *words)


def study(arguments: argparse.Namespace) -> None:
    """Times the default study of the four hospitals: six methods, three rates and five seeds.

    Both checkouts get the one split that the earlier writes, since they would deal out others
    differently.
    """
    data, columns = new_folder(arguments), ("--client_column", "hospital", "--label", "disease")
    fedweave(arguments.earlier, "partition", arguments.hospitals, "--out", data, *columns)
    words = "compare", data, "--seeds", 5, "--budget", 3, "--vary", "training", "--metric", "auc"
    folders = {root: new_folder(arguments) for root in ("then", "now")}
    then = fedweave(arguments.earlier, *words, "--out", folders["then"])
    now = fedweave(HERE, *words, "--out", folders["now"])
    for at, clock in enumerate(("wall", "CPU")):
        print(f"a study, {clock}: {then[at]:.1f} s, now {now[at]:.1f} s: {then[at] / now[at]:.1f}×")
    for when, folder in folders.items():
        variants = json.loads((folder / "comparison.json").read_text())["variants"]
        rounds = sum(
            len(file.read_text().splitlines()) - 2 for file in folder.glob("runs/*/metrics.csv")
        )
        print(f"{when}: {len([*folder.glob('runs/*')])} runs with {rounds:,} rounds in all")
        for name, variant in variants.items():
            runs = (folder / repeat["runs"][0] for repeat in variant["repeats"])
            print(f"  {name}: accuracy {np.mean([*map(accuracy_of, runs)]):.1%}")


def accuracy_of(run: Path) -> float:
    """Returns the mean over clients, on their own test rows."""
    clients = json.loads((run / "summary.json").read_text())["protocols"]["own_test"]["clients"]
    return float(np.mean([scores["accuracy"] for scores in clients.values()]))


def methods(arguments: argparse.Namespace) -> None:
    """Times rounds of 200 tiny clients. The first round includes any tracing for blocks."""
    data = dataset(arguments, 200, 55, (16,), server_share=0.1)
    shared = "--rounds", 4, "--clients_per_round", 200, "--pretrain_steps", 20
    for words in (
        ("ddome", "--anchors", "cluster", "--experts", 4, "--anchor_rounds", 0),
        ("takfl",),
        ("lss", "--local_epochs", 2),
        ("pfedmoe",),
    ):
        print(words[0], end=":")
        for checkout in (arguments.earlier, HERE):
            out = new_folder(arguments)
            fedweave(checkout, "train", data, "--out", out, "--method", *words, *shared)
            with (out / "metrics.csv").open() as file:
                first, *others = (float(row["seconds"]) for row in [*csv.DictReader(file)][1:])
            print(f" first {first:.1f} s, then {np.median(others):.3f} s;", end="")
        print()


def population(arguments: argparse.Namespace) -> None:
    for clients in (100, arguments.clients):
        seconds = seconds_per_round(
            arguments, dataset(arguments, clients, 20, (16,)), "--rounds", 100
        )
        print(f"a round of 10 of {clients:,} clients: {seconds:.4f} s")


def ray(arguments: argparse.Namespace) -> None:
    data, words = dataset(arguments, 10, 640, (28, 28, 1), 0.1), ("--model", "cnn", "--rounds", 9)
    for workers in (1, 2):
        seconds = seconds_per_round(
            arguments, data, *words, "--runtime", "ray", "--workers", workers
        )
        print(f"a round of the cnn on {workers} of Ray's workers: {seconds:.3f} s")


if __name__ == "__main__":
    stages = {stage.__name__: stage for stage in (tiny, study, methods, population, ray)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--earlier", type=os.path.abspath, default=HERE, help="another checkout")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--clients", type=int, default=100_000, help="of the large population")
    parser.add_argument("--hospitals", default="data/heart_disease.csv", help="for the study")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.stages:
        stages[name](arguments)
        sys.stdout.flush()
