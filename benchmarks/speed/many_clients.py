"""Times `partition` and the scoring of many small clients, in this checkout and in an earlier one.

python benchmarks/speed/many_clients.py equal unequal --earlier CHECKOUT --out runs

`equal` deals arrays to clients of 20 rows. `unequal` reads a CSV file whose column names clients of
3 to 2,000 rows. Each checkout trains on the dataset that it wrote itself.
"""

import argparse
import csv
import json
import os
from pathlib import Path

import numpy as np
from commands import HERE, PLAIN, fedweave, new_folder


def equal(folder: Path, clients: int) -> list[object]:
    x = np.random.default_rng(0).integers(256, size=(clients * 20, 16))
    np.savez(file := folder / "equal.npz", x=x.astype("f4"), y=x[:, :4].argmax(axis=1))
    held_out = "--unseen_clients", 2, "--validation_clients", 2
    return [file, "--scheme", "iid", "--clients", clients, "--server_share", 0, *held_out]


def unequal(folder: Path, clients: int) -> list[object]:
    random = np.random.default_rng(0)
    sizes = random.lognormal(2.5, 1, clients).clip(3, 2000).astype(int)
    owners = random.permutation(np.repeat([f"shop-{n}" for n in range(clients)], sizes))
    x = random.normal(size=(8, len(owners))).round(3)
    kinds = random.choice(["card", "cash", "voucher"], len(owners))
    with (file := folder / "unequal.csv").open("w", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(["shop", *(f"x{n}" for n in range(len(x))), "payment", "label"])
        writer.writerows(zip(owners, *x.tolist(), kinds, x[:3].argmax(axis=0), strict=True))
    return [file, "--client_column", "shop"]


def show(title: str, then: np.ndarray, now: np.ndarray) -> None:
    for clock, before, after in zip(("wall", "CPU"), then, now, strict=True):
        print(f"{title}, {clock}: {before:.1f} s, now {after:.1f} s: {before / after:.1f}×")


def race(arguments: argparse.Namespace, name: str, words: list[object]) -> None:
    datasets = [(root, new_folder(arguments)) for root in (arguments.earlier, HERE)]
    times = [fedweave(root, "partition", *words, "--out", data) for root, data in datasets]
    show(f"{name}: partition", *times)

    def train(*words: object) -> tuple[list[np.ndarray], list[dict]]:
        times, summaries = [], []
        for root, data in datasets:
            run = new_folder(arguments)
            times.append(fedweave(root, "train", data, "--out", run, *PLAIN, *words))
            summaries.append(json.loads((run / "summary.json").read_text()))
        return times, summaries

    times, summaries = train("--rounds", 0)
    show(f"{name}: scoring", *times)
    for checkout, summary in zip(("then", "now"), summaries, strict=True):
        print(f"  {checkout}: {summary['peak_megabytes']} MB, {summary['accuracy_by_protocol']}")
    if arguments.rounds:
        _, summaries = train("--rounds", arguments.rounds)
        then, now = (1000 * summary["seconds_per_round"] for summary in summaries)
        print(f"{name}: a round of 10 clients: {then:.1f} ms, now {now:.1f} ms")


if __name__ == "__main__":
    inputs = {make.__name__: make for make in (equal, unequal)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("inputs", nargs="+", choices=inputs)
    parser.add_argument("--earlier", type=os.path.abspath, default=HERE, help="another checkout")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--clients", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=0, help="also times so many rounds")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.inputs:
        race(arguments, name, inputs[name](arguments.out, arguments.clients))
