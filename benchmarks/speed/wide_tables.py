"""Times `export` and `predict` for tables of many columns, in this checkout and in an earlier one.

python benchmarks/speed/wide_tables.py --earlier CHECKOUT --out runs

Each checkout partitions, trains and exports for itself, in its own environment, so run
`make install` in both. Datasets and runs that are already in --out are used again.
"""

import argparse
import csv
import itertools
import os
from pathlib import Path

import numpy as np
from commands import HERE, PLAIN, fedweave, new_folder

CLIENTS, ROWS = 10, 100  # of each client
METHODS = {
    "fedavg": (*PLAIN, "--rounds", 5),
    "ddome": ("--method", "ddome", "--experts", 3, "--pretrain_steps", 20, "--rounds", 5),
}


def table(out: Path, kind: str, columns: int) -> Path:
    """Makes up a CSV file. In a `mixed` one, every fourth column is a category, and every third
    column lacks a twentieth of its cells."""
    file, random = out / f"{kind}-{columns}.csv", np.random.default_rng(0)
    numbers = random.normal(size=(CLIENTS * ROWS, columns))
    cells = numbers.round(3).astype(str)
    if kind == "mixed":
        colours = np.array(["red", "green", "blue", "grey"])
        cells[:, 3::4] = colours[np.digitize(numbers[:, 3::4], [-1, 0, 1])]
        cells[:, ::3][random.random(cells[:, ::3].shape) < 0.05] = ""
    labels = np.array(["a", "b", "c"])[numbers[:, :3].argmax(axis=1)]
    with file.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow([*(f"x{column}" for column in range(columns)), "label"])
        writer.writerows(np.column_stack([cells, labels]))
    return file


def times(
    arguments: argparse.Namespace, checkout: Path, side: str, file: Path, method: str
) -> dict[str, np.ndarray]:
    """Runs one checkout's commands, and returns the seconds of each that it ran."""
    data, run = (arguments.out / f"{side}-{file.stem}-{name}" for name in ("data", method))
    clients = "--scheme", "iid", "--clients", CLIENTS, "--server_share", 0.1
    held_out = "--unseen_clients", 2, "--validation_clients", 2
    model, predictions = new_folder(arguments), new_folder(arguments).with_suffix(".csv")
    commands = {
        data: ("partition", file, "--label", "label", *clients, *held_out),
        run: ("train", data, *METHODS[method]),
        model: ("export", run),
        predictions: ("predict", model, file),
    }
    return {
        str(words[0]): fedweave(checkout, *words, "--out", out)
        for out, words in commands.items()
        if not out.exists()
    }


def side_by_side(arguments: argparse.Namespace, columns: int, kind: str, method: str) -> None:
    file = table(arguments.out, kind, columns)
    earlier = times(arguments, arguments.earlier, "earlier", file, method)
    for command, now in times(arguments, HERE, "now", file, method).items():
        if (then := earlier.get(command)) is not None:
            clocks = (
                f"{clock} {then[at]:.1f} s, now {now[at]:.1f} s: {then[at] / now[at]:.1f}×"
                for at, clock in enumerate(("wall", "CPU"))
            )
            print(
                f"{columns:,} {kind} columns, {method}, {command}:", "; ".join(clocks), flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--earlier", type=os.path.abspath, default=HERE, help="another checkout")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--columns", type=int, nargs="+", default=[600, 2000])
    kinds = ["numeric", "mixed"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for case in itertools.product(arguments.columns, arguments.kinds, arguments.methods):
        side_by_side(arguments, *case)
