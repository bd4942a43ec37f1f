"""Measures how much of its gain `--adapt` keeps at four sites, against a simulation of their rows.

The sites run in this process. Some subjects of myo_emg.csv.gz are at no site. Each export predicts
those with `--client_column`, and the gain is that over a run without `--adapt`.
"""

import csv
import gzip
import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "tests")]
import harness

import pipelines
from support.files import read_csv, write_csv
from support.sites import Federation

SPLITS, SITES, KEPT_OUT = 3, 4, 7
READING = {"label": "gesture", "client_column": "subject"}
TRAINING = {"method": "fedavg", "model": "mlp", "rounds": 20}


def myo(data: Path, out: Path) -> None:
    """Takes each window of a signal as a person."""
    _compare(data, out, group_column="row")


def myo_by_subject(data: Path, out: Path) -> None:
    """Takes each subject as a person at the sites, so that each has eight people."""
    _compare(data, out, group_column="subject")


def _compare(data: Path, out: Path, **at_sites: Any) -> None:
    with gzip.open(data / "myo_emg.csv.gz", "rt", newline="") as lines:
        header, *rows = csv.reader(lines)

    def table(subjects: Any) -> list[list[str]]:
        return [header, *(row for row in rows if row[0] in {*subjects})]

    harness.header("split", "simulation", "with --adapt", "sites", "with --adapt")
    by_split = []
    for seed in range(SPLITS):
        (folder := out / f"split{seed}").mkdir()
        subjects = np.random.default_rng(seed).permutation(sorted({row[0] for row in rows}))
        new, members = (
            write_csv(folder / "new.csv", table(subjects[:KEPT_OUT])),
            subjects[KEPT_OUT:],
        )
        none_held_out = {"server_share": 0, "unseen_clients": 0, "validation_clients": 0}
        pooled = write_csv(folder / "pooled.csv", table(members))
        dataset = pipelines.partition(pooled, folder / "data", **READING, **none_held_out)
        scores = _accuracies(dataset, folder / "simulation", new, seed, len(members))
        sites = {f"site{number}": table(members[number::SITES]) for number in range(SITES)}
        with Federation(folder / "federation", sites, **READING, **at_sites) as federation:
            scores += _accuracies(federation.kit, folder / "sites", new, seed, SITES)
        harness.row(seed, *(harness.mean_percent([score]) for score in scores))
        by_split.append(scores)
    plain, adapted, plain_at_sites, adapted_at_sites = means = np.mean(by_split, axis=0)
    harness.row("mean", *(harness.mean_percent([score]) for score in means))
    print(f"Sites keep {(adapted_at_sites - plain_at_sites) / (adapted - plain):.0%} of the gain.")


def _accuracies(data: Path, out: Path, new: Path, seed: int, cohort: int) -> list[float]:
    """Returns the accuracy on the `new` subjects, who have equal rows, without and with --adapt."""
    accuracies = []
    for adapt in (False, True):
        run, model, predicted = (out / f"{name}-{adapt}" for name in ("run", "model", "predicted"))
        options = {"adapt": adapt, "logit_adjustment": adapt, "clients_per_round": cohort}
        pipelines.train(data, run, seed=seed, **options, **TRAINING)
        predicted = predicted.with_suffix(".csv")
        pipelines.predict(pipelines.export(run, model), new, predicted, client_column="subject")
        pairs = zip(read_csv(predicted), read_csv(new), strict=True)
        accuracies.append(float(np.mean([row["label"] == true["gesture"] for row, true in pairs])))
    return accuracies


if __name__ == "__main__":
    harness.run_stage(__doc__, myo, myo_by_subject)
