"""Tries the known reconstructions on one site's update: the figures of docs/sites.md.

    python benchmarks/sites/reconstruction.py heart_disease.csv --label disease --drop hospital

The input is a table of numbers, or an .npz with `x_train` and `y_train`. Half of its rows, or 2,000
at most, train the model, and the attacker has them. The attacker also knows the weights, and the
number and the labels of the site's people. Each cell has two counts of people whose row is read:
from the plain update, and from what a site sends. A * marks an update that was sent as zeros.
"""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np
from pyarrow import csv

from tff_algos.runtime.backends.sites import blanking

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support import reconstructions as attack

CASES = ("untrained", "trained", "one step", "4 visits", "outlier", "200 rounds", "linear")
_STRANGERS, _TRAINING_ROWS, _VISITS, _ROUNDS = 400, 10_000, 4, 200
Rows = tuple[np.ndarray, np.ndarray]  # encoded rows, and their one-hot labels


def read(path: Path, label: str, dropped: list[str]) -> Rows:
    """Standardises a table and flags its missing cells, or scales images, as fedweave does."""
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            x, y = arrays["x_train"][:_TRAINING_ROWS], arrays["y_train"][:_TRAINING_ROWS]
        x = x.reshape(len(x), -1) / 255 - 0.5
    else:
        table = csv.read_csv(path)
        y, columns = table[label].to_numpy(), table.drop([label, *dropped]).columns
        x = np.stack([column.to_numpy() for column in columns], axis=1).astype(float)
        flags = np.isnan(x)[:, np.isnan(x).any(axis=0)]
        x = np.hstack([np.nan_to_num((x - np.nanmean(x, 0)) / np.nanstd(x, 0)), flags])
    return np.float32(x), np.float32(y[:, None] == np.unique(y))


def trained(model: list[np.ndarray], known: Rows) -> list[np.ndarray]:
    for _ in range(_TRAINING_ROWS // len(known[0])):
        model = [*map(np.add, model, attack.update_of(model, *known))]
    return model


def try_case(case: str, model: list[np.ndarray], site: Rows, known: Rows, steps: int) -> str:
    random, (x, y) = np.random.default_rng(0), (array.copy() for array in site)
    if case == "outlier":  # three times as far out, and with a wrong label
        x[0], y[0] = 3 * x[0] - 2 * known[0].mean(axis=0), np.roll(y[0], 1)
    people = np.repeat(np.arange(len(x)), _VISITS if case == "4 visits" else 1)
    rows = x[people]
    if len(rows) > len(x):
        rows += np.float32(0.05 * x.std(axis=0) * random.standard_normal(rows.shape))
    batch = len(rows) if case == "one step" else attack.BATCH
    # Rounds from the same weights differ only in their order, which is the noise's worst case.
    orders = [random.permutation(len(rows)) for _ in range(_ROUNDS if case == "200 rounds" else 1)]
    plain = [attack.update_of(model, rows[order], y[people[order]], batch) for order in orders]
    sent = [
        blanking.blanked(update, [rows], people, alone=True, round_number=number)
        for number, update in enumerate(plain)
    ]
    exact, noisy = (np.mean([update[0] for update in both], axis=0) for both in (plain, sent))
    noise = np.linalg.norm(noisy - exact) / np.linalg.norm(exact)  # the attacker is told this

    def count_read(updates: list[list[np.ndarray]], level: float) -> int:
        update = [np.mean(arrays, axis=0) for arrays in zip(*updates, strict=True)]
        if not update[0].any():
            return 0
        guesses = [
            attack.by_ratios(*update[:2]),
            attack.by_main_direction(*update[:2]),
            attack.by_sparsity(*update[:2], len(x)),
        ]
        if len(model) > 2:
            of_people = max(batch * len(x) // len(rows), 1)
            guesses += [
                attack.by_inversion(attack.by_ratios(*update[2:]), *model[:2]),
                attack.by_matching(model, update, y, known, level, steps, of_people),
            ]
        return int(attack.is_read(x, np.vstack(guesses), known[0][:_STRANGERS]).sum())

    mark = "" if any(update[0].any() for update in sent) else "*"
    return f"{count_read(plain, 0.0)} → {count_read(sent, noise)}{mark}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("--label", default="label")
    parser.add_argument("--drop", nargs="*", default=[])
    parser.add_argument("--people", nargs="*", type=int, default=[10, 20, 40, 80, 320])
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES)
    parser.add_argument("--units", type=int, default=200)
    parser.add_argument("--steps", type=int, default=600, help="of gradient matching")
    options = parser.parse_args()
    logging.disable(logging.WARNING)

    random = np.random.default_rng(0)
    x, y = read(options.input, options.label, options.drop)
    order = random.permutation(len(x))
    public, private = np.split(order, [min(len(x) // 2, 2000)])
    known = x[public], y[public]
    untrained = attack.new_model([x.shape[1], options.units, y.shape[1]], random)
    linear = attack.new_model([x.shape[1], y.shape[1]], random)
    models = {"untrained": untrained, "linear": trained(linear, known)}
    usual = trained(untrained, known)
    print("| people |", " | ".join(options.cases), "|")
    for count in options.people:
        site = x[private[:count]], y[private[:count]]
        cells = (
            try_case(case, models.get(case, usual), site, known, options.steps)
            for case in options.cases
        )
        print(f"| {len(site[0])} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
